"""Changes a weight whose codebook is not the uniform one. Its scales stay, as most cannot be fitted again."""

import torch
from torch import Tensor

from ..tensor.codebooks.scaled import ScaleCode
from ..tensor.packing import pack
from ..tensor.weight import QuantWeight
from .grid import reciprocal
from .ladder import formula_of, ladder_of

# An edit is refused if more than this share of it lies beyond the levels that its groups can reach.
_MOST_CLIPPED = 0.25
_FIX = "It is unchanged. Call model.dequantize() first."


def rescale_levels(weight: QuantWeight, factor: float) -> QuantWeight:
    """Returns `weight * factor`, by multiplying the floats that its scales and offsets are made from."""
    formula, tensors = formula_of(weight.codebook), weight.tensors()
    names = (
        ("scale", "group_offset")
        if formula.scale_code is ScaleCode.FLOAT
        else ("super_scale", "super_offset", "scale_shift")
    )
    exact = {name: tensors[name].float() * factor for name in names if name in tensors}
    stored = {name: values.to(formula.super_dtype or values.dtype) for name, values in exact.items()}
    if not exact or not all(torch.allclose(stored[name].float(), exact[name], rtol=1e-3, atol=0) for name in exact):
        raise ValueError(
            f"The scales of a quantized weight in {weight.codebook} cannot be multiplied by {factor:g}. {_FIX}"
        )
    return weight.with_tensors(stored)


def requantize_levels(weight: QuantWeight, values: Tensor, changed: Tensor, unbiased: bool) -> QuantWeight:
    """Gives each `changed` value its nearest code. `unbiased` picks between its two neighbours at random instead."""
    formula, tensors = formula_of(weight.codebook), weight.tensors()
    ladder = ladder_of(weight.codebook, weight.bits, values.device)
    input_scale = 1.0 if weight.input_scale is None else weight.input_scale
    scale = weight.per_input(formula.scales(tensors)) * input_scale
    offset = weight.per_input(formula.offsets(tensors)) * input_scale if formula.has_offset else 0.0

    lowest, highest = ladder.levels[0], ladder.levels[-1]
    margin = ladder.levels.diff().max() / 2  # as much as rounding may miss by anywhere
    in_levels = (values - offset) * reciprocal(scale)
    clipped = (in_levels.clamp(lowest - margin, highest + margin) * scale + offset - values) * changed
    if clipped.norm() > _MOST_CLIPPED * ((values - weight.dequantize()) * changed).norm():
        raise ValueError(f"This edit goes beyond what a quantized weight in {weight.codebook} can hold. {_FIX}")

    position = ladder.position(in_levels)
    if unbiased:
        noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        position += noise.to(values.device) - 0.5
    codes = ladder.codes.take(position.round_().clamp_(0, len(ladder.codes) - 1).long())
    return weight.with_tensors({"qweight": pack(torch.where(changed, codes, weight.codes()), weight.bits)})
