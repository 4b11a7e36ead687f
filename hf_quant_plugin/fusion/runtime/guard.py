"""Notices any change to some modules, or to what is inside them, since they were probed."""

from collections.abc import Mapping, Sequence, Sized
from operator import attrgetter, getitem, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from ...compat.experts import unwrapped
from ...kernels import cpu
from ...nn.layer import QuantLayer
from ..modules import is_adapted, is_config, linear_of, original_class, own_attributes, walk
from . import adapters
from .obstacles import GLOBAL_HOOKS, LAYER_METHODS, dense_parameters

_ADAPTER_PARTS = ("lora_A", "lora_B", "lora_dropout")
_get_format = attrgetter("dtype", "shape")


def _are_same_in_python(tables: Any, keys: Any, values: Any, sized: Any, sizes: Any) -> bool:
    return tuple(map(len, sized)) == sizes and all(map(is_, map(getitem, tables, keys), values))


_are_same = getattr(cpu._C, "are_same", _are_same_in_python)  # a GPU fuses without the C kernel too


class Guard:
    """Remembers the sizes of the dicts that make up a module, and those of their entries that matter.

    It is checked on every call, with cold CPU caches, so it is laid out for a few passes in C over little memory.
    It refers neither to the modules nor to their `__dict__`, as that cycle would delay freeing a deleted model.
    """

    def __init__(self, modules: Sequence[nn.Module], watches_own_hooks: bool = False) -> None:
        self.attribute_counts = [len(vars(each)) for each in modules]
        self.getters = [itemgetter("_modules", "_parameters", "training", *own_attributes(each)) for each in modules]
        self.own_values = [get(vars(each)) for get, each in zip(self.getters, modules, strict=True)]

        self.sized: list[Sized] = [*GLOBAL_HOOKS]
        self.tables: list[Mapping[str, object]] = []
        self.keys: list[str] = []
        self.inner_modules: list[nn.Module] = []
        for module in modules:
            self.sized += [module._forward_hooks, module._forward_pre_hooks] if watches_own_hooks else []
            self._watch_table(module._modules)
            self._watch_table(module._parameters)
            for _, inner in list(walk(module))[1:]:
                self._watch_module(inner)
        self._watch_classes(modules)
        self._watch_dense_parameters(modules)
        columns: Any = (self.tables, self.keys, map(getitem, self.tables, self.keys), self.sized, map(len, self.sized))
        self.entries_and_sizes: tuple[Any, ...] = tuple(map(tuple, columns))
        self.types, self.inner_types = list(map(type, modules)), list(map(type, self.inner_modules))

        every = [each for module in modules for _, each in walk(module)]
        configs = (value for each in every for value in own_attributes(each).values() if is_config(value))
        self.configs = list({id(config): vars(config) for config in map(unwrapped, configs)}.values())
        self.settings = [dict(each) for each in self.configs]

    def _watch_classes(self, modules: Sequence[nn.Module]) -> None:
        """Watches what no probe runs, and so is not among a plan's dependencies: fused classes, and layers."""
        # The signature of the original forward names the arguments.
        methods: set[tuple[type, str]] = {(original_class(module), "forward") for module in modules}
        methods |= {(type(inner), "__call__") for inner in self.inner_modules}
        methods |= {(type(inner), "forward") for inner in self.inner_modules if is_adapted(inner)}
        if any(type(inner) is nn.Linear for inner in self.inner_modules):
            methods.add((nn.Linear, "forward"))
            self._watch_entries(vars(nn.functional), ["linear"])
        for kind in set(map(type, (*modules, *self.inner_modules))):
            if issubclass(kind, QuantLayer):
                methods |= {(kind, name) for name in LAYER_METHODS}
            elif "_unfused" in vars(kind):
                methods.add((kind, "forward"))
                self.sized.append(vars(kind))
        self.classes, self.method_names = zip(*methods, strict=True)
        self.methods = list(map(getattr, self.classes, self.method_names))

    def _watch_dense_parameters(self, modules: Sequence[nn.Module]) -> None:
        """Assigning to a parameter's `data` keeps the parameter, and may change all that the kernel needs of it."""
        owners = (inner for module in modules for _, inner in walk(module))  # which leaves out an adapter's matrices
        parameters = (each for inner in owners for each in dense_parameters(linear_of(inner) or inner).values())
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

    def _watch_call(self, inner: nn.Module) -> None:
        """Watches for what would make calling the module do more than its class's forward."""
        attributes = vars(inner)
        self.inner_modules.append(inner)
        self.sized += [attributes, inner._forward_hooks, inner._forward_pre_hooks]
        self._watch_entries(attributes, ["training", "_parameters", "_forward_hooks", "_forward_pre_hooks", "forward"])

    def _watch_module(self, inner: nn.Module) -> None:
        attributes = vars(inner)
        self._watch_call(inner)
        if isinstance(inner, QuantLayer):  # a native program watches the packed tensors itself
            self._watch_entries(attributes, ["quant", "bias"])
            self._watch_entries(inner._parameters, ["bias"])
        elif is_adapted(inner):
            self._watch_adapters(inner)
        else:
            self._watch_entries(attributes, ["_modules", *own_attributes(inner)])
            self._watch_table(inner._modules)
            self._watch_table(inner._parameters)

    def _watch_adapters(self, layer: Any) -> None:
        """PEFT's layer has a dozen submodules, of which few play a part."""
        attributes = vars(layer)
        self._watch_entries(attributes, list(adapters.STATE))
        self.sized += [each for name in adapters.STATE if isinstance(each := attributes.get(name), list | dict)]
        self._watch_entries(layer._modules, ["base_layer", *_ADAPTER_PARTS])
        self._watch_module(layer.base_layer)
        for part in map(layer._modules.get, _ADAPTER_PARTS):
            self._watch_table(part._modules)
            for name in adapters.active_adapters(layer):
                self._watch_call(part[name])

    def holds(self, modules: Sequence[nn.Module]) -> bool:
        """Whether the modules are still as they were when this guard was made."""
        attributes = list(map(vars, modules))
        try:
            return (
                _are_same(*self.entries_and_sizes)
                and list(map(len, attributes)) == self.attribute_counts
                and list(map(itemgetter.__call__, self.getters, attributes)) == self.own_values
                and self.configs == self.settings
                and list(map(type, self.inner_modules)) == self.inner_types
                and list(map(type, modules)) == self.types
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
