"""The table of back ends, and the choice of one for a weight."""

import torch

from ..log import warn_once
from ..tensor.weight import QuantWeight
from . import reference
from .aten import backend as aten
from .cpu import backend as cpu
from .interface import SLOW_PATH, Backend
from .resident import ResidentWeight
from .triton import backend as triton

# The first that is on a weight's device, and does not refuse it, runs it. The last takes everything.
BACKENDS = (
    cpu.BACKEND,
    triton.BACKEND,
    aten.CUDA,
    aten.MPS,
    aten.XPU,
    reference.BACKEND,
)


def backend_for(weight: QuantWeight | ResidentWeight) -> Backend:
    for backend in BACKENDS:
        if backend.is_on_device(weight.qweight) and backend.refusal(weight) is None:
            return backend
    raise AssertionError("The reference back end takes every weight.")


def backend_for_product(w: ResidentWeight) -> Backend:
    """Chooses as `backend_for` does, and says once why it chose the slow path."""
    backend = backend_for(w)
    if backend is reference.BACKEND:
        refusals = (each.refusal(w) for each in BACKENDS if each.is_on_device(w.qweight))
        no_kernel = f"there is no kernel for {w.qweight.device.type} devices; {SLOW_PATH}"
        warn_once(next(filter(None, refusals), no_kernel))
    return backend


def kernel_name(device: torch.device | str | int, w: ResidentWeight | None = None) -> str:
    """Names what runs a layer on `device`. Given the layer's weight, the answer is for that layer alone."""
    device = torch.device(device)
    for_device = (backend for backend in BACKENDS if backend.device_type in (device.type, None))
    backend = next(each for each in for_device if not (each.unavailable() if w is None else each.refusal(w)))
    return backend.name(device, w)
