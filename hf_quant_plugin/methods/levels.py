"""Rounds to a codebook's table of levels, such as NF4's or FP4's. grid.py does the same for uniform codes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensor.codebooks import require_codebook
from ..tensor.codebooks.scaled import Formula, ScaleCode
from ..tensor.groups import per_input
from ..tensor.packing import pack
from ..tensor.scheme import Scheme
from ..tensor.weight import QuantWeight
from . import BLOCK_CODEBOOKS, LEVEL_CODEBOOKS
from .block_scales import fit_block_scales
from .grid import Grid, Importance, fit_groups, float_slabs, reciprocal, storable_scale
from .ladder import Ladder, formula_of, ladder_of

# The scales to try, as multiples of the one that puts a group's largest value on the largest level. A smaller
# one clips that value. FP4 has wide gaps below its top, so a larger one sometimes fits better.
_SCALE_FACTORS = (1.0, 0.92, 0.82, 0.7, 1.15, 1.5)
_LARGEST_E4M3 = 448.0
# E4M3 scales are multiples of this, which is 16 times that type's smallest. Readers want one factor for the matrices
# that they join, and a matrix can then take a factor up to 16 times its own with no scale rounded.
_E4M3_STEP = 2.0**-5


class LevelRounding(NamedTuple):
    """A weight one step short of packing: its values less their offsets, in units of their scales, not yet rounded."""

    values: Tensor  # fp32 [out, in]
    scales: Mapping[str, Tensor]  # as they are stored, by name
    scheme: Scheme

    def packed(self) -> QuantWeight:
        codes = ladder_of(self.scheme.codebook, self.scheme.bits, self.values.device).encode(self.values)
        return _make_weight(pack(codes, self.scheme.bits), self.scales, None, self.values.shape[1], self.scheme)


def round_to_levels(
    weight: Tensor, scheme: Scheme, importance: Importance | None = None, input_scale: Tensor | None = None
) -> QuantWeight:
    """Chooses and stores the scales first, then rounds each value of `weight / input_scale` to its nearest level."""
    scales = fit_scales(weight, scheme, importance, input_scale)
    formula = formula_of(scheme.codebook)
    ladder, inputs, parts = ladder_of(scheme.codebook, scheme.bits, weight.device), weight.shape[1], []
    for slab, values in float_slabs(weight, input_scale):
        own_scales = {name: tensor[slab] for name, tensor in scales.items()}
        if formula.has_offset:
            values.sub_(per_input(formula.offsets(own_scales), scheme.group_size, inputs))
        values.mul_(per_input(reciprocal(formula.scales(own_scales)), scheme.group_size, inputs))
        parts.append(pack(ladder.encode(values), scheme.bits))
    return _make_weight(torch.cat(parts), scales, input_scale, inputs, scheme)


def fit_scales(
    weight: Tensor, scheme: Scheme, importance: Importance | None = None, input_scale: Tensor | None = None
) -> dict[str, Tensor]:
    """Returns the stored scales with the least weighted squared error that a few tries can find."""
    if scheme.codebook in BLOCK_CODEBOOKS:
        return fit_block_scales(weight, scheme, importance, input_scale)
    require_codebook(scheme.codebook, LEVEL_CODEBOOKS, "Rounding")
    formula, ladder = formula_of(scheme.codebook), ladder_of(scheme.codebook, scheme.bits, weight.device)
    top = float(ladder.levels[-1])
    unit = 1.0 if formula.super_dtype is None else _fit_super_scale(weight, top, input_scale)
    is_symmetric = torch.equal(ladder.levels, -ladder.levels.flip(0))

    def storable(scale: Tensor) -> Tensor:
        if formula.scale_code is ScaleCode.FLOAT:
            return scale
        return formula.scales(
            {"scale": _encode_scales(scale / unit, formula), "super_scale": scale.new_full((1, 1), unit)}
        )

    def fit(groups: Tensor, columns: slice) -> Grid:
        low, high = groups.amin(-1), groups.amax(-1)
        # A table with more levels on one side gives that side to a group's largest value, through the scale's sign.
        widest = torch.where((high >= -low) | is_symmetric, 1.0, -1.0) * torch.maximum(high, -low) / top
        best = storable(widest)
        if scheme.bits < 8:  # FP8 is as precise for small values as for large ones, so clipping gains nothing
            weights = torch.ones_like(groups) if importance is None else importance(groups, columns)
            best = _search_scales(groups, weights, widest, ladder, storable)
        return Grid(best[..., None], torch.zeros_like(best[..., None]))

    scale = fit_groups(weight, scheme.group_size, fit, input_scale).scale
    if formula.scale_code is ScaleCode.FLOAT:
        return {"scale": storable_scale(scale)}
    extra = {} if formula.super_dtype is None else {"super_scale": scale.new_full((len(scale), 1), unit)}
    return {"scale": _encode_scales(scale / unit, formula), **extra}


def _search_scales(
    groups: Tensor, weights: Tensor, widest: Tensor, ladder: Ladder, storable: Callable[[Tensor], Tensor]
) -> Tensor:
    """Tries a few scales for each group, and then the least-squares fit to the best one's codes."""
    values = groups * reciprocal(widest)[..., None]  # in units of the widest scale, so that no square overflows

    def levels_at(scale: Tensor) -> tuple[Tensor, Tensor]:
        ratio = (scale * reciprocal(widest))[..., None]
        return ladder.round_roughly(values * reciprocal(ratio)), ratio

    def keep_better(scale: Tensor, best: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
        levels, ratio = levels_at(scale)
        error = levels.mul_(ratio).sub_(values).square_().mul_(weights).sum(-1)
        return torch.where(error < least, scale, best), torch.fmin(error, least)

    best, least = storable(widest), torch.full_like(widest, torch.inf)
    for factor in _SCALE_FACTORS:
        best, least = keep_better(storable(widest * factor), best, least)
    levels, _ = levels_at(best)
    fitted = (weights * levels * values).sum(-1) * reciprocal((weights * levels.square()).sum(-1))
    return keep_better(storable(widest * fitted), best, least)[0]


def _fit_super_scale(weight: Tensor, top_level: float, input_scale: Tensor | None) -> float:
    """Returns one factor for the matrix, under which every scale that is tried fits E4M3.

    It is a power of two, so that an export can give several matrices the same one without rounding.
    """
    largest = torch.stack([values.abs_().max() for _, values in float_slabs(weight, input_scale)]).max()
    needed = largest * max(_SCALE_FACTORS) / (top_level * _LARGEST_E4M3)
    return float(needed.clamp(min=2.0**-100).log2().ceil().exp2())


def _encode_scales(scale: Tensor, formula: Formula) -> Tensor:
    """Rounds positive scales to the nearest one-byte code."""
    if formula.scale_code is ScaleCode.E8M0:
        return scale.log2().round_().add_(127).clamp_(1, 254).to(torch.uint8)
    on_steps = torch.where(scale < 8 * _E4M3_STEP, (scale / _E4M3_STEP).ceil_() * _E4M3_STEP, scale)
    return on_steps.clamp_(_E4M3_STEP, _LARGEST_E4M3).to(torch.float8_e4m3fn).view(torch.uint8)


def _make_weight(
    qweight: Tensor, scales: Mapping[str, Tensor], input_scale: Tensor | None, in_features: int, scheme: Scheme
) -> QuantWeight:
    extra = {name: tensor for name, tensor in scales.items() if name != "scale"}
    sizes = (in_features, scheme.bits, scheme.group_size)
    return QuantWeight(qweight, scales["scale"], None, input_scale, *sizes, codebook=scheme.codebook, extra=extra)
