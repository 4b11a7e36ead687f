"""Weights whose rounding and scales can be learnt, as in AutoRound (2023) and EfficientQAT (2024).

Each starts exactly where GPTQ ended. Rounding passes gradients straight through.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..tensor.groups import per_input
from ..tensor.weight import QuantWeight
from .gains import gain_like, with_gain
from .grid import Grid, Rounding
from .ladder import formula_of, ladder_of
from .levels import LevelRounding


class Learnable(ABC):
    """`codes` are unrounded positions among the levels, and `log_gain` changes the scales."""

    def __init__(self, codes: Tensor, last_code: int, scale: Tensor, group_size: int) -> None:
        self.last_code, self.scale, self.group_size = last_code, scale, group_size
        # Halfway to its whole number, a code needs a steady gradient to change. At its own fraction, noise
        # would flip many codes whose error GPTQ has already made up for.
        codes = codes.clamp(-0.49, last_code + 0.49)
        self.codes = codes.lerp(codes.round(), 0.5).requires_grad_()
        self.log_gain = torch.zeros_like(scale, requires_grad=True)

    def keep_in_range(self) -> None:
        self.codes.data.clamp_(-0.49, self.last_code + 0.49)

    def dense(self) -> Tensor:
        return self._levels() * self._with_gain(self.scale)

    def _with_gain(self, values: Tensor) -> Tensor:
        """`[out, groups]` -> `[out, in]`. With two levels of scales, a run of groups shares each gain."""
        gain = self.log_gain.exp().repeat_interleave(values.shape[1] // self.log_gain.shape[1], 1)
        return per_input(values * gain, self.group_size, self.codes.shape[1])

    @abstractmethod
    def _levels(self) -> Tensor:
        """Returns the levels of the rounded codes, with the gradient of the unrounded ones."""

    @abstractmethod
    def packed(self) -> QuantWeight:
        """Returns the weight as it is now."""


class _LearnableGrid(Learnable):
    def __init__(self, start: Rounding) -> None:
        super().__init__(start.codes, start.scheme.max_code, start.grid.scale, start.scheme.group_size)
        self.start = start
        self.zero = per_input(start.grid.zero, start.scheme.group_size, start.codes.shape[1])

    def _levels(self) -> Tensor:
        return self.codes + (self.codes.detach().round() - self.codes.detach()) - self.zero

    def packed(self) -> QuantWeight:
        grid = Grid(self.scale * self.log_gain.detach().exp(), self.start.grid.zero)
        return Rounding(self.codes.detach().clone(), grid, self.start.scheme).packed()


class _LearnableLevels(Learnable):
    def __init__(self, start: LevelRounding) -> None:
        scheme = start.scheme
        self.ladder = ladder_of(scheme.codebook, scheme.bits, start.values.device)
        formula = formula_of(scheme.codebook)
        scale = formula.scales(start.scales)
        super().__init__(self.ladder.position(start.values), len(self.ladder.levels) - 1, scale, scheme.group_size)
        self.stored_scales, self.scheme = start.scales, scheme
        (self.gaps,) = torch.gradient(self.ladder.levels)
        self.offset = formula.offsets(start.scales) if formula.has_offset else None
        like = gain_like(start.scales, scheme)
        self.log_gain = torch.zeros_like(scale if like is None else like.float(), requires_grad=like is not None)

    def dense(self) -> Tensor:
        return super().dense() if self.offset is None else super().dense() + self._with_gain(self.offset)

    def _levels(self) -> Tensor:
        rungs = self.codes.detach().round().long()
        return self.ladder.levels.take(rungs) + (self.codes - self.codes.detach()) * self.gaps.take(rungs)

    def packed(self) -> QuantWeight:
        scales = {**self.stored_scales, **with_gain(self.stored_scales, self.scheme, self.log_gain.detach().exp())}
        return LevelRounding(self._levels().detach(), scales, self.scheme).packed()


def make_learnable(start: Rounding | LevelRounding) -> Learnable:
    return _LearnableGrid(start) if isinstance(start, Rounding) else _LearnableLevels(start)
