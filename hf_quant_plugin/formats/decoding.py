"""The steps that the formats share to turn a file's tensors into a weight."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..tensor.codebooks.uniform import symmetric_zero_point, zero_point_unit
from ..tensor.scheme import Scheme
from ..tensor.weight import QuantWeight, all_finite
from .headers import MAX_SETTING_BYTES, Header, Sizes, StoredLayer, join_key
from .interface import Layout
from .rows import pack_in_slabs, slabs
from .settings import Foreign


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def describe_layer(name: str, tensors: Mapping[str, Tensor], layout: Layout, foreign: Foreign) -> StoredLayer:
    """Returns the headers that a file has for these tensors."""
    headers = {}
    for leaf, tensor in tensors.items():
        holds_setting = leaf in layout.setting_tensors and tensor.nbytes <= MAX_SETTING_BYTES
        values = tuple(tensor.flatten().tolist()) if holds_setting else ()
        headers[leaf] = Header(dtype_name(tensor), tuple(tensor.shape), values)
    return StoredLayer(name, headers, foreign)


def check_finite(layer: str, tensors: Mapping[str, Tensor], *leaves: str) -> None:
    if leaf := next((leaf for leaf in leaves if not all_finite(tensors[leaf])), None):
        raise ValueError(f"{join_key(layer, leaf)} holds NaN or infinite values. The checkpoint is damaged.")


def check_codes(key: str, codes: Tensor, nan: int) -> None:
    """Raises if a one-byte float stands for NaN, which is any byte that has all the bits of `nan`."""
    stored = codes.view(torch.uint8).flatten(0, -2)
    if any((stored[slab] & nan).max() == nan for slab in slabs(*stored.shape)):
        raise ValueError(f"{key} holds codes that stand for NaN. The checkpoint is damaged.")


def as_words(rows: Tensor) -> Tensor:
    """Reads each row's bytes as int32 words, padding the last."""
    stream = rows.reshape(-1).view(torch.uint8).view(len(rows), -1)
    if missing := -stream.shape[1] % 4:
        stream = torch.nn.functional.pad(stream, (0, missing))
    is_aligned = stream.data_ptr() % 4 == 0 and stream.storage_offset() % 4 == 0  # a file need not align its tensors
    return (stream if is_aligned else stream.clone()).view(torch.int32)


def pack_signed(key: str, values: Tensor, bits: int) -> Tensor:
    """Packs the int8 matrix called `key` as codes whose zero point is the middle one."""
    if bits == 8:
        return as_words(values.view(torch.uint8) ^ 0x80)
    middle, (lowest, highest) = 2 ** (bits - 1), values.aminmax()
    if lowest < -middle or highest >= middle:
        raise ValueError(f"{key} holds {lowest} to {highest}, which is more than {bits} bits. Is the config right?")
    return pack_in_slabs(lambda slab: (values[slab] + middle).view(torch.uint8), len(values), values.shape[1], bits)


def narrowest_float(values: Tensor) -> Tensor:
    """Returns the values in fp16 if that is exact, and otherwise in fp32."""
    values = values.float()
    return (values.half() if torch.equal(values.half().float(), values) else values).contiguous()


def _narrowest_zero_points(zeros: Tensor, scheme: Scheme) -> Tensor | None:
    if scheme.symmetric and (zeros == symmetric_zero_point(scheme.bits)).all():
        return None
    units = zeros.float() / zero_point_unit(scheme.bits)
    fit_in_bytes = torch.equal(units, units.round().clamp_(0, 255))
    return units.to(torch.uint8).contiguous() if fit_in_bytes else narrowest_float(zeros)


def uniform_weight(qweight: Tensor, scale: Tensor, zeros: Tensor | None, sizes: Sizes) -> QuantWeight:
    """Builds a weight that holds `scale` and `zeros` in the smallest form that is exact.

    Both are `[out, groups]`, and `zeros` counts steps of the scale.
    """
    scheme = Scheme(*sizes.rounding)
    return QuantWeight(
        qweight=qweight.contiguous(),
        scale=narrowest_float(scale),
        zero_point=None if zeros is None else _narrowest_zero_points(zeros, scheme),
        input_scale=None,
        in_features=sizes.inputs,
        bits=scheme.bits,
        group_size=scheme.group_size,
    )


def scaled_weight(stream: Tensor, scale: Tensor, sizes: Sizes, **extra: Tensor) -> QuantWeight:
    """Builds a weight of any other codebook. `stream` holds the rows' bit streams, in any shape and dtype."""
    scale = scale.reshape(sizes.outputs, sizes.groups)
    return QuantWeight(
        qweight=as_words(stream.reshape(sizes.outputs, -1)),
        scale=narrowest_float(scale) if scale.is_floating_point() else scale.contiguous(),
        zero_point=None,
        input_scale=None,
        in_features=sizes.inputs,
        bits=sizes.rounding.bits,
        group_size=sizes.rounding.group_size,
        codebook=sizes.codebook,
        extra=extra,
    )


def sort_by_group(name: str, weight: QuantWeight, group_of: Tensor) -> QuantWeight:
    """Reorders the columns so that each group's inputs lie together. `group_of` is the `g_idx` called `name`."""
    inputs, groups = weight.in_features, weight.scale.shape[1]
    if group_of.shape != (inputs,):
        raise ValueError(f"{name} is {group_of.dtype} {list(group_of.shape)}; it must be {inputs} whole numbers.")
    group_of = group_of.long()
    out_of_range = group_of[(group_of < 0) | (group_of >= groups)]
    if len(out_of_range):
        raise ValueError(
            f"{name} holds {out_of_range[0]}; the groups are 0 to {groups - 1}. The checkpoint is damaged."
        )
    consecutive = torch.arange(inputs) // weight.group_size
    if torch.equal(group_of, consecutive):
        return weight
    ascending, order = group_of.sort(stable=True)
    if not torch.equal(ascending, consecutive):
        raise ValueError(
            f"{name} does not put {weight.group_size} inputs in each group. The checkpoint is damaged, or "
            "group_size in its config is wrong."
        )
    qweight = pack_in_slabs(lambda slab: weight.rows(slab).codes()[:, order], weight.out_features, inputs, weight.bits)
    return replace(weight, qweight=qweight, input_order=order.int())
