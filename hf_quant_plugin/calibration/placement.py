"""Brings one module at a time to the compute device, in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.layer import QuantLayer
from ..tensor.weight import TENSOR_NAMES


def compute_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def for_compute(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy. fp32 cannot overflow as fp16 does, and is far faster than either half type on most CPUs."""
    return tensor.detach().to(device, torch.float32 if tensor.is_floating_point() else None, copy=True)


def _tensor_slots(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Every tensor that the module holds, found by type and never by name."""
    for owner in module.modules():
        for table in (owner._parameters, owner._buffers, vars(owner)):
            is_packed = isinstance(owner, QuantLayer) and table is owner._parameters
            for name, value in table.items():
                if isinstance(value, Tensor) and not (is_packed and name in TENSOR_NAMES):
                    yield table, name


def _place_packed(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for layer in module.modules():
        if isinstance(layer, QuantLayer):
            layer.quant.dtype = dtype
            if layer.resident().qweight.device != device:
                layer.store(layer.stored().to(device))


@contextmanager
def on_device(module: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Afterwards the module is on the CPU in `dtype` again. It gets its very own tensors back, which may be
    mapped from the checkpoint and take no memory; only those that were changed are rewritten."""
    originals = [(table, name, table[name]) for table, name in _tensor_slots(module)]
    copies: dict[int, Tensor] = {}
    try:
        for table, name, tensor in originals:
            if id(tensor) not in copies:
                copy = for_compute(tensor, device)
                copies[id(tensor)] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
            table[name] = copies[id(tensor)]
        copies.clear()  # or a dense weight would outlive its packing
        _place_packed(module, device, torch.float32)
        yield
    finally:
        _place_packed(module, torch.device("cpu"), dtype)
        for table, name, tensor in originals:
            if isinstance(current := table.get(name), Tensor):  # a layer that was packed has no weight now
                if (
                    isinstance(tensor, nn.Parameter)
                    and not current.is_meta
                    and not torch.equal(new := current.to(tensor), tensor)
                ):
                    tensor.data = new
                table[name] = tensor
