"""Rounds a matrix to trellis codes: scale the inputs, rotate them, and search each column along the outputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.cpu.search import search_trellis
from ..tensor.codebooks.trellis import LEVELS
from ..tensor.groups import sum_groups
from ..tensor.packing import pack
from ..tensor.rotation import BLOCK, rotate
from ..tensor.scheme import TRELLIS, Scheme
from ..tensor.weight import QuantWeight
from .grid import float_slabs, reciprocal, storable_scale
from .importance import column_sizes

# By width: the root mean square of the Gaussian that the levels fit, and the share of its power that is lost.
SPREAD = {1: 48.5, 2: 33.2, 3: 23.8, 4: 21.0, 5: 35.3}
DISTORTION = {1: 0.288, 2: 0.0814, 3: 0.0222, 4: 0.00591, 5: 0.00156}
_SLAB_ELEMENTS = 1 << 20
# The most that a block's root mean square may be, as a share of the largest level.
_FULLEST_BLOCK = 0.7


def with_random_signs(sizes: Tensor) -> Tensor:
    """Flips the signs of some inputs, the same ones every time, so that no pattern lines up with the rotation."""
    flips = torch.rand(len(sizes), generator=torch.Generator().manual_seed(0), device="cpu") < 0.5
    return torch.where(flips.to(sizes.device), -sizes, sizes)


def root_mean_square(values: Tensor) -> Tensor:
    """Reduces the last axis."""
    return torch.linalg.vector_norm(values, dim=-1) / values.shape[-1] ** 0.5


def row_scales(weight: Tensor, input_scale: Tensor | None = None) -> Tensor:
    """Returns the stored scale of each row, as `[out]`. The rotation does not change a row's norm."""
    sizes = []
    for _, values in float_slabs(weight, input_scale):
        largest = values.abs().amax(1)  # dividing by it keeps every square in range
        sizes.append(root_mean_square(values.mul_(reciprocal(largest)[:, None])) * largest)
    return storable_scale(torch.cat(sizes))


def headroom(weight: Tensor, input_scale: Tensor, scale: Tensor, bits: int) -> Tensor:
    """Returns the factor, 1 or more, by which each row's scale must grow for its largest block to fit the levels.

    The rotation spreads one huge weight over its block and no further. Models rely on such weights, and without
    feedback nothing would make up for clipping them.
    """
    inverse = reciprocal(scale.float())[:, None]
    slabs = float_slabs(weight, input_scale)
    sizes = torch.cat([sum_groups(values.mul_(inverse[rows]).square_(), BLOCK) for rows, values in slabs])
    relative = (sizes * reciprocal(sizes.mean(0))).amax(1).sqrt()  # the column scales take out each block's mean
    return (relative / (_FULLEST_BLOCK * LEVELS[bits][-1] / SPREAD[bits])).clamp_(min=1)


def error_weights(scale: Tensor) -> Tensor:
    """Returns how much an error of one level counts in each row, up to a factor."""
    return (scale.float() * reciprocal(scale.float().max())).square()


class RoundedColumns(NamedTuple):
    codes: Tensor  # uint8 [..., out]
    levels: Tensor  # fp32 [..., out]
    scale: Tensor  # [...]: multiplies the levels


def round_columns(columns: Tensor, importance: Tensor, bits: int) -> RoundedColumns:
    """Rounds rotated columns `[..., out]`, whose rows are divided by their scales."""
    scale = root_mean_square(columns) / SPREAD[bits]
    codes, levels = search_trellis(columns * reciprocal(scale)[..., None], importance, bits)
    return RoundedColumns(codes, levels, scale)


def make_weight(qweight: Tensor, scale: Tensor, column_scale: Tensor, input_scale: Tensor, bits: int) -> QuantWeight:
    inputs, extra = len(input_scale), {"column_scale": column_scale}
    return QuantWeight(qweight, scale[:, None], None, input_scale, inputs, bits, inputs, codebook=TRELLIS, extra=extra)


def column_slabs(weight_shape: tuple[int, ...]) -> list[slice]:
    """Cuts the inputs into runs of whole Hadamard blocks, whose codes also fill whole words."""
    rows, columns = weight_shape
    step = max(1, _SLAB_ELEMENTS // (rows * BLOCK)) * BLOCK
    return [slice(start, start + step) for start in range(0, columns, step)]


def round_to_trellis(weight: Tensor, scheme: Scheme) -> QuantWeight:
    """Rounds an `[out, in]` matrix without data. Its inputs get the scales that `sinq` would give them."""
    input_scale = with_random_signs(column_sizes(weight))
    scale = row_scales(weight, input_scale)
    scale = storable_scale(scale * headroom(weight, input_scale, scale, scheme.bits))
    # Rows count alike whatever their size. Without data, that loses less than the least squared error does.
    importance, inverse = torch.ones(len(scale)), reciprocal(scale.float())
    words, column_scales = [], []
    for slab in column_slabs(weight.shape):
        rotated = rotate(weight[:, slab] / input_scale[slab]).mul_(inverse[:, None])
        rounded = round_columns(rotated.T.contiguous(), importance, scheme.bits)
        words.append(pack(rounded.codes.T.contiguous(), scheme.bits))
        column_scales.append(rounded.scale)
    return make_weight(torch.cat(words, 1), scale, torch.cat(column_scales), input_scale, scheme.bits)
