"""Runs packed experts through transformers' experts interface, which version 5 added."""

from typing import TypeVar

from torch import nn
from transformers import PretrainedConfig

from ..log import warn_once
from . import patches

_PACKED = "packed_experts"  # the name under which the forward function is registered
_Config = TypeVar("_Config")


def register() -> None:
    """Registers transformers' own `batched_mm` function under a name of ours, so that it stays in use for packed
    experts if other code replaces `batched_mm`. It handles gates, biases and norms, and reaches a stack only as
    `bmm(stack[chosen], x)`, which a packed stack runs without a copy."""
    if patches.check("register_experts"):
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        if batched := ALL_EXPERTS_FUNCTIONS.get("batched_mm"):
            ALL_EXPERTS_FUNCTIONS.register(_PACKED, batched)


class _PackedConfig:
    """A view of the model's config that names the registered function.

    The config itself is left alone, as dense experts share it, and `batched_mm` would copy theirs for each token.
    """

    _experts_implementation = _PACKED

    def __init__(self, config: PretrainedConfig) -> None:
        self.original = config

    def __getattr__(self, name: str) -> object:
        if name == "original" or name.startswith("__"):  # asked for while a copy is still empty
            raise AttributeError(name)
        return getattr(self.original, name)


def unwrapped(config: _Config) -> _Config:
    """The model's own config, given either it or a module's view of it."""
    return config.original if isinstance(config, _PackedConfig) else config


def _is_registered() -> bool:
    if not (patches.check("register_experts") and patches.check("experts_config")):
        return False
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    if _PACKED not in ALL_EXPERTS_FUNCTIONS:
        warn_once(patches.describe_loss("register_experts"))
    return _PACKED in ALL_EXPERTS_FUNCTIONS


def use_batched_products(holder: nn.Module) -> None:
    """Has a module that holds stacks of experts run the registered function, if it is on the experts interface."""
    if hasattr(holder, "is_transposed") and "config" in vars(holder) and _is_registered():
        vars(holder)["config"] = _PackedConfig(unwrapped(holder.config))


def use_own_products(holder: nn.Module) -> None:
    """Undoes `use_batched_products`."""
    if "config" in vars(holder):
        holder.config = unwrapped(holder.config)
