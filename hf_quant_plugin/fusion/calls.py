"""A module's arguments by name, and templates that repeat a call or a result with other values."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..structure.nested import agree

Slots = dict[str, Any]  # arguments under their names, and values made on the way under names in <>

# What an argument means, under each name that transformers has given it.
_ROLES = {
    "attention_mask": "mask",
    "padding_mask": "padding",
    "position_ids": "positions",
    "top_k_index": "chosen",
    "top_k_weights": "shares",
    "cache_position": "cache_position",
    **dict.fromkeys(("position_embeddings", "position_embeddings_global", "position_embeddings_local"), "rotary"),
    **dict.fromkeys(("past_key_value", "past_key_values", "layer_past", "cache"), "cache"),
    **dict.fromkeys(("use_cache", "output_attentions", "output_hidden_states", "return_dict"), "flag"),
}


class Unverified(Exception):
    """Says why a module cannot be fused."""


def _kind(value: Any) -> Any:
    kind = type(value)
    if kind is Tensor:
        rank = value.ndim
        return value.dtype, rank, value.is_cpu, rank == 3 and value.size(1) == 1  # one token, or several
    if kind is tuple:
        return tuple([each.ndim if type(each) is Tensor else type(each) for each in value])
    return value if value is None or kind is bool else kind


def form(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Hashable:
    """What code may branch on in a call, short of its sizes. Each form is probed before it runs fused."""
    return *kwargs, *map(_kind, args), *map(_kind, kwargs.values())


@dataclass(frozen=True)
class Call:
    values: Slots  # in the order given
    positional: int
    roles: Mapping[str, str]  # of the arguments that carry a value

    @staticmethod
    def bind(
        forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], strict: bool = True
    ) -> "Call":
        """Unless `strict`, only the first argument is given a role."""
        parameters = dict(list(inspect.signature(forward).parameters.items())[1:])
        names = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        values = {**dict(zip(names, args, strict=False)), **kwargs}
        if not names or len(values) != len(args) + len(kwargs) or type(values.get(names[0])) is not Tensor:
            raise Unverified("its arguments do not fit its signature")
        roles = {names[0]: "hidden"}
        for name, value in values.items() if strict else ():
            default = parameters[name].default if name in parameters else False
            if name in roles or value is None or (value is default and isinstance(value, bool)):
                continue
            if name not in _ROLES or (_ROLES[name] == "flag") != isinstance(value, bool):
                raise Unverified(f"it is passed {name}, which is unknown")
            roles[name] = _ROLES[name]
        return Call(values, len(args), roles)

    def name_of(self, role: str) -> str | None:
        return next((name for name, each in self.roles.items() if each == role), None)

    def get(self, role: str) -> Any:
        return self.values.get(self.name_of(role) or "")

    def widths(self) -> tuple[int, ...]:
        """The sizes that a probe takes from the call."""
        pairs = [value[0] for value in self.values.values() if type(value) is tuple and value]
        mask, hidden = self.get("mask"), self.get("hidden")
        has_all_rows = isinstance(mask, Tensor) and mask.shape[2:3] > hidden.shape[1:2]
        return has_all_rows, *(each.shape[-1] for each in (hidden, *pairs) if isinstance(each, Tensor) and each.ndim)

    def run(self, function: Callable[..., Any]) -> Any:
        items = list(self.values.items())
        return function(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))


@dataclass(frozen=True)
class Template:
    fill: Callable[[Slots], Any]
    uses: frozenset[str]


def template(value: Any, slots: Mapping[str, Any], what: str) -> Template:
    """Describes `value` by the `slots` that it is made of. A tensor may be a slot's own, or equal to it."""
    name = next((name for name, known in slots.items() if _is_same(value, known)), None)
    name = name or next((name for name, known in slots.items() if _is_equal(value, known)), None)
    if name:
        return Template(itemgetter(name), frozenset([name]))
    if value is None or type(value) in (bool, int, float, str):
        return Template(lambda _: value, frozenset())
    if type(value) not in (tuple, list, dict):
        raise Unverified(f"{what} holds something unknown")
    parts = [template(item, slots, what) for item in (value.values() if type(value) is dict else value)]
    fills, uses = [part.fill for part in parts], frozenset().union(*(part.uses for part in parts))
    if type(value) is dict:
        pairs = list(zip(value, fills, strict=True))
        return Template(lambda slots: {key: fill(slots) for key, fill in pairs}, uses)
    container = type(value)
    return Template(lambda slots: container([fill(slots) for fill in fills]), uses)


def _is_same(value: Any, known: Any) -> bool:
    if type(value) is int:
        return type(known) is int and value == known
    return value is known and value is not None and type(value) is not bool


def _is_equal(value: Any, known: Any) -> bool:
    if not (isinstance(value, Tensor) and isinstance(known, Tensor) and value.dtype == known.dtype == torch.float32):
        return False
    return agree(value, known)
