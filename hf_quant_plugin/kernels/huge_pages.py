"""Memory for packed weights, in huge pages. Decoding reads them all for each token, and with small pages it
spends up to a fifth of that time on address translation."""

import ctypes
import math
import mmap
import sys
import threading
import weakref
from contextlib import suppress

import torch
from torch import Tensor

_SMALLEST, _SLAB, _ALIGNMENT = 1 << 16, 1 << 26, 64
_lock = threading.Lock()
_latest: "weakref.ref[mmap.mmap] | None" = None  # a slab lives as long as any tensor in it


def trim_heap() -> None:
    """Hands back to the system what glibc keeps of freed memory."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def empty_words(shape: tuple[int, ...]) -> Tensor:
    """Allocates an int32 tensor on the CPU. Most weights are smaller than a huge page, so they share slabs."""
    global _latest
    count = math.prod(shape)
    if 4 * count < _SMALLEST or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=torch.int32, device="cpu")
    size = -(-4 * count // _ALIGNMENT) * _ALIGNMENT
    with _lock:
        slab = None if _latest is None else _latest()
        if slab is None or slab.tell() + size > len(slab):
            trim_heap()  # what is repacked here was on the heap, where nothing would reuse its room
            slab = mmap.mmap(-1, max(_SLAB, size), flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel built without them
                slab.madvise(mmap.MADV_HUGEPAGE)
            _latest = weakref.ref(slab)
        offset = slab.tell()
        slab.seek(offset + size)
    return torch.frombuffer(slab, dtype=torch.int32, count=count, offset=offset).view(shape)
