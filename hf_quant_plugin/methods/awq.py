"""AWQ (Lin et al., 2023): scale up the inputs that matter, then clip, each by its effect on the output."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..tensor.groups import in_groups
from ..tensor.scheme import UNIFORM, Scheme
from ..tensor.weight import QuantWeight
from .grid import nearest_codes
from .ladder import formula_of
from .levels import round_to_levels
from .rtn import full_range, rtn

_EXPONENTS = tuple(i / 10 for i in range(1, 10))
_LARGEST_SCALE = 64.0  # keeps folded weights well inside fp16
_CLIP_STEPS = (0.0, 0.4, 0.8, 1.3, 2.0, 3.0)  # of the grid, cut from one end of a group's range


def _round_groups(groups: Tensor, scheme: Scheme) -> Tensor:
    """An evenly spaced grid of the same width stands in for any other codebook during the search."""
    if scheme.codebook != UNIFORM:
        scheme = Scheme(scheme.bits, scheme.group_size, symmetric=not formula_of(scheme.codebook).has_offset)
    grid = full_range(groups, scheme)
    return nearest_codes(groups, grid, scheme).sub_(grid.zero).mul_(grid.scale)


def search_scale(
    layers: Sequence[tuple[Tensor, Scheme]], hessian: Tensor, shared: Callable[[Tensor], Tensor]
) -> Tensor:
    """Returns the `[in]` scale with the least output error, for layers that share an input.

    `shared` evens out the inputs that must have the same scale.
    """

    def loss(scale: Tensor) -> float:
        total = 0.0
        for weight, scheme in layers:
            error = _round_groups(in_groups(weight * scale, scheme.group_size), scheme).flatten(1)[:, : len(scale)]
            error = error.div(scale).sub_(weight)
            total += (error @ hessian).mul_(error).sum().item()
        return total

    def relative(squares: Tensor) -> Tensor:
        sizes = shared(squares).sqrt()
        return (sizes / sizes.mean()).nan_to_num_(1.0, 1.0, 1.0).clamp_(min=1e-2)

    activations = relative(hessian.diagonal())
    weights = relative(torch.cat([weight for weight, _ in layers]).square().mean(0))
    scales = [activations**a / weights**b for a in _EXPONENTS for b in (0, 1 - a)]
    scales = [(scale / scale.log().mean().exp()).clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE) for scale in scales]
    return min([torch.ones_like(activations), *scales], key=loss)


def search_clip(weight: Tensor, scheme: Scheme, hessian: Tensor) -> Tensor:
    """Returns `[out, groups, 2]`: the lowest and highest value to keep in each group."""
    size = scheme.group_size
    groups = in_groups(weight, size).transpose(0, 1).contiguous()  # [groups, out, size]
    own = [hessian[start : start + size, start : start + size] for start in range(0, len(hessian), size)]
    blocks = torch.stack([pad(block, (0, size - len(block)) * 2) for block in own])

    def loss(limits: Tensor) -> Tensor:
        error = _round_groups(groups.clamp(limits[..., :1], limits[..., 1:]), scheme).sub_(groups)
        return (error @ blocks).mul_(error).sum(-1, keepdim=True)

    whole = torch.stack([groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)], -1)
    best, least = whole, loss(whole)
    for end in (0, 1, 0, 1):
        for steps in _CLIP_STEPS:
            limits = best.clone()
            limits[..., end] = whole[..., end] * (scheme.max_code / (scheme.max_code + 2 * steps))
            found = loss(limits)
            best, least = torch.where(found < least, limits, best), torch.fmin(found, least)
    return best.transpose(0, 1).contiguous()


def clip_weight(weight: Tensor, limits: Tensor, group_size: int) -> Tensor:
    return in_groups(weight, group_size).clamp(limits[..., :1], limits[..., 1:]).flatten(1)[:, : weight.shape[1]]


def round_scaled(weight: Tensor, scheme: Scheme) -> QuantWeight:
    """Rounds a weight once it is scaled and clipped. Its columns' sizes then no longer show which inputs matter."""
    return rtn(weight, scheme) if scheme.codebook == UNIFORM else round_to_levels(weight, scheme)
