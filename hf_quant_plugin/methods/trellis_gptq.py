"""GPTQ with trellis codes. The search runs along the outputs, so the feedback along the inputs stays whole."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensor.groups import row_slabs
from ..tensor.packing import pack
from ..tensor.rotation import rotate
from ..tensor.weight import QuantWeight
from .gptq import DAMPING, Factor, correct_drift, factorise, sweep
from .grid import float_slabs, reciprocal
from .trellis import error_weights, make_weight, root_mean_square, round_columns, row_scales, with_random_signs

_SLAB_ELEMENTS = 1 << 22
_LARGEST_INPUT_SCALE = 64.0
# An input with small weights tends to have large activations, so it is scaled a little past equal size.
_SCALE_POWER = 1.25
# Trellis codes fit their samples more closely than uniform ones, so each input gets this much more noise of its own.
_OWN_NOISE = 0.09
# The Hessian is damped before its rotation. After it, this much only keeps the factorisation stable.
_LEAST_DAMPING = 1e-5


class RotatedFactor(NamedTuple):
    """What the layers that share an input have in common."""

    input_scale: Tensor
    factor: Factor  # of the Hessian of the scaled and rotated inputs


def equalising_scale(weights: Sequence[Tensor]) -> Tensor:
    """Returns a power of each column's root mean square over all the matrices, once all rows have one norm.

    A power of the Hessian's diagonal, as QuIP has, is far worse: an input with massive activations swamps its block.
    """
    total = torch.zeros(weights[0].shape[1], device=weights[0].device)
    for weight in weights:
        for _, values in float_slabs(weight):
            total += values.mul_(reciprocal(root_mean_square(values))[:, None]).square_().sum(0)
    size = (total.sqrt_() * reciprocal(total.mean())).pow_(_SCALE_POWER)
    return torch.where(size > 0, size, 1.0).clamp_(1 / _LARGEST_INPUT_SCALE, _LARGEST_INPUT_SCALE)


def factorise_rotated(hessian: Tensor, weights: Sequence[Tensor]) -> RotatedFactor:
    """As `factorise`, whose result also takes the place of `hessian`."""
    input_scale = with_random_signs(equalising_scale(weights))
    hessian.diagonal().mul_(1 + _OWN_NOISE).add_(DAMPING * hessian.diagonal().mean())
    for side in (hessian, hessian.T):
        for rows in row_slabs(len(hessian), len(hessian), _SLAB_ELEMENTS):
            side[rows] = rotate(side[rows] * input_scale)
    return RotatedFactor(input_scale, factorise(hessian, least_damping=_LEAST_DAMPING))


def trellis_gptq(
    weight: Tensor, bits: int, rotated: RotatedFactor, drift: Tensor | None = None, output_weights: Tensor | None = None
) -> QuantWeight:
    """As `gptq`. Each column gets its scale once the errors of those before it have been passed on.

    `output_weights` says how much the squared error of each output counts.
    """
    input_scale, (order, upper) = rotated
    columns = _rotated_columns(weight, input_scale, order)
    if drift is not None:
        correct_drift(columns, upper, _rotated_columns(drift, 1 / input_scale, order))
    scale = row_scales(columns.T)
    importance = error_weights(scale).cpu()
    # Where nothing was measured, a small row is taken to matter somewhat more than its size says.
    importance = importance.sqrt() if output_weights is None else importance * output_weights
    columns.mul_(reciprocal(scale.float()))
    codes = torch.empty_like(columns, dtype=torch.uint8)
    column_scale, inputs = torch.empty_like(input_scale), order.tolist()

    def round_column(j: int) -> Tensor:
        rounded = round_columns(columns[j], importance, bits)
        codes[inputs[j]], column_scale[inputs[j]] = rounded.codes, rounded.scale
        return columns[j] - rounded.levels.mul_(rounded.scale)

    sweep(columns, upper, round_column)
    return make_weight(pack(codes.T.contiguous(), bits), scale, column_scale, input_scale, bits)


def _rotated_columns(matrix: Tensor, divisor: Tensor, order: Tensor) -> Tensor:
    """Returns `rotate(matrix / divisor).T[order]`, with no temporary of that size."""
    columns = matrix.new_empty(matrix.shape[::-1], dtype=torch.float32)
    for rows, values in float_slabs(matrix, divisor):
        columns[:, rows] = rotate(values).T[order]
    return columns
