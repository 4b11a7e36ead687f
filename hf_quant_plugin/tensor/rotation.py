"""An orthonormal Hadamard rotation in blocks of inputs. It is its own inverse."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

BLOCK = 64


@cache
def _hadamard(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns Sylvester's matrix, divided by the square root of its size."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    with torch.inference_mode(False):
        return torch.tensor(signs, dtype=dtype, device=device) / size**0.5


def _runs(count: int) -> Iterator[tuple[int, int]]:
    """Yields the length and block size of each run: the whole blocks, then the rest in falling powers of two."""
    if count >= BLOCK:
        yield count - count % BLOCK, BLOCK
    yield from ((1 << bit, 1 << bit) for bit in reversed(range(BLOCK.bit_length() - 1)) if count >> bit & 1)


def rotate(values: Tensor) -> Tensor:
    """Rotates along the last axis, and returns a new tensor."""
    runs = list(_runs(values.shape[-1]))
    parts = []
    with torch.autocast("cpu" if values.is_meta else values.device.type, enabled=False):
        for part, (_, size) in zip(values.split([length for length, _ in runs], -1), runs, strict=True):
            parts.append((part.reshape(-1, size) @ _hadamard(size, values.device, values.dtype)).view(part.shape))
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]
