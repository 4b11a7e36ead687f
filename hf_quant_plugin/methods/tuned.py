"""A weight whose rounding and ranges can be learnt, as in AutoRound (2023) and EfficientQAT (2024)."""

import torch
from torch import Tensor

from ..tensor.weight import per_input
from .grid import Grid, Rounding


class Learnable:
    """Starts exactly at `start`. Rounding passes gradients straight through."""

    def __init__(self, start: Rounding) -> None:
        self.start, self.scheme = start, start.scheme
        self.zero = per_input(start.grid.zero, start.scheme.group_size, start.codes.shape[1])
        # Halfway to its whole number, a code needs a steady gradient to change. At its own fraction, noise
        # would flip many codes whose error GPTQ has already made up for.
        codes = start.codes.clamp(-0.49, start.scheme.max_code + 0.49)
        self.codes = codes.lerp(codes.round(), 0.5).requires_grad_()
        self.log_gain = torch.zeros_like(start.grid.scale, requires_grad=True)

    def dense(self) -> Tensor:
        rounded = self.codes + (self.codes.detach().round() - self.codes.detach())
        scale = self.start.grid.scale * self.log_gain.exp()
        return (rounded - self.zero) * per_input(scale, self.scheme.group_size, self.codes.shape[1])

    def keep_in_range(self) -> None:
        self.codes.data.clamp_(-0.49, self.scheme.max_code + 0.49)

    def rounding(self) -> Rounding:
        scale = self.start.grid.scale * self.log_gain.detach().exp()
        return Rounding(self.codes.detach().clone(), Grid(scale, self.start.grid.zero), self.scheme)
