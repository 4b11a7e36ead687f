"""Notices any change to a module, or to what is inside it, since it was probed."""

from collections.abc import Mapping, Sized
from operator import attrgetter, getitem, is_, itemgetter

import torch
from torch import Tensor, nn

from ...compat.experts import unwrapped
from ...nn.layer import QuantLayer
from ..modules import is_config, original_class, own_attributes
from .obstacles import GLOBAL_HOOKS, LAYER_METHODS, dense_parameters

_get_format = attrgetter("dtype", "shape")


class Guard:
    """Remembers the sizes of the dicts that make up a module, and those of their entries that matter.

    It is checked on every call, with cold CPU caches, so it is laid out for a few passes in C over little memory.
    It refers neither to the module nor to its `__dict__`, as that cycle would delay freeing a deleted model.
    """

    def __init__(self, module: nn.Module) -> None:
        self.attribute_count = len(vars(module))
        self.get_own = itemgetter("_modules", "_parameters", *own_attributes(module))
        self.own_values = self.get_own(vars(module))

        self.sized: list[Sized] = [*GLOBAL_HOOKS]
        self.tables: list[Mapping[str, object]] = []
        self.keys: list[str] = []
        self._watch_table(module._modules)
        self.inner_modules = list(module.modules())[1:]
        for inner in self.inner_modules:
            self._watch_module(inner)
        self._watch_classes(module)
        self._watch_dense_parameters()
        self.sizes = list(map(len, self.sized))
        self.values = list(map(getitem, self.tables, self.keys))
        self.type, self.inner_types = type(module), list(map(type, self.inner_modules))

        configs = (value for each in module.modules() for value in own_attributes(each).values() if is_config(value))
        self.configs = list({id(config): vars(config) for config in map(unwrapped, configs)}.values())
        self.settings = [dict(each) for each in self.configs]

    def _watch_classes(self, module: nn.Module) -> None:
        """Watches what no probe runs, and so is not among a plan's dependencies: fused classes and packed layers."""
        methods: set[tuple[type, str]] = {(original_class(module), "forward")}  # its signature names the arguments
        methods |= {(type(inner), "__call__") for inner in self.inner_modules}
        for kind in set(map(type, module.modules())):
            if issubclass(kind, QuantLayer):
                methods |= {(kind, name) for name in LAYER_METHODS}
            elif "_unfused" in vars(kind):
                methods.add((kind, "forward"))
                self.sized.append(vars(kind))
        self.classes, self.method_names = zip(*methods, strict=True)
        self.methods = list(map(getattr, self.classes, self.method_names))

    def _watch_dense_parameters(self) -> None:
        """Assigning to a parameter's `data` keeps the parameter, and may change all that the kernel needs of it."""
        parameters = (each for inner in self.inner_modules for each in dense_parameters(inner).values())
        self.parameters = [each for each in parameters if type(each) is nn.Parameter and each.layout == torch.strided]
        self.formats = self._read_formats()

    def _read_formats(self) -> list[object]:
        parameters = self.parameters
        return [*map(_get_format, parameters), *map(Tensor.stride, parameters), *map(Tensor.data_ptr, parameters)]

    def _watch_entries(self, table: Mapping[str, object], keys: list[str]) -> None:
        present = [key for key in keys if key in table]
        self.tables += [table] * len(present)
        self.keys += present

    def _watch_table(self, table: Mapping[str, object]) -> None:
        self.sized.append(table)
        self._watch_entries(table, list(table))

    def _watch_module(self, inner: nn.Module) -> None:
        attributes = vars(inner)
        self.sized += [attributes, inner._forward_hooks, inner._forward_pre_hooks]
        self._watch_entries(attributes, ["training", "_parameters", "_forward_hooks", "_forward_pre_hooks", "forward"])
        if isinstance(inner, QuantLayer):  # the kernel reads its packed tensors afresh on each call
            self._watch_entries(attributes, ["quant", "bias"])
            self._watch_entries(inner._parameters, ["bias"])
        else:
            self._watch_entries(attributes, ["_modules", *own_attributes(inner)])
            self._watch_table(inner._modules)
            self._watch_table(inner._parameters)

    def holds(self, module: nn.Module) -> bool:
        """Whether the module is still as it was when this guard was made."""
        attributes = vars(module)
        try:
            return (
                list(map(len, self.sized)) == self.sizes
                and all(map(is_, map(getitem, self.tables, self.keys), self.values))
                and len(attributes) == self.attribute_count
                and self.get_own(attributes) == self.own_values
                and self.configs == self.settings
                and list(map(type, self.inner_modules)) == self.inner_types
                and type(module) is self.type
                and list(map(getattr, self.classes, self.method_names)) == self.methods
                and self._read_formats() == self.formats
            )
        except (
            AttributeError,
            KeyError,
            RuntimeError,
            TypeError,
            ValueError,
        ):  # an entry is gone, or == met a new tensor
            return False
