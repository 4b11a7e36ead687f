"""Changes a weight that is already quantized, adding as little error as it can."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..tensor.groups import in_groups, sum_groups
from ..tensor.packing import pack
from ..tensor.scheme import TRELLIS, UNIFORM
from ..tensor.weight import QuantWeight, all_finite
from .grid import Grid, fit_grid, reciprocal, round_to_grid
from .rewrite_levels import requantize_levels, rescale_levels
from .rewrite_trellis import requantize_trellis
from .search import search_range

# In steps of the grid, as a root mean square. Rounding to nearest keeps 90% of a change of this size, and
# under 20% of one half as large.
_SMALL_CHANGE = 0.4


def rescale_weight(weight: QuantWeight, factor: float) -> QuantWeight:
    """Returns `weight * factor`, with the same codes."""
    if weight.input_scale is not None:
        return replace(weight, input_scale=weight.input_scale * factor)
    if weight.codebook != UNIFORM:
        return rescale_levels(weight, factor)
    scale = weight.scale.float() * factor
    return replace(weight, scale=scale.half() if torch.equal(scale.half().float(), scale) else scale)


def uniform_factor(old: Tensor, new: Tensor) -> float | None:
    """Returns the number that `old` was multiplied by to give `new`, if there is one."""
    at = old.abs().argmax()
    factor = (new.flatten()[at].cpu().double() / old.flatten()[at].cpu().double()).item()  # MPS has no float64
    if factor == 0 or not math.isfinite(factor):
        return None
    limits = torch.finfo(old.dtype)
    close = torch.allclose(new.float(), old.float() * factor, rtol=2 * limits.eps, atol=limits.tiny * limits.eps)
    return factor if close else None


def requantize(weight: QuantWeight, values: Tensor, changed: Tensor, unbiased: bool = False) -> QuantWeight:
    """Rounds `values` to the scheme of `weight`. A group with nothing `changed` in it keeps its grid and codes.

    The old values lie on the grid, so a small change to them would be rounded away. `unbiased` keeps it on
    average, by rounding such groups at random, for a larger error in each value.
    """
    if not all_finite(values):
        raise ValueError("Cannot write NaN or infinite values to a quantized weight. It is unchanged.")
    if (order := weight.input_order) is not None:
        in_order = requantize(replace(weight, input_order=None), values[:, order], changed[:, order], unbiased)
        return replace(in_order, input_order=order)
    if weight.codebook == TRELLIS:
        return requantize_trellis(weight, values, changed, unbiased)
    if weight.codebook != UNIFORM:
        return requantize_levels(weight, values, changed, unbiased)
    if weight.shares_scales:
        return _requantize_across_outputs(weight, values, changed, unbiased)
    scheme, input_scale = weight.scheme, weight.input_scale
    touched = in_groups(changed, scheme.group_size).any(-1)
    zero = weight.zero()
    fractional = bool((zero != zero.round()).any())

    def fit(groups: Tensor, _: slice) -> Grid:
        return search_range(groups, torch.ones_like(groups), scheme, fractional)

    values = torch.where(weight.per_input(touched), values, weight.dequantize())
    if unbiased:
        values, dithered = _add_dither(weight, values, touched)
        touched &= ~dithered
    grid = Grid(weight.scale.float(), zero)
    if touched.any():
        fresh = fit_grid(values, scheme, fit, input_scale)
        grid = Grid(torch.where(touched, fresh.scale, grid.scale), torch.where(touched, fresh.zero, zero))
    result = round_to_grid(values, scheme, grid, input_scale)
    has_floats = weight.zero_point is not None and weight.zero_point.is_floating_point()
    return replace(result, zero_point=grid.zero) if has_floats else result


def _add_dither(weight: QuantWeight, values: Tensor, touched: Tensor) -> tuple[Tensor, Tensor]:
    """Adds up to half a step of seeded noise to the groups that moved little and still fit their grid.

    Returns the values, and a mask of those groups.
    """
    step = weight.per_input(weight.scale.float()) * (1.0 if weight.input_scale is None else weight.input_scale)
    moved = (values - weight.dequantize()).mul_(reciprocal(step))
    size = (
        sum_groups(moved.square(), weight.group_size) / sum_groups(torch.ones_like(moved), weight.group_size)
    ).sqrt()
    outside = (moved + weight.codes() - weight.scheme.max_code / 2).abs() > weight.scheme.max_code / 2 + 1
    chosen = touched & (size < _SMALL_CHANGE) & (weight.scale != 0) & ~in_groups(outside, weight.group_size).any(-1)
    noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(values.device)
    return values + noise.sub_(0.5).mul_(step).mul_(weight.per_input(chosen)), chosen


def _requantize_across_outputs(weight: QuantWeight, values: Tensor, changed: Tensor, unbiased: bool) -> QuantWeight:
    """Makes each group a row of its own, rewrites those, and puts them back."""
    size = weight.out_features // len(weight.scale)
    codes, values, changed = (each.reshape(size, -1).T for each in (weight.codes(), values, changed))
    zero_point = None if weight.zero_point is None else weight.zero_point.reshape(-1, 1)
    rows = QuantWeight(pack(codes, weight.bits), weight.scale.reshape(-1, 1), zero_point, None, size, weight.bits, size)
    rows = requantize(rows, values, changed, unbiased)
    return replace(
        weight,
        qweight=pack(rows.codes().T.reshape(-1, weight.in_features), weight.bits),
        scale=rows.scale.view_as(weight.scale),
        zero_point=None if rows.zero_point is None else rows.zero_point.view_as(weight.scale),
    )
