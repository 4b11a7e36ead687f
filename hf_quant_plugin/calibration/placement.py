"""Brings one module at a time to the compute device, in fp32."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import zip_longest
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


def _modules(module: nn.Module, without: Collection[nn.Module]) -> list[nn.Module]:
    """Returns the module and its descendants, except those that are only reached through one of `without`."""
    return [each for _, each in module.named_modules(memo=set(without))]


def tensor_slots(module: nn.Module, without: Collection[nn.Module] = ()) -> Iterator[Slot]:
    """Yields every tensor in the module and its descendants, except packed weights. They are found by type."""
    for owner in _modules(module, without):
        for members in (owner._parameters, owner._buffers, vars(owner)):
            is_packed = isinstance(owner, QuantLayer) and members is owner._parameters
            for name, value in members.items():
                if isinstance(value, Tensor) and not (is_packed and name in TENSOR_NAMES):
                    yield Slot(members, name, value)


def _packed_layers(module: nn.Module, without: Collection[nn.Module] = ()) -> list[QuantLayer]:
    return [each for each in _modules(module, without) if isinstance(each, QuantLayer)]


def _place_packed(layers: list[QuantLayer], device: torch.device, dtype: torch.dtype) -> None:
    for layer in layers:
        layer.quant.dtype = dtype
        if layer.resident().qweight.device != device:
            layer.store(layer.stored().to(device))


def _fill_with_copies(slots: list[Slot], device: torch.device) -> None:
    """Slots that shared a tensor share its copy."""
    copies: dict[int, Tensor] = {}
    for members, name, tensor in slots:
        if id(tensor) not in copies:
            copy = for_compute(tensor, device)
            copies[id(tensor)] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
        members[name] = copies[id(tensor)]


def move_for_compute(module: nn.Module, device: torch.device, without: Collection[nn.Module] = ()) -> None:
    """Gives the module frozen fp32 copies of its tensors on `device`. The modules in `without` are left out."""
    _fill_with_copies(list(tensor_slots(module, without)), device)
    _place_packed(_packed_layers(module, without), device, torch.float32)


@contextmanager
def on_device(
    module: nn.Module, device: torch.device, dtype: torch.dtype, without: Collection[nn.Module] = ()
) -> Iterator[None]:
    """As `move_for_compute`, for a while. Afterwards the module is on the CPU in `dtype` again.

    It gets its original tensors back, which may be mapped from the checkpoint and take no memory. Only parameters
    that were changed are rewritten. A table that the module rebuilt stays as it is; see `restoring_tables`.
    """
    originals = list(tensor_slots(module, without))
    try:
        move_for_compute(module, device, without)
        yield
    finally:
        _place_packed(_packed_layers(module, without), torch.device("cpu"), dtype)
        for slot in originals:
            _bring_back(slot)


@contextmanager
def visiting(module: nn.Module, device: torch.device) -> Iterator[None]:
    """A quicker `on_device` for a module that is only read. Its packed layers must be in the checkpoint's layout."""
    dtypes = [(layer, layer.quant.dtype) for layer in _packed_layers(module)]
    slots = list(tensor_slots(module))
    for layer, _ in dtypes:
        held = layer._parameters
        slots += [Slot(held, name, tensor) for name in TENSOR_NAMES if (tensor := held[name]) is not None]
        layer.quant.dtype = torch.float32
    copies: list[Tensor] = []
    try:
        _fill_with_copies(slots, device)
        copies = [members[name] for members, name, _ in slots]
        yield
    finally:
        for (members, name, original), copy in zip_longest(slots, copies):
            if copy is None or members.get(name) is copy:  # a table that the module has rebuilt stays
                members[name] = original
        for layer, dtype in dtypes:
            layer.quant.dtype = dtype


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
