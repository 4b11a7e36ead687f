"""Makes a template from one example of a call or a result, and fills it in with other values."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..structure.nested import agree
from .calls import NotFusable, Slots
from .plan import Constant, Container, Slot, Template


def make_template(value: object, slots: Mapping[str, object], action: str) -> Template:
    """Describes `value` in terms of `slots`. `action` says what the module does with it, as in "returns"."""
    for matches in (_is_same_object, _is_equal_tensor):
        for name, known in slots.items():
            if matches(value, known):
                return Slot(name)
    if value is None or type(value) is bool or type(value) is int or type(value) is float or type(value) is str:
        return Constant(value)
    if type(value) is dict:
        return Container("dict", tuple(make_template(item, slots, action) for item in value.values()), tuple(value))
    if type(value) is tuple or type(value) is list:
        items = tuple(make_template(item, slots, action) for item in value)
        return Container("tuple" if type(value) is tuple else "list", items)
    raise NotFusable(f"it {action} a value that fused code does not compute")


def _is_same_object(value: object, known: object) -> bool:
    if type(value) is int or type(value) is torch.device:
        return type(known) is type(value) and value == known
    return value is known and value is not None and type(value) is not bool


def _is_equal_tensor(value: object, known: object) -> bool:
    if type(value) is not Tensor or type(known) is not Tensor:
        return False
    return value.dtype == known.dtype == torch.float32 and agree(value, known)


def slots_used(template: Template) -> set[str]:
    if isinstance(template, Container):
        return {name for item in template.items for name in slots_used(item)}
    return {template.name} if isinstance(template, Slot) else set()


def compile_template(template: Template) -> Callable[[Slots], Any]:
    """Returns a function that builds the template's value from slots. It runs for each token, so it is kept short."""
    if isinstance(template, Slot):
        return itemgetter(template.name)
    if isinstance(template, Constant):
        value = template.value
        return lambda _: value
    if template.kind == "dict":
        return _compile_dict(dict(zip(template.keys, template.items, strict=True)))
    names = [item.name for item in template.items if isinstance(item, Slot)]
    if template.kind == "tuple" and len(names) == len(template.items) > 1:
        return itemgetter(*names)
    fillers = [compile_template(item) for item in template.items]
    container = tuple if template.kind == "tuple" else list
    return lambda slots: container([fill(slots) for fill in fillers])


def _compile_dict(items: Mapping[str, Template]) -> Callable[[Slots], Slots]:
    constants: Slots = {key: item.value if isinstance(item, Constant) else None for key, item in items.items()}
    fillers = [(key, compile_template(item)) for key, item in items.items() if not isinstance(item, Constant)]

    def fill_dict(slots: Slots) -> Slots:
        filled = constants.copy()
        for key, fill in fillers:
            filled[key] = fill(slots)
        return filled

    return fill_dict
