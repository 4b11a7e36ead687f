"""Questions about a module that both the probe and the runtime ask."""

from typing import TypeGuard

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


def is_config(value: object) -> bool:
    """Whether the value is a transformers config, or a view of one."""
    return hasattr(value, "sub_configs")


def own_attributes(module: nn.Module) -> dict[str, object]:
    """Returns the attributes that the module's own code set, leaving out those of `nn.Module` and of wrappers."""
    return {
        name: value for name, value in vars(module).items() if name not in _BASE_ATTRIBUTES and name not in _WRAPPERS
    }
