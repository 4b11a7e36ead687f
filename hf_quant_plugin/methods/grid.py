"""Lays a grid of levels over each group of a matrix, and rounds to it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensor.codebooks import require_codebook
from ..tensor.codebooks.uniform import zero_point_unit
from ..tensor.groups import row_slabs
from ..tensor.packing import pack, packed_words
from ..tensor.scheme import UNIFORM, Scheme
from ..tensor.weight import QuantWeight

# On a CPU the temporaries of one slab stay in cache. Other devices want few, large launches.
_CPU_SLAB, DEVICE_SLAB = 1 << 19, 1 << 24
# Below this an fp16 scale has lost more than one of its 11 bits.
_SMALLEST_FP16_SCALE = 2.0**-15


class Grid(NamedTuple):
    """Level `c` of a group is `(c - zero) * scale`. Both are fp32."""

    scale: Tensor
    zero: Tensor


# Takes groups `[rows, groups, size]` and the columns that they came from; gives `[rows, groups, 1]`.
FitGroups = Callable[[Tensor, slice], Grid]
# Takes groups `[rows, groups, size]` and the columns that they came from. Weighs each value's squared error.
Importance = Callable[[Tensor, slice], Tensor]


def float_slabs(weight: Tensor, input_scale: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Yields runs of rows of `weight / input_scale`, as fp32 copies."""
    rows, columns = weight.shape
    # glibc hands freed memory back to the system until it has seen one large block freed. Faulting each
    # slab's temporaries in again would nearly triple the time.
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")
    for slab in row_slabs(rows, columns, _CPU_SLAB if weight.is_cpu else DEVICE_SLAB):
        values = weight[slab].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        yield slab, values if input_scale is None else values.div_(input_scale)


def _split_groups(values: Tensor, group_size: int) -> Iterator[tuple[Tensor, slice, slice]]:
    """Yields the whole groups, then a short last one: as `[rows, groups, size]`, with their columns and groups."""
    rows, columns = values.shape
    whole = columns // group_size
    yield values[:, : whole * group_size].view(rows, whole, group_size), slice(whole * group_size), slice(whole)
    if columns % group_size:
        yield values[:, None, whole * group_size :], slice(whole * group_size, None), slice(whole, None)


def reciprocal(values: Tensor) -> Tensor:
    """Returns `1 / values`, and 0 where that is not finite, since a group of zeros has a scale of 0."""
    return values.reciprocal().nan_to_num_(0.0, 0.0, 0.0)


def unrounded_codes(groups: Tensor, grid: Grid) -> Tensor:
    return (groups * reciprocal(grid.scale)).add_(grid.zero)  # addcmul is several times slower here


def nearest_codes(groups: Tensor, grid: Grid, scheme: Scheme) -> Tensor:
    return unrounded_codes(groups, grid).round_().clamp_(0, scheme.max_code)


def storable_zero(zero: Tensor, scheme: Scheme, fractional: bool) -> Tensor:
    """Rounds zero points to what is stored: whole codes, or the fractions that one byte holds.

    At one bit a whole zero point would waste one of the two levels on zero, so it is always fractional.
    """
    unit = zero_point_unit(scheme.bits) if fractional or scheme.bits == 1 else 1.0
    return (zero / unit).round_().mul_(unit).clamp_(0, scheme.max_code)


def storable_scale(scale: Tensor) -> Tensor:
    """Casts scales to fp16, unless that would overflow, or blur more than a few of the scales."""
    size = scale.abs()
    blurred = ((size > 0) & (size < _SMALLEST_FP16_SCALE)).sum() > 0.05 * (size > 0).sum()
    return scale if blurred or size.max() > torch.finfo(torch.float16).max else scale.half()


def fit_grid(weight: Tensor, scheme: Scheme, fit: FitGroups, input_scale: Tensor | None = None) -> Grid:
    """Fits the grid of every group with `fit`. Both of its tensors are `[out, groups]`."""
    require_codebook(scheme.codebook, [UNIFORM], "Rounding to an evenly spaced grid")
    return fit_groups(weight, scheme.group_size, fit, input_scale)


def fit_groups(weight: Tensor, group_size: int, fit: FitGroups, input_scale: Tensor | None = None) -> Grid:
    """Runs `fit` on all the groups of `weight / input_scale`, a slab at a time, and joins its results."""
    shape = (weight.shape[0], -(-weight.shape[1] // group_size))
    grid = Grid(*(weight.new_empty(shape, dtype=torch.float32) for _ in Grid._fields))
    for slab, values in float_slabs(weight, input_scale):
        for groups, columns, which in _split_groups(values, group_size):
            for whole, part in zip(grid, fit(groups, columns), strict=True):
                whole[slab, which] = part[..., 0]
    return grid


def round_to_grid(weight: Tensor, scheme: Scheme, grid: Grid, input_scale: Tensor | None = None) -> QuantWeight:
    """Rounds each value of `weight / input_scale` to the nearest level of its group, and packs the codes."""
    rows, columns = weight.shape
    scale = storable_scale(grid.scale)
    qweight = weight.new_empty((rows, packed_words(columns, scheme.bits)), dtype=torch.int32)
    for slab, values in float_slabs(weight, input_scale):
        for groups, _, which in _split_groups(values, scheme.group_size):
            stored = Grid(scale[slab, which, None].float(), grid.zero[slab, which, None])
            groups.copy_(nearest_codes(groups, stored, scheme))
        qweight[slab] = pack(values.to(torch.uint8), scheme.bits)
    return _make_weight(qweight, scale, grid.zero, input_scale, columns, scheme)


class Rounding(NamedTuple):
    """A weight one step short of packing: its codes, not yet rounded or clamped."""

    codes: Tensor  # fp32 [out, in]
    grid: Grid
    scheme: Scheme

    def packed(self) -> QuantWeight:
        scheme = self.scheme
        qweight = pack(self.codes.round().clamp_(0, scheme.max_code).to(torch.uint8), scheme.bits)
        return _make_weight(qweight, storable_scale(self.grid.scale), self.grid.zero, None, self.codes.shape[1], scheme)


def _make_weight(
    qweight: Tensor, scale: Tensor, zero: Tensor, input_scale: Tensor | None, in_features: int, scheme: Scheme
) -> QuantWeight:
    zero_point = None if scheme.symmetric else (zero / zero_point_unit(scheme.bits)).to(torch.uint8)
    return QuantWeight(qweight, scale, zero_point, input_scale, in_features, scheme.bits, scheme.group_size)
