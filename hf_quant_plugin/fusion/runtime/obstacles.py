"""Finds what keeps a module from running fused: the state of the thread, hooks, and weights that no kernel takes."""

from types import FunctionType, MethodType

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ...kernels.cpu import fused
from ..modules import is_packed

GLOBAL_HOOKS = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)


def is_plain_inference() -> bool:
    """Whether nothing in this thread records or changes the operations of a forward pass."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or torch._C._get_tracing_state()
    )


def find_obstacle(module: nn.Module) -> str | None:
    """Says what would be lost if the modules inside `module` were not called, or returns None."""
    if any(GLOBAL_HOOKS):
        return "a global hook is registered"
    for name, inner in list(module.named_modules())[1:]:
        if inner._forward_hooks or inner._forward_pre_hooks:
            return f"{name} has a hook"
        if inner.training:
            return f"{name} is in training mode"
        if method := _find_overridden_method(inner):
            return f"{name} has its own {method}"
    return None


def _find_overridden_method(module: nn.Module) -> str | None:
    """Returns the name of a method of the module's class that is hidden by an attribute of the module."""
    for name, value in vars(module).items():
        of_class = getattr(type(module), name, None)
        is_same = isinstance(value, MethodType) and value.__func__ is of_class
        if isinstance(of_class, FunctionType) and not is_same:
            return name
    return None


def has_kernel_for(module: nn.Module, hidden: Tensor) -> bool:
    """Whether the kernels take this input and these weights, which must not be sharded, offloaded or untiled."""
    if hidden.dtype not in fused.DTYPES or hidden.is_meta:
        return False
    parameters = (each for inner in module.modules() for each in inner._parameters.values() if each is not None)
    if not all(type(each) is nn.Parameter and each.device == hidden.device for each in parameters):
        return False
    return not hidden.is_cpu or all(each.resident().is_tiled for each in module.modules() if is_packed(each))
