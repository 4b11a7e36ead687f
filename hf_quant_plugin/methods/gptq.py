"""GPTQ (Frantar et al., 2022), aimed at the dense model's output as in GPTAQ and Qronos (2025)."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensor.groups import row_slabs
from ..tensor.scheme import UNIFORM, Scheme
from .grid import Grid, Importance, Rounding, fit_grid, reciprocal, storable_scale
from .ladder import formula_of, ladder_of
from .levels import LevelRounding, fit_scales
from .search import search_range

DAMPING = 0.01
_TOO_MUCH_DAMPING = 500
_COLUMNS_AT_ONCE = 128
# How far to move towards the weight that best maps the quantized model's inputs to the dense model's
# outputs. All the way would fit the noise in the samples.
_CORRECTION = 0.75


class Factor(NamedTuple):
    order: Tensor  # inputs, the most active first
    upper: Tensor  # U, with U'U the inverse of the damped Hessian in that order


def factorise(hessian: Tensor, size: Tensor | None = None, least_damping: float = DAMPING) -> Factor:
    """Returns the Cholesky factor of the inverse Hessian. Damping rises until there is one.

    These matrices are the peak of a calibration's memory, so the result takes the place of `hessian`.
    Damping is relative to `size`, which is the mean of the diagonal unless this is a part of a larger Hessian.
    """
    count, size = len(hessian), hessian.diagonal().mean() if size is None else size
    rising = hessian.diagonal().argsort(stable=True)
    slabs = list(row_slabs(count, count, 1 << 22))
    lower = torch.empty_like(hessian).mT  # LAPACK's layout, in which it makes no copy
    dampings = takewhile(lambda damping: damping < _TOO_MUCH_DAMPING, (least_damping * 10**i for i in range(99)))
    for damping in dampings if size > 0 and size.isfinite() else ():
        for rows in slabs:
            lower.mT[rows] = hessian[rising[rows]][:, rising].div_(size)
        lower.diagonal().add_(damping)
        _, failure = torch.linalg.cholesky_ex(lower, out=(lower, rising.new_empty((), dtype=torch.int32)))
        if not failure and lower.diagonal().isfinite().all():
            # Factoring in reverse order and inverting gives U without ever forming the inverse Hessian.
            _invert(lower)
            for rows in slabs:
                hessian[rows] = lower[count - rows.stop : count - rows.start].flip(0, 1)
            return Factor(rising.flip(0), hessian.div_(size.sqrt()))
    return Factor(rising.flip(0), hessian.zero_().fill_diagonal_(1))


def _invert(lower: Tensor) -> None:
    """Inverts a triangular matrix in place, by halves. That is a third of the work of solving for the identity."""
    solve, half = partial(torch.linalg.solve_triangular, upper=False), len(lower) // 2
    if half < _COLUMNS_AT_ONCE:
        lower.copy_(solve(lower, torch.eye(len(lower), dtype=lower.dtype, device=lower.device)))
        return
    first, corner, last = lower[:half, :half], lower[half:, :half], lower[half:, half:]
    corner.copy_(solve(first, corner, left=False))
    corner.copy_(solve(last, corner)).neg_()
    _invert(first)
    _invert(last)


def gptq(weight: Tensor, scheme: Scheme, factor: Factor, drift: Tensor | None = None) -> Rounding | LevelRounding:
    """Rounds one input at a time, and passes each one's error on to the inputs that are left.

    With X the layer's inputs now and X0 the dense model's, `drift` is `weight @ (X0 - X)' X`.

    Groups are static, so the order of the columns leaves no trace in the result.
    """
    order, upper = factor
    restore = order.argsort()
    columns = weight.T[order].float()  # [in, out]
    if drift is not None:
        correct_drift(columns, upper, drift.T[order])
    importance = upper.diagonal().pow(-2)[restore]
    importance /= importance.mean()

    def weigh(groups: Tensor, part: slice) -> Tensor:
        return importance[part].view(groups.shape[1:]).expand_as(groups)

    make_rounder = _GridRounder if scheme.codebook == UNIFORM else _LevelRounder
    rounder = make_rounder(columns[restore].T, scheme, weigh)
    groups = (order // scheme.group_size).tolist()

    def round_column(j: int) -> Tensor:
        unrounded, rounded = rounder.round_column(columns[j], groups[j])
        error = columns[j] - rounded
        columns[j] = unrounded
        return error

    sweep(columns, upper, round_column)
    return rounder.finish(columns[restore].T.contiguous())


def correct_drift(columns: Tensor, upper: Tensor, drift: Tensor) -> None:
    """Moves a weight's columns towards those that best give the dense model's outputs. Both are `[in, out]`."""
    columns.addmm_(upper.T, upper @ drift, alpha=_CORRECTION)


def sweep(columns: Tensor, upper: Tensor, round_column: Callable[[int], Tensor]) -> None:
    """Calls `round_column` for each of `columns` in turn. The error that it returns is passed on to those after it."""
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(columns))
        errors = torch.empty_like(columns[start:end])
        for j in range(start, end):
            errors[j - start] = error = round_column(j).div_(upper[j, j])
            columns[j + 1 : end].addr_(upper[j, j + 1 : end], error, alpha=-1)
        columns[end:].addmm_(upper[start:end, end:].T, errors, alpha=-1)


class _GridRounder:
    """Fits uniform grids to a matrix, and then rounds one of its columns at a time."""

    def __init__(self, weight: Tensor, scheme: Scheme, weigh: Importance) -> None:
        grid = fit_grid(weight, scheme, lambda groups, part: search_range(groups, weigh(groups, part), scheme, False))
        self.grid, self.scheme = Grid(storable_scale(grid.scale).float(), grid.zero), scheme
        self.scales, self.zeros = self.grid.scale.T.contiguous(), grid.zero.T.contiguous()
        self.inverses = reciprocal(self.scales)

    def round_column(self, column: Tensor, group: int) -> tuple[Tensor, Tensor]:
        """Returns the column's unrounded codes, and the values of its rounded ones."""
        zero = self.zeros[group]
        unrounded = (column * self.inverses[group]).add_(zero)
        return unrounded, unrounded.round().clamp_(0, self.scheme.max_code).sub_(zero).mul_(self.scales[group])

    def finish(self, unrounded: Tensor) -> Rounding:
        return Rounding(unrounded, self.grid, self.scheme)


class _LevelRounder:
    """The same for a table of levels."""

    def __init__(self, weight: Tensor, scheme: Scheme, weigh: Importance) -> None:
        self.stored, self.scheme = fit_scales(weight, scheme, weigh), scheme
        self.ladder = ladder_of(scheme.codebook, scheme.bits, weight.device)
        formula = formula_of(scheme.codebook)
        self.scales = formula.scales(self.stored).T.contiguous()
        self.offsets = formula.offsets(self.stored).T.contiguous() if formula.has_offset else None
        self.inverses = reciprocal(self.scales)

    def round_column(self, column: Tensor, group: int) -> tuple[Tensor, Tensor]:
        offset = 0.0 if self.offsets is None else self.offsets[group]
        unrounded = (column - offset).mul_(self.inverses[group])
        return unrounded, self.ladder.round(unrounded).mul_(self.scales[group]).add_(offset)

    def finish(self, unrounded: Tensor) -> LevelRounding:
        return LevelRounding(unrounded, self.stored, self.scheme)
