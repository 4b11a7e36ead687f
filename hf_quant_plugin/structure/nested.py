"""Reaches every tensor in a module's arguments or results, however they are nested."""

import copy
from collections.abc import Callable, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

from torch import Tensor

MAX_DEPTH = 32


def map_leaves(value: Any, change: Callable[[Any], Any], kind: type | tuple[type, ...] = Tensor, depth: int = 0) -> Any:
    """A copy of `value` with each leaf of `kind` changed. Plain objects, such as a cache, are containers too."""
    if isinstance(value, kind):
        return change(value)
    if depth > MAX_DEPTH:
        raise ValueError(f"A block's arguments are nested over {MAX_DEPTH} deep, or in a loop, and cannot be recorded.")

    def inner(item: Any) -> Any:
        return map_leaves(item, change, kind, depth + 1)

    if isinstance(value, list | tuple):
        items = [inner(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = inner(item)
        return result
    is_shared = callable(value) or isinstance(value, Enum | ModuleType) or hasattr(value, "sub_configs")
    if is_shared or not hasattr(value, "__dict__"):
        return value
    attributes: Mapping[str, Any] = {name: inner(item) for name, item in vars(value).items()}
    result = copy.copy(value)
    vars(result).update(attributes)
    return result


def leaves(value: Any, kind: type | tuple[type, ...] = Tensor) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, lambda leaf: found.append(leaf) or leaf, kind)  # type: ignore[func-returns-value]
    return found


def agree(found: Any, expected: Any, tolerance: float = 1e-4) -> bool:
    """Whether two results hold the same tensors, up to rounding relative to each one's size."""
    ours, theirs = leaves(found), leaves(expected)
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        return False
    for a, b in zip(ours, theirs, strict=True):
        a, b = (tensor.to(b.device).double().nan_to_num(0, 0, 0) for tensor in (a, b))
        # By rows, or one token with huge activations would hide a change in all the others.
        if b.numel() and ((a - b).norm(dim=-1) > tolerance * (b.norm(dim=-1) + 1e-3 * b.abs().mean())).any():
            return False
    return True
