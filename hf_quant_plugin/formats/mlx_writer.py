"""Writes a weight in MLX's layout, which mlx.py describes."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from ..tensor.scheme import AFFINE, UNIFORM
from ..tensor.weight import QuantWeight
from . import encoding
from .contents import LayerKind, Unfit
from .mlx import AFFINE_WIDTHS

_GROUP_SIZES = (128, 64, 32)


def _group_size(weight: QuantWeight) -> int | None:
    """A longer group is written as several that have the same scale."""
    return next((size for size in _GROUP_SIZES if not weight.group_size % size and not weight.in_features % size), None)


def check_layer(weight: QuantWeight, kind: LayerKind) -> None:
    encoding.check_kind(kind, ("linear", "head", "embedding"))
    encoding.check_bits(weight, AFFINE_WIDTHS)
    encoding.check_no_order(weight)
    if weight.shares_scales or _group_size(weight) is None:
        raise Unfit(
            f"has {weight.in_features} inputs in groups of {weight.group_size}, and MLX has whole groups of 32, 64 or "
            "128. Quantize with export_format='mlx' (--format mlx) and one of those"
        )


def encode(weight: QuantWeight, dtype: torch.dtype) -> tuple[dict[str, Tensor], dict[str, object]]:
    """Returns a layer's tensors, and its settings. Scales are in `dtype` if that holds them exactly."""
    size = _group_size(weight)
    assert size
    tensors = {"weight": weight.qweight.contiguous().view(torch.uint32)}
    if weight.codebook not in (UNIFORM, AFFINE):
        return {**tensors, "scales": weight.scale}, {"group_size": size, "bits": weight.bits, "mode": weight.codebook}
    scale = weight.scale.float()
    offset = -weight.zero() * scale if weight.codebook == UNIFORM else weight.extra["group_offset"].float()
    is_exact = all(torch.equal(values.to(dtype).float(), values) for values in (scale, offset))
    for leaf, values in (("scales", scale), ("biases", offset)):
        repeated = values.repeat_interleave(weight.group_size // size, 1)[:, : weight.in_features // size]
        tensors[leaf] = repeated.to(dtype) if is_exact else repeated
    return tensors, {"group_size": size, "bits": weight.bits, "mode": AFFINE}


def make_config(by_layer: Mapping[str, Mapping[str, object]]) -> dict[str, object]:
    """Returns the settings that most layers have, and an entry for each of the others."""
    usual = dict(Counter(tuple(each.items()) for each in by_layer.values()).most_common(1)[0][0])
    return {**usual, **{name: own for name, own in by_layer.items() if own != usual}}
