"""Copies a module cheaply, so that its code can run without touching the model."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..modules import original_class, own_attributes

_LARGEST_COPIED_TENSOR = 1 << 16


class Stub(nn.Module):
    """Takes a submodule's place in a copy. Calling it calls `function`."""

    def __init__(self, function: Callable[..., object], **attributes: object) -> None:
        super().__init__()
        vars(self).update(attributes, forward=function)


def is_small(tensor: Tensor) -> bool:
    """Whether a tensor is cheap to copy. A larger one is stood in for by one value, expanded to its shape."""
    return tensor.numel() <= _LARGEST_COPIED_TENSOR


def copy_module(
    module: nn.Module, copy_tensor: Callable[[Tensor], Tensor], copy_child: Callable[[str, nn.Module], nn.Module]
) -> nn.Module:
    """Returns a module of the same class, in eval mode and with no hooks, that shares no tensor with `module`."""

    def copy_value(value: object) -> Any:
        if isinstance(value, Tensor):
            return copy_tensor(value)
        return copy.copy(value) if isinstance(value, list | dict | set) else value

    copied = object.__new__(original_class(module))
    nn.Module.__init__(copied)
    vars(copied).update({name: copy_value(value) for name, value in own_attributes(module).items()}, training=False)
    copied._parameters = {name: copy_value(value) for name, value in module._parameters.items()}
    copied._buffers = {name: copy_value(value) for name, value in module._buffers.items()}
    copied._modules = {name: None if each is None else copy_child(name, each) for name, each in module._modules.items()}
    return copied


def make_linear_stub(layer: Any, function: Callable[..., object], scalar: Tensor) -> Stub:
    """Returns a stub with the sizes of `layer` and the dtype of `scalar`, as a module's code may look at both."""
    shape = layer.weight.shape
    out_features, in_features = reversed(shape) if getattr(layer, "transposed", False) else shape
    return Stub(function, weight=scalar.expand(shape), bias=None, in_features=in_features, out_features=out_features)


class AttributeSnapshot:
    """Remembers the attributes, parameters and children of a module and of all the modules inside it."""

    def __init__(self, module: nn.Module) -> None:
        self._tables = [table for each in module.modules() for table in (vars(each), each._parameters, each._modules)]
        self._before = [dict(table) for table in self._tables]
        attributes = (value for each in module.modules() for value in own_attributes(each).values())
        self._lengths = [(value, len(value)) for value in attributes if isinstance(value, list | dict | set)]

    def has_changed(self) -> bool:
        if any(len(container) != length for container, length in self._lengths):
            return True
        return any(
            table.keys() != before.keys() or any(table[name] is not value for name, value in before.items())
            for table, before in zip(self._tables, self._before, strict=True)
        )
