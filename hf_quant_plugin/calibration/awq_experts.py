"""Finds where AWQ can fold a scale for a stack of experts.

Experts that read the hidden state share one scale with their router and whatever else reads it, as it is folded
into one norm. Later ones have a scale each, folded into the same expert's rows in an earlier stack.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from ..structure.folds import Fold, FoldFinder
from .experts import SplitExperts

# How many earlier stacks may be a stack's producer: the gate may run between the up and down projections.
_NEAREST_STACKS = 2


def stacks_in_order(finder: FoldFinder, block: nn.Module) -> list[SplitExperts]:
    """Returns the stacks that the probe reaches, in the order that it reaches them."""
    owners = {layer: stack for stack in block.modules() if isinstance(stack, SplitExperts) for layer in stack}
    return list(dict.fromkeys(owners[layer] for layer in finder.inputs if layer in owners))


def _first_reached_expert(finder: FoldFinder, stack: SplitExperts) -> int:
    return next(number for number, layer in enumerate(stack) if layer in finder.inputs)


def _has_row(values: Tensor, row: Tensor) -> bool:
    return values.shape[-1:] == row.shape and bool((values == row).all(-1).any())


def fellow_readers(finder: FoldFinder, stack: SplitExperts, stacks: Sequence[SplitExperts]) -> list[nn.Module]:
    """Returns every layer that reads the same tokens as `stack`: first those that see them all, then experts.

    The list is empty if only experts read those tokens.
    """
    one_token = {each: finder.inputs[each[_first_reached_expert(finder, each)]][0] for each in stacks}
    experts = {layer for each in stacks for layer in each}
    token = one_token[stack]
    readers = [
        module
        for module, x in finder.inputs.items()
        if module not in experts and module.get_parameter("weight").shape[1:] == token.shape and _has_row(x, token)
    ]
    if not readers:
        return []
    all_tokens = finder.inputs[readers[0]]
    return readers + [layer for each in stacks if _has_row(all_tokens, one_token[each]) for layer in each]


def folds_by_expert(finder: FoldFinder, stack: SplitExperts, stacks: Sequence[SplitExperts]) -> list[Fold]:
    """Returns one fold for each expert, or none. Experts are alike, so the fold is found on one and copied."""
    number = _first_reached_expert(finder, stack)
    for earlier in reversed(stacks[: stacks.index(stack)][-_NEAREST_STACKS:]):
        if len(earlier) == len(stack) and (fold := finder.find([stack[number]], earlier[number])):
            pairs = zip(earlier, stack, strict=True)
            return [replace(fold, producer=producer, consumers=[consumer]) for producer, consumer in pairs]
    return []
