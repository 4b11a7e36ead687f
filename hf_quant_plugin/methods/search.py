"""The range search: the grid with the least weighted squared error that a few tries can find."""

import torch
from torch import Tensor

from ..tensor.scheme import UNIFORM, Scheme
from ..tensor.weight import QuantWeight
from . import BLOCK_CODEBOOKS
from .grid import Grid, fit_grid, nearest_codes, reciprocal, round_to_grid, storable_zero, unrounded_codes
from .importance import outlier_importance
from .levels import round_to_levels
from .rtn import full_range, rtn

# How many steps of the grid each try leaves outside it. The first is the whole range.
_CLIPPED_STEPS = (0.0, -0.6, 0.6, 1.2, 2.0)
_REFINEMENTS = 2


def _least_squares(values: Tensor, importance: Tensor, grid: Grid, scheme: Scheme, fractional: bool) -> Grid:
    """Refits a grid to the codes that `grid` gives, by weighted least squares."""
    steps = nearest_codes(values, grid, scheme).sub_(grid.zero)
    weighted = steps * importance
    cross, square = (weighted * values).sum(-1, keepdim=True), steps.mul_(weighted).sum(-1, keepdim=True)
    if scheme.symmetric:
        return Grid(cross * reciprocal(square), grid.zero)
    total, step_sum = importance.sum(-1, keepdim=True), weighted.sum(-1, keepdim=True)
    value_sum = (values * importance).sum(-1, keepdim=True)
    slope = (total * cross - step_sum * value_sum) * reciprocal(total * square - step_sum.square())
    zero = storable_zero(grid.zero + (step_sum - value_sum * reciprocal(slope)) * reciprocal(total), scheme, fractional)
    shift = zero - grid.zero  # the zero point was rounded, so fit the scale once more
    return Grid((cross - shift * value_sum) * reciprocal(square - shift * (2 * step_sum - shift * total)), zero)


def search_range(groups: Tensor, importance: Tensor, scheme: Scheme, fractional: bool) -> Grid:
    """Finds each group's grid. `importance` weighs each value's squared error, and broadcasts to `groups`."""
    start = full_range(groups, scheme, fractional)
    values = groups * reciprocal(start.scale)  # in steps of the first grid, so that no square overflows
    root = importance.sqrt()

    def error(grid: Grid) -> Tensor:
        exact = unrounded_codes(values, grid)
        residue = exact.round().clamp_(0, scheme.max_code).sub_(exact).mul_(root)
        size = torch.linalg.vector_norm(residue, dim=-1, keepdim=True).mul_(grid.scale)
        return size.masked_fill_(grid.scale < 1e-3, torch.inf)  # a degenerate fit

    best = Grid(torch.ones_like(start.scale), start.zero)
    least = error(best)
    for clipped in (*_CLIPPED_STEPS[1:], *[None] * _REFINEMENTS):
        if clipped is None:
            grid = _least_squares(values, importance, best, scheme, fractional)
        else:
            grid = Grid(torch.full_like(least, scheme.max_code / (scheme.max_code + clipped)), start.zero)
        size = error(grid)
        better = size < least
        best = Grid(torch.where(better, grid.scale, best.scale), torch.where(better, grid.zero, best.zero))
        least = torch.where(better, size, least)
    return Grid(best.scale * start.scale, best.zero)


def quantize_with_range_search(weight: Tensor, scheme: Scheme) -> QuantWeight:
    """Rounds as well as can be done with neither data nor an input scale, for a layer that no sample reaches."""
    if scheme.codebook in BLOCK_CODEBOOKS:
        return rtn(weight, scheme)
    if scheme.codebook != UNIFORM:
        return round_to_levels(weight, scheme, lambda groups, _: outlier_importance(groups))

    def fit(groups: Tensor, _: slice) -> Grid:
        return search_range(groups, outlier_importance(groups), scheme, fractional=False)

    return round_to_grid(weight, scheme, fit_grid(weight, scheme, fit))
