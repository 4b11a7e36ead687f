"""Round to nearest: over each group's whole range, or for a table of levels with the best of a few scales."""

import torch
from torch import Tensor

from ..tensor.codebooks.uniform import symmetric_zero_point
from ..tensor.scheme import UNIFORM, Scheme
from ..tensor.weight import QuantWeight
from . import BLOCK_CODEBOOKS
from .grid import Grid, fit_grid, reciprocal, round_to_grid, storable_zero
from .importance import column_sizes, importance_by_size
from .levels import round_to_levels


def full_range(groups: Tensor, scheme: Scheme, fractional: bool = False) -> Grid:
    """Returns the grid that leaves no value more than half a step from a level."""
    middle = symmetric_zero_point(scheme.bits)
    low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    if scheme.bits == 1:
        # Two levels serve best near the means of the two halves, not at the extremes.
        low, high = (2 * half.mean(-1, keepdim=True) for half in (groups.clamp(max=0), groups.clamp(min=0)))
    if not scheme.symmetric:
        scale = high / scheme.max_code - low / scheme.max_code
        return Grid(scale, storable_zero(-low * reciprocal(scale), scheme, fractional))
    if scheme.bits == 1:
        return Grid(high - low, torch.full_like(low, middle))
    # There is one more level below zero than above it. The scale's sign gives it to the longer side.
    longer, shorter = torch.maximum(high, -low), torch.minimum(high, -low)
    size = torch.maximum(longer / middle, shorter / (middle - 0.5))
    return Grid(torch.where(high > -low, -size, size), torch.full_like(size, middle))


def rtn(weight: Tensor, scheme: Scheme) -> QuantWeight:
    if scheme.codebook in BLOCK_CODEBOOKS:
        return round_to_levels(weight, scheme, importance_by_size(column_sizes(weight)))
    if scheme.codebook != UNIFORM:
        return round_to_levels(weight, scheme)
    return round_to_grid(weight, scheme, fit_grid(weight, scheme, lambda groups, _: full_range(groups, scheme)))
