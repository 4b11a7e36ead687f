"""Changes a weight that is already quantized, adding as little error as it can."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..weight import QuantWeight, all_finite, in_groups
from .grid import Grid, fit_grid, round_to_grid
from .search import search_range


def rescaled(weight: QuantWeight, factor: float) -> QuantWeight:
    """`weight * factor`, with the same codes."""
    if weight.input_scale is not None:
        return replace(weight, input_scale=weight.input_scale * factor)
    scale = weight.scale.float() * factor
    return replace(weight, scale=scale.half() if torch.equal(scale.half().float(), scale) else scale)


def uniform_factor(old: Tensor, new: Tensor) -> float | None:
    """The number that `old` was multiplied by to give `new`, if there is one."""
    at = old.abs().argmax()
    factor = (new.flatten()[at].double() / old.flatten()[at].double()).item()
    if factor == 0 or not math.isfinite(factor):
        return None
    limits = torch.finfo(old.dtype)
    close = torch.allclose(new.float(), old.float() * factor, rtol=2 * limits.eps, atol=limits.tiny * limits.eps)
    return factor if close else None


def rewritten(weight: QuantWeight, values: Tensor, changed: Tensor) -> QuantWeight:
    """`values` under the scheme of `weight`. A group with nothing `changed` in it keeps its grid and codes."""
    if not all_finite(values):
        raise ValueError("Cannot write NaN or infinite values to a quantized weight. It is unchanged.")
    scheme, input_scale = weight.scheme, weight.input_scale
    touched = in_groups(changed, scheme.group_size).any(-1)
    zero = weight.zero()
    fractional = bool((zero != zero.round()).any())

    def fit(groups: Tensor, _: slice) -> Grid:
        return search_range(groups, torch.ones_like(groups), scheme, fractional)

    fresh = fit_grid(values, scheme, fit, input_scale)
    grid = Grid(torch.where(touched, fresh.scale, weight.scale.float()), torch.where(touched, fresh.zero, zero))
    values = torch.where(weight.per_input(touched), values, weight.dequantize())
    return round_to_grid(values, scheme, grid, input_scale)
