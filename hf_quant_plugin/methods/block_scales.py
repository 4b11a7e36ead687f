"""Fits the scales and offsets of ggml's types and of MLX's, in the form that their files store them.

Each group first gets its best floats. With two levels of scales, those are then rounded to small whole numbers
times a float for each block of 256 inputs, and the neighbouring whole numbers are tried on the weights themselves.
"""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensor.codebooks.scaled import ScaleCode
from ..tensor.scheme import AFFINE, Scheme
from .ggml_types import GGML_TYPES
from .grid import Importance, float_slabs, reciprocal
from .ladder import Ladder, formula_of, ladder_of

# The lowest and the highest whole number that stands for a group's scale. Offsets have the same range.
_WHOLE_SCALES = {
    "q2_k": (0, 15),
    "q3_k": (-32, 31),
    "q4_k": (0, 63),
    "q5_k": (0, 63),
    "q6_k": (-128, 127),
    "iq4_xs": (-32, 31),
}
# How many steps past the outermost level each try puts a group's widest value.
_STEPS_PAST_THE_END = (-0.9, -0.6, -0.3, 0.0, 0.3, 0.6, 0.9)
# For a group with an offset: how many steps of its range each try leaves below the levels, and how many above.
_STEPS_CUT = (*product((-0.3, 0.0, 0.4), repeat=2), (0.9, 0.0), (0.0, 0.9), (0.9, 0.9))
_REFINEMENTS = 2
# How many steps past the highest whole number each try puts a block's largest scale.
_SUPER_STEPS = (0.0, -1.0, -0.6, -0.3, 0.3, 0.6, 1.0)
_SMALLEST_FP16 = 2.0**-24


class _Fit(NamedTuple):
    """A value stands for `level * scale + offset`. Each tensor is `[rows, groups, 1]`."""

    scale: Tensor
    offset: Tensor
    error: Tensor

    def or_better(self, other: "_Fit") -> "_Fit":
        is_better = other.error < self.error
        return _Fit(*(torch.where(is_better, theirs, mine) for mine, theirs in zip(self, other, strict=True)))


class _Sums(NamedTuple):
    """Weighted sums over each group, with `l` a value's level. They give the squared error of any scale and offset."""

    ll: Tensor
    lx: Tensor
    l: Tensor  # noqa: E741


class _Groups:
    """Values `[rows, groups, size]`, and the weight of each one's squared error."""

    def __init__(self, values: Tensor, weights: Tensor, ladder: Ladder, has_offset: bool) -> None:
        self.values, self.weights, self.ladder, self.has_offset = values, weights.contiguous(), ladder, has_offset
        self.total, self.x = _sum(weights), _sum(weights * values)
        self.zero = torch.zeros_like(self.total)

    def sums(self, scale: Tensor, offset: Tensor) -> _Sums:
        """Rounds each value to its nearest level under this scale and offset."""
        inverse = reciprocal(scale)
        steps = (self.values - offset).mul_(inverse) if self.has_offset else self.values * inverse
        levels = self.ladder.round_roughly(steps)
        weighted = levels * self.weights
        level_sum = _sum(weighted) if self.has_offset else self.zero
        return _Sums(_sum(levels.mul_(weighted)), _sum(weighted.mul_(self.values)), level_sum)

    def error(self, sums: _Sums, scale: Tensor, offset: Tensor) -> Tensor:
        """Returns the squared error, less that of rounding every value to zero."""
        of_offset = offset * (offset * self.total + 2 * (scale * sums.l - self.x))
        return scale * (scale * sums.ll - 2 * sums.lx) + of_offset

    def measure(self, scale: Tensor, offset: Tensor) -> _Fit:
        return _Fit(scale, offset, self.error(self.sums(scale, offset), scale, offset))

    def refit(self, scale: Tensor, offset: Tensor, highest_offset: float) -> _Fit:
        """Returns the least-squares fit to the codes that this scale and offset give."""
        sums = self.sums(scale, offset)
        if self.has_offset:
            determinant = self.total * sums.ll - sums.l.square()
            fitted = (sums.ll * self.x - sums.l * sums.lx) * reciprocal(determinant)
            offset = torch.where(determinant > 1e-4 * self.total * sums.ll, fitted, offset).clamp(max=highest_offset)
        scale = (sums.lx - offset * sums.l) * reciprocal(sums.ll)
        return _Fit(scale, offset, self.error(sums, scale, offset))


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def fit_block_scales(
    weight: Tensor, scheme: Scheme, importance: Importance | None = None, input_scale: Tensor | None = None
) -> dict[str, Tensor]:
    """Returns the stored scales and offsets with the least weighted squared error that a few tries can find."""
    formula, ladder = formula_of(scheme.codebook), ladder_of(scheme.codebook, scheme.bits, weight.device)
    block = GGML_TYPES[scheme.codebook].block if scheme.codebook in GGML_TYPES else scheme.group_size
    if weight.shape[1] % block:
        raise ValueError(f"{scheme.codebook} needs rows that are a multiple of {block}, not {weight.shape[1]}.")
    parts = defaultdict(list)
    for _, slab in float_slabs(weight, input_scale):
        values = slab.unflatten(1, (-1, scheme.group_size))
        weights = torch.ones_like(values) if importance is None else importance(values, slice(None))
        groups = _Groups(values, weights, ladder, formula.has_offset)
        if scheme.codebook in _WHOLE_SCALES:
            stored = _round_to_two_levels(groups, _search(groups, highest_offset=0.0), scheme)
        else:
            fit = _search(groups, highest_offset=torch.inf)
            floats = {"scale": fit.scale, "group_offset": fit.offset}
            stored = {name: storable_floats(values, scheme.codebook) for name, values in floats.items()}
        for name, tensor in stored.items():
            parts[name].append(tensor.flatten(1))
    scales = {name: torch.cat(parts[name]) for name in ("scale", *formula.extra_specs())}
    if any(tensor.isinf().any() for tensor in scales.values()):
        raise ValueError(f"A weight is too large for the 16-bit scales of {scheme.codebook}. Name its layer in skip.")
    return scales


def storable_floats(values: Tensor, codebook: str) -> Tensor:
    """Rounds scales or offsets to fp16. MLX keeps them in the model's dtype, so those must be exact in bf16 too."""
    return _to_half(values.bfloat16().float() if codebook == AFFINE else values)


def _to_half(values: Tensor) -> Tensor:
    """Rounds to fp16, but never to zero, which would lose a whole group."""
    return (values.sign() * values.abs().clamp(min=_SMALLEST_FP16)).half()


def _search(groups: _Groups, highest_offset: float) -> _Fit:
    """Returns each group's best scale and offset, as floats."""
    low, high = groups.values.amin(-1, keepdim=True), groups.values.amax(-1, keepdim=True)
    levels = groups.ladder.levels.tolist()
    if groups.has_offset:
        low = low.clamp(max=highest_offset)
        scales = [(high - low) / (levels[-1] + below + above) for below, above in _STEPS_CUT]
        tries = [(scale, low + below * scale) for scale, (below, _) in zip(scales, _STEPS_CUT, strict=True)]
    else:
        # The two ends of the levels differ, and the scale's sign gives either one to the widest value.
        widest = torch.where(high >= -low, high, low)
        ends = [(levels[0], levels[0] - levels[1]), (levels[-1], levels[-1] - levels[-2])]
        tries = [(widest / (end + past * step), groups.zero) for end, step in ends for past in _STEPS_PAST_THE_END]
    best = groups.measure(*tries[0])
    for scale, offset in tries:
        best = best.or_better(groups.refit(scale, offset, highest_offset))
    for _ in range(_REFINEMENTS):
        best = best.or_better(groups.refit(best.scale, best.offset, highest_offset))
    return best


def _round_to_two_levels(groups: _Groups, fit: _Fit, scheme: Scheme) -> dict[str, Tensor]:
    lowest, highest = _WHOLE_SCALES[scheme.codebook]
    per_block = GGML_TYPES[scheme.codebook].block // scheme.group_size
    curvature = groups.sums(fit.scale, fit.offset).ll
    super_scale = _fit_super_scale(fit.scale, curvature, lowest, highest, per_block)
    super_offset = -_fit_super_scale(-fit.offset, groups.total, 0, highest, per_block)
    scale_unit, offset_unit = (each.float().repeat_interleave(per_block, 1) for each in (super_scale, super_offset))

    # Each value is tried rounded down and up. A smaller scale is made up for by an offset that keeps the group's mean.
    best = None
    exact = fit.scale * reciprocal(scale_unit)
    mean_level = (groups.x * reciprocal(groups.total) - fit.offset) * reciprocal(fit.scale)
    for whole in (exact.floor(), exact.floor() + 1):
        scale = whole.clamp(lowest, highest) * scale_unit
        below = ((fit.offset + (fit.scale - scale) * mean_level) * reciprocal(offset_unit)).floor()
        for whole_offset in (below, below + 1) if groups.has_offset else (groups.zero,):
            found = groups.measure(scale, whole_offset.clamp(0, highest) * offset_unit)
            best = found if best is None else best.or_better(found)
    assert best is not None
    scale = (best.scale * reciprocal(scale_unit)).round_().to(torch.int8)
    offset = (best.offset * reciprocal(offset_unit)).round_().to(torch.int8)
    if formula_of(scheme.codebook).scale_code is ScaleCode.NIBBLES:
        scale = scale.byte() | offset.byte() << 4
    return {"scale": scale, "group_offset": offset, "super_scale": super_scale, "super_offset": super_offset}


def _fit_super_scale(scales: Tensor, weights: Tensor, lowest: int, highest: int, per_block: int) -> Tensor:
    """Returns fp16 `[rows, blocks, 1]`: the unit whose whole multiples come nearest to each block's `scales`."""
    scales, weights = (each.view(len(each), -1, per_block) for each in (scales, weights))
    widest = scales.gather(-1, scales.abs().argmax(-1, keepdim=True))
    end = lowest or highest
    best, least = widest / end, torch.full_like(widest, torch.inf)
    for past in _SUPER_STEPS:
        whole = (scales * reciprocal(widest / (end + past))).round_().clamp_(lowest, highest)
        unit = _sum(weights * whole * scales) * reciprocal(_sum(weights * whole.square()))
        error = _sum((whole * unit - scales).square_().mul_(weights))
        is_better = (error < least) & (unit != 0)
        best, least = torch.where(is_better, unit, best), torch.where(is_better, error, least)
    return _to_half(best)
