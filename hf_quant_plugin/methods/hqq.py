"""Half-quadratic quantization (Badri and Shaji, 2023): moves zero points to lower a sparse error norm."""

import torch
from torch import Tensor

from ..tensor.scheme import Scheme
from ..tensor.weight import QuantWeight
from .grid import Grid, fit_grid, nearest_codes, reciprocal, round_to_grid, storable_zero
from .rtn import full_range

_NORM, _BETA, _BETA_GROWTH, _STEPS = 0.7, 10.0, 1.01, 20


def _shrink(error: Tensor, beta: float) -> Tensor | float:
    """Returns the part of `error` that counts as outliers. This is the proximal operator of the norm."""
    size = error.abs()
    if size.max() ** (2 - _NORM) <= 1 / beta:  # the usual case, and the power below is slow
        return 0.0
    return (size - size.pow(_NORM - 1) / beta).relu_().copysign_(error)


def _fit(groups: Tensor, scheme: Scheme) -> Grid:
    scale, zero = best = full_range(groups, scheme, fractional=True)
    if scheme.symmetric:  # there is no zero point to move
        return best
    least = torch.full_like(scale, torch.inf)
    for step in range(_STEPS):
        error = groups - (nearest_codes(groups, Grid(scale, zero), scheme) - zero).mul_(scale)
        size = error.abs().mean(-1, keepdim=True)
        better = size < least
        if not better.any():
            break
        best, least = Grid(scale, torch.where(better, zero, best.zero)), torch.minimum(size, least)
        inliers = error.sub_(_shrink(error, _BETA * _BETA_GROWTH**step))
        zero = storable_zero(zero - inliers.mean(-1, keepdim=True) * reciprocal(scale), scheme, fractional=True)
    return best


def hqq(weight: Tensor, scheme: Scheme) -> QuantWeight:
    return round_to_grid(weight, scheme, fit_grid(weight, scheme, lambda groups, _: _fit(groups, scheme)))
