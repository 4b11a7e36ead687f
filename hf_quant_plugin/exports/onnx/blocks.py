"""Rearranges a weight for ONNX Runtime's block-quantized operators, with no value changed.

They take 2, 4 or 8 bits, in blocks of a power of two from 16, and are fast only with whole zero points.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...tensor.groups import in_groups, row_slabs
from ...tensor.packing import pack
from ...tensor.weight import QuantWeight

_MIN_BLOCK, _MAX_BLOCK = 16, 128  # activations are rounded to int8 by block, so long blocks lose accuracy


@dataclass(frozen=True)
class Blocks:
    """A weight in blocks. Column `j` is `((code - zero_point) * scale + offset)[:, j] * input_scale[j]`.

    It multiplies input `inputs[j]`. There are more columns than inputs where groups had to be padded.
    """

    qweight: Tensor  # uint8 [out, blocks, block_size * bits / 8]
    scales: Tensor  # fp32 [out, blocks]
    zero_points: Tensor | None  # uint8 [out, ceil(blocks * bits / 8)]; None is 2 ** (bits - 1)
    offsets: Tensor | None  # fp32 [groups, out]: what rounding the zero points left over
    inputs: Tensor  # int64 [columns]: the input that each column multiplies
    input_scale: Tensor  # fp32 [columns]; 0 for a column that only fills a group
    columns: Tensor  # int64 [in]: the column of each input
    bits: int
    block_size: int


def _pack_bytes(codes: Tensor, bits: int) -> Tensor:
    """Packs each row of codes into whole bytes, lowest bits first."""
    return pack(codes, bits).view(torch.uint8)[:, : -(-codes.shape[1] * bits // 8)]


def to_blocks(weight: QuantWeight, gain: float = 1.0) -> Blocks:
    """`gain` multiplies the whole weight."""
    bits = next(wide for wide in (2, 4, 8) if wide >= weight.bits)
    span = -(-weight.group_size // _MIN_BLOCK) * _MIN_BLOCK  # columns for each group
    block_size = math.gcd(span, _MAX_BLOCK)
    scale, zero = weight.scale.float() * gain, weight.zero()
    # The operators get whole zero points, and the remainder is added as an offset for each group.
    whole = zero.round().clamp(0, (1 << bits) - 1)
    offsets = None if torch.equal(whole, zero) else ((whole - zero) * scale).T

    stored = torch.arange(weight.in_features)
    places = stored // weight.group_size * span + stored % weight.group_size  # of the stored columns, once padded
    # The operators take a short last block, but the sums that meet the offsets need whole groups.
    width = int(places[-1]) + 1 if offsets is None else scale.shape[1] * span
    blocks = -(-width // block_size)
    order = stored if weight.input_order is None else weight.input_order.long()

    def by_block(values: Tensor) -> Tensor:
        return values.repeat_interleave(span // block_size, 1)[:, :blocks]

    qweight = torch.empty((weight.out_features, blocks * block_size * bits // 8), dtype=torch.uint8)
    for slab in row_slabs(weight.out_features, blocks * block_size, 1 << 20):
        codes = pad(in_groups(weight.rows(slab).codes(), weight.group_size), (0, span - weight.group_size))
        qweight[slab] = _pack_bytes(codes.flatten(1)[:, : blocks * block_size], bits)
    input_scale = torch.ones(weight.in_features) if weight.input_scale is None else weight.input_scale
    return Blocks(
        qweight=qweight.unflatten(1, (blocks, -1)),
        scales=by_block(scale),
        zero_points=None if (whole == 1 << (bits - 1)).all() else _pack_bytes(by_block(whole).byte(), bits),
        offsets=offsets,
        inputs=torch.zeros(width, dtype=torch.int64).index_copy(0, places, order),
        input_scale=torch.zeros(width).index_copy(0, places, input_scale),
        columns=places[order.argsort()],
        bits=bits,
        block_size=block_size,
    )
