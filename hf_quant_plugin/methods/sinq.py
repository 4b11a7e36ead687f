"""A second scale for each input, from the weights alone: after SINQ (Mueller et al., 2025).

Training leaves small weights on the inputs that carry large activations, so evening out the columns
spends precision where it matters.
"""

from torch import Tensor

from ..tensor.scheme import UNIFORM, Scheme
from ..tensor.weight import QuantWeight
from .grid import Grid, fit_grid, round_to_grid
from .importance import column_sizes, importance_by_size
from .levels import round_to_levels
from .search import search_range


def sinq(weight: Tensor, scheme: Scheme) -> QuantWeight:
    input_scale = column_sizes(weight)
    importance = importance_by_size(input_scale)
    if scheme.codebook != UNIFORM:
        return round_to_levels(weight, scheme, importance, input_scale)

    def fit(groups: Tensor, columns: slice) -> Grid:
        return search_range(groups, importance(groups, columns), scheme, fractional=True)

    return round_to_grid(weight, scheme, fit_grid(weight, scheme, fit, input_scale), input_scale)
