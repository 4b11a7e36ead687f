"""Finds the model's experts for layers that a checkpoint stores stacked, as `[experts, rows, inputs]`.

Such files have names of their own for experts, which no conversion of transformers knows. So a stack is matched by
its block, by its last name, and by its shape.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..structure.stacks import StackLayout, find_stacks
from . import conversions

_Shapes = Mapping[str, tuple[int, ...]]
# What the files call an expert's matrices -> the other name that a model's separate layers may have.
_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class JoinedStack(NamedTuple):
    """One of the model's stacks, and the sources whose rows make up each of its experts."""

    name: str
    layout: StackLayout
    sources: list[str]
    is_interleaved: bool

    def row_order(self) -> Tensor:
        """The rows of one expert, numbered through its sources in order."""
        rows = torch.arange(self.layout.rows)
        return rows.view(len(self.sources), -1).T.flatten() if self.is_interleaved else rows


class SeparateExperts(NamedTuple):
    """A source whose experts the model holds as linear layers."""

    source: str
    layers: list[str]


def _block_of(name: str) -> str:
    """Returns the name up to its first number, or "" if it has none."""
    return found[0] if (found := re.match(r".*?\.\d+(?=\.)", name)) else ""


def _last_name(name: str) -> str:
    return name.rpartition(".")[2]


def find_experts(
    model: PreTrainedModel, shapes: _Shapes, keys: Iterable[str], key_mapping: dict[str, str] | None
) -> Iterator[JoinedStack | SeparateExperts]:
    """`shapes` has each stacked source, and `keys` are the names of all the checkpoint's tensors.

    Sources in a block that the model lacks are left out.
    """
    renamed = conversions.by_model_name(model, {key: key for key in keys}, key_mapping)
    model_blocks = {_block_of(key): _block_of(name) for name, key in renamed.items() if key}
    sources: dict[str, dict[str, str]] = defaultdict(dict)
    for source in shapes:
        if block := model_blocks.get(_block_of(source)):
            sources[block][_last_name(source)] = source
    stacks: dict[str, dict[str, StackLayout]] = defaultdict(dict)
    for name, layout in find_stacks(model).items():
        stacks[_block_of(name)][name] = layout
    for block, by_last_name in sources.items():
        found = _match_stacks(model, stacks[block], by_last_name, shapes)
        if not (matches := found or _match_separate_experts(model, block, by_last_name, shapes)):
            stored = ", ".join(f"{source} {list(shapes[source])}" for source in by_last_name.values())
            raise ValueError(
                f"{stored} do not make up the experts of {block}. Are all of their matrices packed, are the files "
                "whole, and are the sizes in config.json right?"
            )
        yield from matches


def _is_interleaved(model: nn.Module, stack: str) -> bool:
    """Whether gate and up rows alternate. transformers 4 does not say; there, just the experts with biases do."""
    path, _, leaf = stack.rpartition(".")
    holder = model.get_submodule(path)
    return not getattr(holder, "is_concatenated", not hasattr(holder, f"{leaf}_bias"))


def _match_stacks(
    model: nn.Module, stacks: Mapping[str, StackLayout], sources: Mapping[str, str], shapes: _Shapes
) -> list[JoinedStack]:
    if sources.keys() == set(map(_last_name, stacks)):
        parts = [[sources[_last_name(name)]] for name in stacks]
    elif sources.keys() == _PROJECTIONS.keys() and len(stacks) == 2:
        parts = [[sources["gate_proj"], sources["up_proj"]], [sources["down_proj"]]]
    else:
        return []

    def fits(stack: JoinedStack) -> bool:
        experts, rows, inputs, _ = stack.layout
        return all(shapes[source] == (experts, rows / len(stack.sources), inputs) for source in stack.sources)

    guess = next(iter(stacks.values())).transposed
    for transposed in (guess, not guess):  # one of an expert's matrices may be square, but not all of them
        joined = [
            JoinedStack(name, StackLayout.of(model.get_parameter(name), transposed), part, _is_interleaved(model, name))
            for name, part in zip(stacks, parts, strict=True)
        ]
        if all(map(fits, joined)):
            return joined
    return []


def _match_separate_experts(
    model: nn.Module, block: str, sources: Mapping[str, str], shapes: _Shapes
) -> list[SeparateExperts]:
    if sources.keys() != _PROJECTIONS.keys():
        return []
    for path, experts in model.get_submodule(block).named_modules(prefix=block):
        if not isinstance(experts, nn.ModuleList) or any(len(experts) != shapes[each][0] for each in sources.values()):
            continue
        for leaves in (_PROJECTIONS.keys(), _PROJECTIONS.values()):
            if all(hasattr(expert, leaf) for expert in experts for leaf in leaves):
                return [
                    SeparateExperts(sources[name], [f"{path}.{number}.{leaf}" for number in range(len(experts))])
                    for name, leaf in zip(_PROJECTIONS, leaves, strict=True)
                ]
    return []
