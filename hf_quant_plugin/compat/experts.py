"""Steers a module on transformers' experts interface, which version 5 added."""

from typing import Any


class _Batched:
    """One holder's view of its config. `batched_mm` is transformers' own code for gates, biases and norms, and
    reaches a stack only as `bmm(stack[chosen], x)`, which a packed stack runs without a copy."""

    _experts_implementation = "batched_mm"

    def __init__(self, config: Any) -> None:
        self.original = config

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)


def unwrapped(config: Any) -> Any:
    return config.original if isinstance(config, _Batched) else config


def use_batched_products(holder: Any) -> None:
    if hasattr(holder, "is_transposed") and hasattr(getattr(holder, "config", None), "_experts_implementation"):
        use_own_products(holder)
        holder.config = _Batched(holder.config)


def use_own_products(holder: Any) -> None:
    if "config" in vars(holder):
        holder.config = unwrapped(holder.config)
