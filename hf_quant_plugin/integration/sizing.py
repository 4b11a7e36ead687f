"""Tells `device_map="auto"` how large the packed weights will be, and how much of a GPU to leave free."""

from collections.abc import Iterable, Mapping

import torch
from accelerate.utils import CustomDtype
from torch import Tensor

from ..calibration.limits import free_device_memory
from ..kernels.triton.backend import SLAB_ELEMENTS
from ..methods.grid import DEVICE_SLAB
from ..methods.widths import bytes_per_value
from ..tensor.scheme import Scheme

MaxMemory = Mapping[int | str, int]

# A long prompt has part of a weight dequantized to 16 bits.
RUNNING_BYTES = 2 * SLAB_ELEMENTS
_ROUNDING_BYTES_PER_VALUE = 32  # of a slab, in the range search
_DTYPES_BY_SIZE = {0.25: CustomDtype.INT2, 0.5: CustomDtype.INT4, 1: torch.int8, 2: torch.float16}


def rounding_bytes(weights: Iterable[Tensor]) -> int:
    """Returns what quantizing the largest of `weights` takes. The loader may hold it twice, as it joins its parts."""
    sizes = (2 * each.nbytes + _ROUNDING_BYTES_PER_VALUE * min(each.numel(), DEVICE_SLAB) for each in weights)
    return max(sizes, default=0)


def _accelerator() -> str | None:
    return next((name for name in ("cuda", "xpu") if torch.get_device_module(name).is_available()), None)


def leave_room(max_memory: MaxMemory, room: int) -> MaxMemory:
    """Lowers each accelerator's share until `room` bytes stay free. A share that already leaves them is kept."""
    kind = _accelerator()

    def lowered(device: int | str, share: int) -> int:
        free = free_device_memory(torch.device(kind, device)) if kind and isinstance(device, int) else share
        return max(0, min(share, free - room))

    return {device: size if device in ("cpu", "disk") else lowered(device, size) for device, size in max_memory.items()}


def stand_in_dtypes(schemes: Mapping[str, Scheme], dense: Mapping[str, Tensor]) -> dict[str, object]:
    """Returns a dtype for each weight, such that any leading run of them is sized at least as large as it will be.

    transformers 4 sizes a weight by a dtype alone, and none has 4.4 bits. So a wider one makes up for narrower ones.
    """
    dtypes, spare = {}, 0.0
    for name in (name for name in dense if name in schemes):
        count = dense[name].numel()
        needed = count * bytes_per_value(schemes[name])
        size = next((size for size in _DTYPES_BY_SIZE if count * size + spare >= needed), max(_DTYPES_BY_SIZE))
        dtypes[name] = _DTYPES_BY_SIZE[size]
        spare += count * size - needed
    return dtypes
