"""Where AWQ can fold a scale for a stack of experts.

Experts that read the hidden state share one scale with their router and whatever else reads it, as it is folded
into one norm. Later ones have a scale each, folded into the same expert's rows in an earlier stack.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..structure.folds import Fold, FoldFinder
from .experts import SplitExperts

_NEAREST_STACKS = 2


def stacks_in_order(finder: FoldFinder, block: nn.Module) -> list[Any]:
    """Those that the probe reaches, as it reaches them."""
    owners = {layer: stack for stack in block.modules() if isinstance(stack, SplitExperts) for layer in stack}
    return list(dict.fromkeys(owners[layer] for layer in finder.inputs if layer in owners))


def _reached(finder: FoldFinder, stack: Any) -> int:
    return next(number for number, layer in enumerate(stack) if layer in finder.inputs)


def _has_row(values: Tensor, row: Tensor) -> bool:
    return values.shape[-1:] == row.shape and bool((values == row).all(-1).any())


def fellow_readers(finder: FoldFinder, stack: Any, stacks: Sequence[Any]) -> list[Any]:
    """Every matrix that is handed the tokens that `stack` is: first those that see them all, then experts."""
    rows = {each: finder.inputs[each[_reached(finder, each)]][0] for each in stacks}
    experts = {layer for each in stacks for layer in each}
    readers = [
        module
        for module, x in finder.inputs.items()
        if module not in experts and module.weight.shape[1:] == rows[stack].shape and _has_row(x, rows[stack])
    ]
    if not readers:
        return []
    return readers + [layer for each in stacks if _has_row(finder.inputs[readers[0]], rows[each]) for layer in each]


def folds_by_expert(finder: FoldFinder, stack: Any, stacks: Sequence[Any]) -> list[Fold]:
    """One for each expert, or none. They are alike, so one that the probe reaches shows the way for all."""
    number = _reached(finder, stack)
    for earlier in reversed(stacks[: stacks.index(stack)][-_NEAREST_STACKS:]):
        if len(earlier) == len(stack) and (fold := finder.find([stack[number]], earlier[number])):
            return [replace(fold, producer=a, consumers=[b]) for a, b in zip(earlier, stack, strict=True)]
    return []
