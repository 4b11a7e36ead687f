"""The bit stream that holds codes: code `i` of a row sits at bit `i * bits`, lowest bit first."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# Eight one-byte codes fill an int64. Closing the gap between neighbouring fields three times, at
# these field widths, leaves them contiguous in its low bytes.
_FIELD_WIDTHS = (8, 16, 32)


def packed_words(count: int, bits: int) -> int:
    """Returns the number of int32 words that hold `count` codes."""
    return -(-count * bits // 32)


def _even_fields(width: int, used: int) -> int:
    """Returns a mask of the low `used` bits of every other `width`-bit field."""
    return sum(((1 << used) - 1) << start for start in range(0, 64, 2 * width))


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 `[rows, count]` -> int32 `[rows, ceil(count * bits / 32)]`, padded with zero bits."""
    rows, count = codes.shape
    blocks = -(-count // 32)
    words = pad(codes, (0, -count % 32)).reshape(-1).view(torch.int64)
    for width in _FIELD_WIDTHS:
        used = width * bits // 8
        mask = _even_fields(width, used)
        words = (words & mask) | (((words >> width) & mask) << used)
    stream = words.view(torch.uint8).view(-1, 8)[:, :bits].contiguous().view(-1).view(torch.int32)
    return stream.view(rows, blocks * bits)[:, : packed_words(count, bits)].contiguous()


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `pack`: uint8 `[rows, count]`."""
    rows, blocks = packed.shape[0], -(-count // 32)
    if 8 % bits == 0 and not packed.is_cpu:
        return unpack_bytes(packed, bits, count)
    stream = pad(packed, (0, blocks * bits - packed.shape[1])).reshape(-1).view(torch.uint8)
    words = pad(stream.view(-1, bits), (0, 8 - bits)).view(-1).view(torch.int64)
    for width in reversed(_FIELD_WIDTHS):
        used = width * bits // 8
        mask = _even_fields(width, used)
        words = (words & mask) | (((words >> used) & mask) << width)
    return words.view(torch.uint8).view(rows, blocks * 32)[:, :count]


def unpack_bytes(packed: Tensor, bits: int, count: int) -> Tensor:
    """As `unpack`, where no code crosses a byte. It takes three launches on a GPU, but is the slower way on a CPU."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    codes = packed.contiguous().view(torch.uint8)[..., None] >> shifts
    return codes.bitwise_and_((1 << bits) - 1).flatten(1)[:, :count]
