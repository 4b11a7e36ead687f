"""A second scale for each input, from the weights alone: after SINQ (Mueller et al., 2025).

Training leaves small weights on the inputs that carry large activations, so evening out the columns
spends precision where it matters.
"""

import torch
from torch import Tensor

from ..tensor.scheme import UNIFORM, Scheme
from ..tensor.weight import QuantWeight
from .grid import Grid, fit_grid, float_slabs, reciprocal, round_to_grid
from .levels import round_to_levels
from .search import outlier_importance, search_range

_BALANCING_ROUNDS = 3
_LARGEST_INPUT_SCALE = 16.0


def _column_sizes(weight: Tensor) -> Tensor:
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


def sinq(weight: Tensor, scheme: Scheme) -> QuantWeight:
    input_scale = _column_sizes(weight)
    column_importance = input_scale.pow(-2)

    def importance(groups: Tensor, columns: slice) -> Tensor:
        return outlier_importance(groups).mul_(column_importance[columns].view(groups.shape[1:]))

    if scheme.codebook != UNIFORM:
        return round_to_levels(weight, scheme, importance, input_scale)

    def fit(groups: Tensor, columns: slice) -> Grid:
        return search_range(groups, importance(groups, columns), scheme, fractional=True)

    return round_to_grid(weight, scheme, fit_grid(weight, scheme, fit, input_scale), input_scale)
