"""Guesses, from the weights alone, which of them matter most."""

import torch
from torch import Tensor

from .grid import Importance, float_slabs, reciprocal

_BALANCING_ROUNDS = 3
_LARGEST_INPUT_SCALE = 16.0


def column_sizes(weight: Tensor) -> Tensor:
    """Returns the `[in]` column factors, around 1, that balance the matrix's rows and columns (Sinkhorn-Knopp).

    Sizes are means of `|w|^0.5`. A standard deviation would follow the few very large weights.
    """
    size = weight.new_ones(weight.shape[1], dtype=torch.float32)
    for _ in range(_BALANCING_ROUNDS):
        inverse, size = reciprocal(size), torch.zeros_like(size)
        for _, values in float_slabs(weight):
            roots = values.abs_().sqrt_()
            size += reciprocal(roots @ inverse) @ roots
    size = size.square()
    if not size.any():
        return torch.ones_like(size)
    size = torch.where(size > 0, size / size[size > 0].median(), 1.0)
    return size.clamp_(1 / _LARGEST_INPUT_SCALE, _LARGEST_INPUT_SCALE)


def outlier_importance(groups: Tensor) -> Tensor:
    """Gives more importance to a weight that stands out from its group, which is seldom an accident."""
    relative = groups.abs()
    relative.mul_(reciprocal(relative.mean(-1, keepdim=True)))
    return relative.square_().mul_(0.5).add_(1)


def importance_by_size(sizes: Tensor) -> Importance:
    """Also gives more importance to the inputs whose `column_sizes` are small, as those carry large activations."""
    column_importance = sizes.pow(-2)

    def importance(groups: Tensor, columns: slice) -> Tensor:
        return outlier_importance(groups).mul_(column_importance[columns].view(groups.shape[1:]))

    return importance
