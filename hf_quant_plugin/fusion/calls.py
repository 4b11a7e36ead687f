"""A module's arguments, bound to their names and to the roles that they play."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from torch import Tensor

# Holds arguments under their names, and values computed on the way under names in angle brackets.
Slots = dict[str, Any]
Role = Literal[
    "hidden",
    "mask",
    "bias",
    "memory",  # the encoder's output, from which cross attention makes its keys and values
    "cross_mask",
    "cross_bias",
    "padding",
    "positions",
    "cache_position",
    "rotary",
    "cache",
    "flag",
    "experts",
    "routing_weights",
    "unused",  # a tensor that falls into `**kwargs`. The probe checks that the code never reads it.
]

# The role of an argument, under each name that transformers has given it.
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("attention_mask", "mask"), "mask"),
    **dict.fromkeys(("encoder_hidden_states", "key_value_states"), "memory"),
    "encoder_attention_mask": "cross_mask",
    "position_bias": "bias",
    "encoder_decoder_position_bias": "cross_bias",
    "padding_mask": "padding",
    "position_ids": "positions",
    "top_k_index": "experts",
    "top_k_weights": "routing_weights",
    "cache_position": "cache_position",
    **dict.fromkeys(("position_embeddings", "position_embeddings_global", "position_embeddings_local"), "rotary"),
    **dict.fromkeys(("past_key_value", "past_key_values", "layer_past", "cache"), "cache"),
    **dict.fromkeys(("use_cache", "output_attentions", "output_hidden_states", "return_dict"), "flag"),
}
# These have their role only as parameters. Among `**kwargs`, they are meant for some other module.
_NAMED_ONLY = ("mask", "encoder_hidden_states", "key_value_states", "encoder_attention_mask", "position_bias")


class NotFusable(Exception):
    """A module, or one kind of call of it, cannot be fused. The message is the reason that users see."""


def refuse_argument(name: str) -> NoReturn:
    raise NotFusable(f"it is given {name}, an argument that fusion does not support")


def _classify_argument(value: Any) -> object:
    kind = type(value)
    if kind is Tensor:
        rank = value.ndim
        if rank == 3:  # hidden states, of one token or of several
            _, tokens, width = value.shape
            return value.dtype, value.layout, value.is_cpu, tokens == 1, width
        return value.dtype, value.layout, value.is_cpu, rank
    if kind is tuple:
        return tuple([(each.ndim, each.shape[-1:]) if type(each) is Tensor else type(each) for each in value])
    return value if value is None or kind is bool else kind


def classify_call(args: tuple[object, ...], kwargs: Mapping[str, object]) -> Hashable:
    """Returns the kind of a call: all that code may branch on, except lengths. Each kind is probed separately."""
    return *kwargs, *map(_classify_argument, args), *map(_classify_argument, kwargs.values())


def parameters_of(forward: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Returns the parameters of a class's forward that follow `self`, or none if it has no signature."""
    try:
        return dict(list(inspect.signature(forward).parameters.items())[1:])
    except (TypeError, ValueError):
        return {}


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a module's forward."""

    values: Slots  # in the order given
    positional: int  # how many of them were passed by position
    roles: Mapping[str, Role]  # only for the arguments that carry a value

    @staticmethod
    def bind(forward: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]) -> "Call":
        """Names the arguments. One with a value and no known role is refused."""
        parameters = parameters_of(forward)
        names = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        values = {**dict(zip(names, args, strict=False)), **kwargs}
        if not names or len(values) != len(args) + len(kwargs) or type(values.get(names[0])) is not Tensor:
            raise NotFusable("its first argument is not a plain tensor of hidden states")
        roles: dict[str, Role] = {names[0]: "hidden"}
        for name, value in values.items():
            default = parameters[name].default if name in parameters else False
            is_default_flag = value is default and isinstance(value, bool)
            if name in roles or value is None or is_default_flag:
                continue
            role = _ROLES.get(name) if name in parameters or name not in _NAMED_ONLY else None
            if role and (role == "flag") == isinstance(value, bool):
                roles[name] = role
            elif not role and name not in parameters and isinstance(value, Tensor):
                roles[name] = "unused"
            else:
                refuse_argument(name)
        return Call(values, len(args), roles)

    @property
    def hidden_name(self) -> str:
        """The name of the first parameter, which takes the hidden states."""
        return next(iter(self.roles))

    @property
    def hidden(self) -> Tensor:
        return self.values[self.hidden_name]

    def name_of(self, role: Role) -> str | None:
        return next((name for name, each in self.roles.items() if each == role), None)

    def names_of(self, *roles: Role) -> list[str]:
        return [name for name, each in self.roles.items() if each in roles]

    def get(self, role: Role) -> Any:
        """Returns the argument in this role, or None."""
        name = self.name_of(role)
        return None if name is None else self.values[name]

    def with_values(self, values: Mapping[str, object]) -> "Call":
        """Returns the same call, with the named arguments replaced."""
        return replace(self, values={**self.values, **values})

    def run(self, function: Callable[..., object]) -> object:
        items = list(self.values.items())
        return function(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))
