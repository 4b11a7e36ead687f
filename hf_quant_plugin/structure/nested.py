"""Reaches every tensor in a module's arguments or results, however they are nested."""

import copy
from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import Any

from torch import Tensor

MAX_DEPTH = 32

Kinds = type | tuple[type, ...]


def map_leaves(value: object, change: Callable[..., object], kind: Kinds = Tensor, depth: int = 0) -> Any:
    """Returns a copy of `value` with each leaf of `kind` changed. It looks inside plain objects, such as a cache."""
    if isinstance(value, kind):
        return change(value)
    if depth > MAX_DEPTH:
        raise ValueError(f"A block's arguments are nested over {MAX_DEPTH} deep, or in a loop, and cannot be recorded.")

    def inner(item: object) -> object:
        return map_leaves(item, change, kind, depth + 1)

    if isinstance(value, list | tuple):
        items = [inner(item) for item in value]
        return getattr(value, "_make", type(value))(items)  # a named tuple has `_make`
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = inner(item)
        return result
    # Modules, functions and configs belong to the model, and not to one call.
    is_shared = callable(value) or isinstance(value, Enum | ModuleType) or hasattr(value, "sub_configs")
    if is_shared or not hasattr(value, "__dict__"):
        return value
    duplicate = copy.copy(value)
    vars(duplicate).update({name: inner(item) for name, item in vars(value).items()})
    return duplicate


def leaves(value: object, kind: Kinds = Tensor) -> list[Any]:
    """Returns the leaves of `kind` in `value`, in order."""
    found: list[object] = []

    def collect(leaf: object) -> object:
        found.append(leaf)
        return leaf

    map_leaves(value, collect, kind)
    return found


def agree(found: object, expected: object, tolerance: float = 1e-4) -> bool:
    """Whether two results hold the same tensors, up to rounding relative to each one's size."""
    ours, theirs = leaves(found), leaves(expected)
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        return False
    for a, b in zip(ours, theirs, strict=True):
        a, b = (tensor.to(b.device).double().nan_to_num(0, 0, 0) for tensor in (a, b))
        # Compare by rows, or one token with huge activations would hide a change in all the others.
        if b.numel() and ((a - b).norm(dim=-1) > tolerance * (b.norm(dim=-1) + 1e-3 * b.abs().mean())).any():
            return False
    return True


def copy_back(original: object, changed: object, convert: Callable[[Tensor], Tensor]) -> object:
    """Makes `original` hold what its copy, `changed`, holds now, in place at every level, and returns it.

    A block may leave something for later ones in a container that it was handed, such as shared keys. Each tensor
    goes through `convert`. What cannot be changed in place is returned as a new value.
    """
    if original is changed:
        return original
    if isinstance(changed, Tensor) or type(original) is not type(changed):
        return map_leaves(changed, convert)
    if isinstance(original, list | tuple) and isinstance(changed, list | tuple):
        items = [copy_back(original[i] if i < len(original) else None, item, convert) for i, item in enumerate(changed)]
        if isinstance(original, list):
            original[:] = items
    elif isinstance(original, dict) and isinstance(changed, dict):
        for key, item in changed.items():
            original[key] = copy_back(original.get(key), item, convert)
    elif hasattr(changed, "__dict__"):
        copy_back(vars(original), vars(changed), convert)
    else:
        return changed
    return original
