"""Trellis-coded quantization (Marcellin and Fischer, 1990), with Ungerboeck's 64-state code.

A code of k bits picks one of 2^(k+1) levels. Its lowest bit is a path bit, and its other bits are the index's high
bits. The index's two low bits are parities of the path bits in the same column, in this row and the six before it.

The weight is `rotate(level * scale * column_scale) * input_scale`, with one scale for each row.
"""

from collections.abc import Mapping
from functools import reduce

import torch
from torch import Tensor

from ..packing import unpack
from ..rotation import rotate
from ..scheme import TRELLIS, Scheme
from .interface import Codebook, TensorSpec
from .scaled import level_table

# For each low bit of the index, how many rows back lie the path bits that it is the parity of.
PARITY_LAGS = ((2, 4), (0, 1, 6))
HISTORY = 6

# The upper half of each table. Lloyd's iteration through the search fitted them to a Gaussian, as whole numbers
# that the CPU kernel multiplies exactly.
_POSITIVE_LEVELS = {
    1: (13, 60),
    2: (6, 19, 35, 62),
    3: (2, 7, 12, 18, 24, 32, 43, 60),
    4: (1, 3, 6, 8, 10, 13, 15, 18, 21, 24, 28, 32, 37, 43, 51, 63),
    5: (
        *(1, 3, 5, 7, 10, 12, 13, 16, 18, 20, 22, 24, 27, 29, 31, 34),
        *(37, 39, 42, 45, 49, 52, 56, 60, 64, 69, 75, 81, 89, 97, 110, 126),
    ),
}
LEVELS = {bits: (*(-level for level in reversed(half)), *half) for bits, half in _POSITIVE_LEVELS.items()}


def read_indices(qweight: Tensor, rows: Tensor, bits: int, in_features: int) -> Tensor:
    """Returns the index of each level in some rows, as uint8 `[rows, in]`."""

    def words(lag: int) -> Tensor:
        return qweight[(rows - lag).clamp(min=0)] * (rows >= lag)[:, None]

    low, high = (unpack(reduce(torch.bitwise_xor, map(words, lags)), bits, in_features) & 1 for lags in PARITY_LAGS)
    return unpack(qweight[rows], bits, in_features) >> 1 << 2 | high << 1 | low


def look_up(indices: Tensor, bits: int) -> Tensor:
    return level_table(LEVELS[bits], indices.device).index_select(0, indices.flatten().int()).view(indices.shape)


def _decode(indices: Tensor, tensors: Mapping[str, Tensor], scheme: Scheme) -> Tensor:
    return rotate(look_up(indices, scheme.bits).mul_(tensors["column_scale"])).mul_(tensors["scale"])


CODEBOOKS = {
    TRELLIS: Codebook(
        decode=_decode,
        read_indices=read_indices,
        extra_tensors={"column_scale": TensorSpec((torch.float32,), "input")},
        needs_input_scale=True,
        most_bits=max(LEVELS),
        group_size=-1,
        usual_group_size=-1,
    )
}
