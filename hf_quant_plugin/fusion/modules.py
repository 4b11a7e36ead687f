"""Questions about a module that both the probe and the runtime ask."""

import sys
from collections.abc import Iterator
from typing import TypeGuard

import torch
from torch import nn

from ..nn.convert import QuantConv1D, QuantLinear
from ..nn.experts import QuantExperts
from ..nn.layer import QuantLayer

_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
# These wrap a module's forward, and so play no part inside it.
_WRAPPERS = frozenset({"forward", "_old_forward", "_hf_hook", "_gradient_checkpointing_func", "_fusion"})


def original_class(module: nn.Module) -> type[nn.Module]:
    """Returns the class that the module had before it was fused."""
    return vars(type(module)).get("_unfused", type(module))


def is_linear(module: nn.Module | None) -> TypeGuard[QuantLayer]:
    """Whether the module is a packed linear layer with no forward of its own."""
    return getattr(type(module), "forward", None) in (QuantLinear.forward, QuantConv1D.forward)


def is_packed(module: nn.Module | None) -> TypeGuard[QuantLayer]:
    """Whether the module is a packed linear layer or a packed stack of experts."""
    return is_linear(module) or type(module) is QuantExperts


def is_dense_linear(module: nn.Module | None) -> TypeGuard[nn.Linear]:
    return type(module) is nn.Linear and runs_stock_linear()


def runs_stock_linear() -> bool:
    """Whether `nn.Linear.forward`, and the function that it calls, are still torch's own."""
    is_stock_forward = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
    return is_stock_forward and nn.functional.linear is torch._C._nn.linear


def is_adapted(module: nn.Module | None) -> bool:
    """Whether the module is PEFT's own LoRA layer, around a packed linear layer."""
    lora = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    return module is not None and type(module) is lora and is_linear(module._modules.get("base_layer"))


def linear_of(module: nn.Module | None) -> QuantLayer | None:
    """Returns the packed linear layer that a module is or adapts, if any."""
    if module is not None and is_adapted(module):
        module = module._modules["base_layer"]
    return module if is_linear(module) else None


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the module and those inside it, with their paths. It does not go into a layer with an adapter."""
    yield path, module
    for name, child in () if is_adapted(module) else module.named_children():
        yield from walk(child, join(path, name))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def is_config(value: object) -> bool:
    """Whether the value is a transformers config, or a view of one."""
    return hasattr(value, "sub_configs")


def own_attributes(module: nn.Module) -> dict[str, object]:
    """Returns the attributes that the module's own code set, leaving out those of `nn.Module` and of wrappers."""
    return {
        name: value for name, value in vars(module).items() if name not in _BASE_ATTRIBUTES and name not in _WRAPPERS
    }
