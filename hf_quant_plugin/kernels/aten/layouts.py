"""Converts a weight's codes to and from the layouts that torch's products read. Its other tensors stay as they are."""

import torch
from torch import Tensor

from ...tensor.packing import unpack_bytes
from ..resident import Layout, ResidentWeight

_SIGN_BIT = 0x80


def _reorder_nibbles(words: Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    """Views the 4-bit codes of `words` as `shape`, permutes them, and returns them as flat int32 words."""
    rows = words.flatten(1)
    codes = unpack_bytes(rows, 4, 8 * rows.shape[1]).view(shape).permute(order).reshape(-1, 2)
    return (codes[:, 0] | (codes[:, 1] << 4)).view(torch.int32)


def _to_fragments(stream: Tensor) -> Tensor:
    """`[out, words]` -> `[out / 8, steps, 8 rows, 4 lanes, blocks]`, in the order that a warp loads it for `mma`.

    A block is 32 codes of one row. Its code `8 * i + 2 * lane + parity` is nibble `4 * parity + i` of the lane's word.
    """
    rows, words = stream.shape
    blocks = next(count for count in (4, 2, 1) if words % (4 * count) == 0)  # a lane loads these at once
    tiles, steps = rows // 8, words // (4 * blocks)
    reordered = _reorder_nibbles(stream, (tiles, 8, steps, blocks, 4, 4, 2), (0, 2, 1, 5, 3, 6, 4))
    return reordered.view(tiles, steps, 8, 4, blocks)


def with_layout(w: ResidentWeight, layout: Layout) -> ResidentWeight:
    """Repacks a weight that is in the checkpoint's layout."""
    if layout is Layout.FRAGMENTS:
        return w._replace(qweight=_to_fragments(w.qweight), layout=layout)
    if layout is Layout.SIGNED:
        return w._replace(
            qweight=(w.qweight.contiguous().view(torch.uint8) ^ _SIGN_BIT).view(torch.int8), layout=layout
        )
    return w


def stream_rows(w: ResidentWeight, index: Tensor) -> Tensor:
    """Returns the codes of some rows of a weight in one of those layouts, as a checkpoint's `[len(index), words]`."""
    if w.layout is Layout.SIGNED:
        return (w.qweight[index].view(torch.uint8) ^ _SIGN_BIT).view(torch.int32)
    _, steps, _, _, blocks = w.qweight.shape
    rows = w.qweight[index // 8, :, index % 8]
    reordered = _reorder_nibbles(rows, (len(index), steps, 4, blocks, 2, 4), (0, 1, 3, 5, 2, 4))
    return reordered.view(len(index), steps * blocks * 4)


def without_layout(w: ResidentWeight) -> ResidentWeight:
    """The inverse of `with_layout`."""
    if w.layout is Layout.STREAM:
        return w
    every_row = torch.arange(w.out_features, device=w.qweight.device)
    return w._replace(qweight=stream_rows(w, every_row), layout=Layout.STREAM)
