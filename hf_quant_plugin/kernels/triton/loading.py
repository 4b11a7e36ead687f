"""Compiles and checks each kernel at its first use on a device, and remembers which ones failed."""

import atexit
from functools import cache
from importlib.util import find_spec

import torch
from torch import cuda

from ...log import warn_once
from ..interface import root_cause
from ..resident import ResidentWeight
from .variants import Card, Kernel, Variant

# By device and variant: the checked kernels, and why the others are not used.
kernels: dict[tuple[int, Variant], Kernel] = {}
failures: dict[tuple[int, Variant], str] = {}


@cache
def start_triton() -> str | None:
    """Has Triton build its launcher, which takes a C compiler. Returns the reason if it cannot."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton raises many kinds
        return f"Triton does not start: {root_cause(error)}"
    return None


@cache
def card_of(device: int) -> Card:
    properties = cuda.get_device_properties(device)
    return Card.of(properties.multi_processor_count, properties.major, properties.minor, bool(torch.version.hip))


def load_kernel(variant: Variant, device: torch.device, index: int) -> Kernel | None:
    """Returns a kernel for the current device, whose number is `index`. If it is not usable, warns instead."""
    if (index, variant) in failures or (index, variant) in kernels:
        return kernels.get((index, variant))
    if cuda.is_current_stream_capturing():
        warn_once(
            "a GPU kernel cannot be checked while a CUDA graph is captured, so this graph uses plain torch, which is "
            "slow. Run the same shapes once before capturing."
        )
        return None
    try:
        from .check import check_variant

        kernels[index, variant] = check_variant(variant, device, card_of(index).processors)
        return kernels[index, variant]
    except torch.OutOfMemoryError:
        raise  # this says nothing about the kernel
    except Exception as error:  # Triton raises many kinds, from its compiler, ptxas, gcc and the driver
        why = root_cause(error)
    if not failures:
        warn_once(
            f"the {variant.kernel} GPU kernel cannot be used ({why}); using plain torch, which is slow. "
            "report(model) names the layers."
        )
    failures[index, variant] = why
    return None


def kernel_name(device: int, w: ResidentWeight | None = None) -> str:
    """Names what runs `w`, or any layer, as far as first uses have shown."""
    sizes = None if w is None else (w.in_features, w.bits, w.group_size)
    failed = {
        variant.kernel: why
        for (index, variant), why in failures.items()
        if index == device and any(sizes in (None, (f.in_features, f.bits, f.group_size)) for f in variant.forms)
    }
    return f"torch in place of triton {', '.join(failed)} ({next(iter(failed.values()))})" if failed else "triton"


atexit.register(kernels.clear)  # Triton cannot unload them once its own modules are gone
