"""Brings one module at a time to the compute device, in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..nn.layer import QuantLayer
from ..tensor.weight import TENSOR_NAMES


def compute_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def for_compute(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns a copy, with floats in fp32. That cannot overflow as fp16 does, and is far faster on most CPUs."""
    return tensor.detach().to(device, torch.float32 if tensor.is_floating_point() else None, copy=True)


class Slot(NamedTuple):
    """A place where a module holds a tensor: a parameter, a buffer or a plain attribute."""

    members: dict[str, Any]
    name: str
    tensor: Tensor


def tensor_slots(module: nn.Module) -> Iterator[Slot]:
    """Yields every tensor in the module and its descendants, except packed weights. They are found by type."""
    for owner in module.modules():
        for members in (owner._parameters, owner._buffers, vars(owner)):
            is_packed = isinstance(owner, QuantLayer) and members is owner._parameters
            for name, value in members.items():
                if isinstance(value, Tensor) and not (is_packed and name in TENSOR_NAMES):
                    yield Slot(members, name, value)


def _place_packed(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for layer in module.modules():
        if isinstance(layer, QuantLayer):
            layer.quant.dtype = dtype
            if layer.resident().qweight.device != device:
                layer.store(layer.stored().to(device))


@contextmanager
def on_device(module: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Puts the module on `device` in fp32 for a while. Afterwards it is on the CPU in `dtype` again.

    It gets its original tensors back, which may be mapped from the checkpoint and take no memory. Only parameters
    that were changed are rewritten. A table that the module rebuilt stays as it is; see `restoring_tables`.
    """
    originals = list(tensor_slots(module))
    copies: dict[int, Tensor] = {}
    try:
        for members, name, tensor in originals:
            if id(tensor) not in copies:
                copy = for_compute(tensor, device)
                copies[id(tensor)] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
            members[name] = copies[id(tensor)]
        copies.clear()  # or a dense weight would outlive its packing
        _place_packed(module, device, torch.float32)
        yield
    finally:
        _place_packed(module, torch.device("cpu"), dtype)
        for slot in originals:
            _bring_back(slot)


def _bring_back(slot: Slot) -> None:
    members, name, original = slot
    current = members.get(name)
    if not isinstance(current, Tensor):  # a layer that was packed has no weight now
        return
    members[name] = original
    if current.is_meta:
        return
    if isinstance(original, nn.Parameter):
        if not torch.equal(values := current.to(original), original):
            original.data = values
    elif not torch.equal(values := current.to(original.device), original.to(current.dtype)):
        # The module's other attributes, such as a cached length, now describe the new table and not the old one.
        members[name] = values
