"""Notices any change to a module, or to what is inside it, since it was probed."""

from collections.abc import Mapping, Sized
from operator import attrgetter, getitem, is_, itemgetter

from torch import nn

from ...compat.experts import unwrapped
from ...nn.layer import QuantLayer
from ..modules import is_config, original_class, own_attributes
from .obstacles import GLOBAL_HOOKS

_get_forward = attrgetter("forward")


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
        self.sizes = list(map(len, self.sized))
        self.values = list(map(getitem, self.tables, self.keys))
        self.inner_types = list(map(type, self.inner_modules))

        configs = (value for each in module.modules() for value in own_attributes(each).values() if is_config(value))
        self.configs = list({id(config): vars(config) for config in map(unwrapped, configs)}.values())
        self.settings = [dict(each) for each in self.configs]
        self.classes = list({original_class(each) for each in module.modules()})
        self.forwards = list(map(_get_forward, self.classes))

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
        if isinstance(inner, QuantLayer):  # the kernel reads its tensors afresh on each call
            self._watch_entries(attributes, ["quant"])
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
                and list(map(_get_forward, self.classes)) == self.forwards
            )
        except (KeyError, RuntimeError, TypeError, ValueError):  # an entry is gone, or == met a new tensor
            return False
