"""Notices any change to a module, or to what is inside it, since it was probed."""

from operator import attrgetter, getitem, is_, itemgetter
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..compat.experts import unwrapped
from ..nn.experts import QuantExperts
from ..nn.layer import QuantLayer
from ..nn.stack_view import StackView
from .probe import is_linear, original_class, own_attributes

_GLOBAL_HOOKS = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
_FORWARD = attrgetter("forward")


def runs_plainly() -> bool:
    """Whether nothing in this thread records or changes the operations of a forward pass."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or torch._C._get_tracing_state()
    )


def _is_config(value: Any) -> bool:
    return hasattr(value, "sub_configs")


def obstacle(module: nn.Module) -> str | None:
    """What would be lost if the modules inside `module` were not called."""
    if any(_GLOBAL_HOOKS):
        return "a global hook is registered"
    for name, inner in list(module.named_modules())[1:]:
        if inner._forward_hooks or inner._forward_pre_hooks:
            return f"{name} has a hook"
        if inner.training:
            return f"{name} is in training mode"
        for method, value in vars(inner).items():
            is_its_own = isinstance(value, MethodType) and value.__func__ is getattr(type(inner), method, None)
            if isinstance(getattr(type(inner), method, None), FunctionType) and not is_its_own:
                return f"{name} has its own {method}"
    return None


class Guard:
    """Keeps the sizes of the dicts that make up the modules, and those of their entries that matter. It is checked
    on every call, with cold caches, so it is laid out for a few passes in C over little memory.

    It refers neither to the module nor to its dict, which would keep a deleted model in memory until a collection.
    """

    def __init__(self, module: nn.Module) -> None:
        inside = list(module.modules())[1:]
        self.size, self.own = len(vars(module)), itemgetter("_modules", "_parameters", *own_attributes(module))
        self.own_values = self.own(vars(module))
        self.sized: list[Any] = [*_GLOBAL_HOOKS, module._modules]
        entries = [(module._modules, name) for name in module._modules]
        for inner in inside:
            attributes = vars(inner)
            self.sized += [attributes, inner._forward_hooks, inner._forward_pre_hooks]
            names = ["training", "_parameters", "_forward_hooks", "_forward_pre_hooks", "forward"]
            if isinstance(inner, QuantLayer):  # its tensors are read afresh on each call
                names.append("quant")
            else:
                names += ["_modules", *own_attributes(inner)]
                self.sized += [inner._modules, inner._parameters]
                entries += [(table, name) for table in (inner._modules, inner._parameters) for name in table]  # type: ignore[misc]
            entries += [(attributes, name) for name in names if name in attributes]
        self.sizes = list(map(len, self.sized))
        self.tables, self.names = zip(*entries, strict=True)
        self.values = list(map(getitem, self.tables, self.names))
        configs = (value for each in module.modules() for value in own_attributes(each).values() if _is_config(value))
        self.configs = list({id(config): vars(config) for config in map(unwrapped, configs)}.values())
        self.settings = [dict(each) for each in self.configs]
        self.inside, self.types = inside, list(map(type, inside))
        self.classes = list({original_class(each) for each in module.modules()})
        self.forwards = list(map(_FORWARD, self.classes))

    def holds(self, module: nn.Module) -> bool:
        attributes = vars(module)
        try:
            return (
                list(map(len, self.sized)) == self.sizes
                and all(map(is_, map(getitem, self.tables, self.names), self.values))
                and len(attributes) == self.size
                and self.own(attributes) == self.own_values
                and self.configs == self.settings
                and list(map(type, self.inside)) == self.types
                and list(map(_FORWARD, self.classes)) == self.forwards
            )
        except (KeyError, RuntimeError, TypeError, ValueError):  # an entry is gone, or == met a new tensor
            return False


def fingerprint(module: Any, any_index: bool) -> Any:
    """Equal for modules whose probes must come out the same."""
    if module is None:
        return None
    if is_linear(module):
        return type(module), module.weight.shape
    if type(module) is QuantExperts:
        return module.layout
    values = {**own_attributes(module), **module._parameters, **module._buffers}
    if any_index and type(values.get("layer_idx")) is int:
        del values["layer_idx"]
    kind, children = original_class(module), module._modules.items()
    return (
        kind,
        kind.forward,
        *((name, _summary(value)) for name, value in values.items()),
        *((name, fingerprint(child, any_index)) for name, child in children),
    )


def _summary(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, StackView):
        return value.layer.layout, value.transposed
    if value is None or isinstance(value, FunctionType | type) or type(value).__name__ == "builtin_function_or_method":
        return value
    if _is_config(value):
        return type(value), repr(vars(unwrapped(value)))
    is_data = isinstance(value, bool | int | float | str | tuple | list | dict | torch.dtype)
    return repr(value) if is_data else object()
