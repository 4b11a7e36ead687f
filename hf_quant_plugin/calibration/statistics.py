"""Statistics of a layer's inputs."""

import torch
from torch import Tensor

from . import ranks

# The Hessian is symmetric, so only its upper half is summed, in strips of this many rows.
_STRIP_ROWS = 192


def as_rows(x: Tensor) -> Tensor:
    """Returns an fp32 copy as `[tokens, in]`. Values that overflowed become zero, or they would spoil every sum."""
    return x.reshape(-1, x.shape[-1]).float().nan_to_num(0.0, 0.0, 0.0)


class Hessian:
    """Accumulates X'X over a layer's inputs X."""

    def __init__(self, in_features: int, device: torch.device) -> None:
        self.upper = torch.zeros(in_features, in_features, device=device)
        self.tokens = 0

    def add(self, x: Tensor) -> None:
        """Adds inputs of shape `[tokens, in]`."""
        self.tokens += len(x)
        for start in range(0, x.shape[1], _STRIP_ROWS):
            end = start + _STRIP_ROWS
            self.upper[start:end, start:].addmm_(x[:, start:end].T, x[:, start:])

    def add_other_ranks(self) -> None:
        ranks.add_up([self.upper])
        self.tokens = ranks.total(self.tokens)

    def matrix(self) -> Tensor:
        """Fills in the lower half, and returns the `[in, in]` sum itself, not a copy."""
        for start in range(0, len(self.upper), _STRIP_ROWS):
            end = start + _STRIP_ROWS
            self.upper[end:, start:end] = self.upper[start:end, end:].T
        return self.upper
