"""The checks and steps that the formats share to write a weight. Each check raises `Unfit`."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..tensor.weight import QuantWeight, in_input_order
from .contents import LayerKind, Unfit
from .rows import pack_in_slabs


def check_kind(kind: LayerKind, held: Collection[LayerKind]) -> None:
    if kind in held:
        return
    if kind == "conv1d":
        raise Unfit("is a Conv1D, which that format's readers do not pack. Export to 'gptq', 'gguf' or 'onnx'")
    raise Unfit("is a quantized embedding or head. Leave embedding_bits out, or export to 'compressed-tensors'")


def check_bits(weight: QuantWeight, widths: Collection[int]) -> None:
    if weight.bits not in widths:
        raise Unfit(f"has {weight.bits} bits. Quantize with bits={' or '.join(map(str, widths))}")


def check_whole_groups(weight: QuantWeight) -> None:
    if weight.in_features % weight.group_size:
        fitting_size = next((size for size in (128, 64, 32, 16) if weight.in_features % size == 0), -1)
        raise Unfit(
            f"has {weight.in_features} inputs, which groups of {weight.group_size} do not divide. "
            f"Quantize with group_size={fitting_size}"
        )


def check_no_order(weight: QuantWeight) -> None:
    if weight.input_order is not None:
        raise Unfit("has act-order groups (desc_act). Export to 'gptq' or 'onnx'")


def check_whole_zeros(weight: QuantWeight) -> None:
    """Checks that each group of inputs has a zero point, and that it is one of the codes."""
    if weight.shares_scales:
        raise Unfit("has groups across its outputs (HQQ's axis=0). Export to 'hqq'")
    if weight.qweight.is_meta:
        return
    zeros = weight.zero()
    if not torch.equal(zeros, zeros.round().clamp(0, weight.scheme.max_code)):
        raise Unfit(
            "has zero points that are not whole codes, as method='hqq' gives. Export to 'hqq' or 'onnx', or "
            "quantize with method='rtn', 'awq', 'gptq' or 'tuned'"
        )


def whole_zeros(weight: QuantWeight) -> Tensor:
    """Returns the zero points as uint8 `[out, groups]`."""
    return weight.zero().to(torch.uint8)


def scale_to_store(weight: QuantWeight, dtype: torch.dtype) -> Tensor:
    """Returns the scales in `dtype` if that has 16 bits and holds them exactly, and otherwise as they are."""
    cast = weight.scale.to(dtype)
    return cast if dtype.itemsize == 2 and torch.equal(cast.float(), weight.scale.float()) else weight.scale


def undo_order(weight: QuantWeight) -> tuple[Tensor, Tensor]:
    """Returns the packed codes with their columns in the order of the inputs, and each input's group as int32."""
    order, inputs = weight.input_order, weight.in_features
    group_of = in_input_order(torch.arange(inputs, dtype=torch.int32) // weight.group_size, order)
    if order is None:
        return weight.qweight, group_of

    def codes_of(slab: slice) -> Tensor:
        return in_input_order(weight.rows(slab).codes(), order)

    return pack_in_slabs(codes_of, weight.out_features, inputs, weight.bits), group_of
