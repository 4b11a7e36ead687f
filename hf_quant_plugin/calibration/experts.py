"""Splits stacks of experts into linear layers for a calibration, so that no method needs code for stacks."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ..kernels import ops
from ..kernels.stacks import by_expert
from ..nn.experts import each_matrix, pack_stack, replace_stack, restore_stacks, stack_weights
from ..nn.layer import QuantLayer
from ..structure.roles import weight_of
from ..structure.stacks import StackLayout, packed_name

# A note lists up to this many experts by number, and counts any more.
_MOST_LISTED = 12


class SplitExperts(nn.ModuleList):
    """Stands in for a `QuantExperts` until its experts are packed. Their weights are views of the dense stack."""

    is_loading = False

    def __init__(self, stack: Tensor, layout: StackLayout) -> None:
        super().__init__()
        self.layout = layout
        for matrix in each_matrix(stack.detach(), layout):
            layer = nn.Linear(layout.in_features, layout.rows, bias=False, device="meta")
            layer.weight = nn.Parameter(matrix)
            self.append(layer)

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty((0, self.layout.rows))
        return by_expert(x, index, len(self), lambda part, expert: self[expert](part))

    @property
    def dtype(self) -> torch.dtype:
        return weight_of(self[0]).dtype

    def matrices(self, index: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        dense = torch.stack([weight_of(layer).detach().clone() for layer in self])
        return (dense if index is None else dense[index]).to(dtype=dtype)


def expert_names(stack: str, layout: StackLayout) -> list[str]:
    return [f"{packed_name(stack)}.{number}" for number in range(layout.experts)]


def split(model: nn.Module, stacks: Mapping[str, StackLayout]) -> None:
    for name, layout in stacks.items():
        replace_stack(model, name, SplitExperts(model.get_parameter(name), layout))


@contextmanager
def splitting(model: nn.Module, stacks: Mapping[str, StackLayout]) -> Iterator[None]:
    """Splits the stacks for a check, and then puts them back as the loader expects them."""
    split(model, stacks)
    try:
        yield
    finally:
        restore_stacks(model)


def join_packed(model: nn.Module, stacks: Mapping[str, StackLayout], notes: dict[str, str]) -> None:
    """Joins each stack's packed experts into one layer, and their notes into one note."""
    for name, layout in stacks.items():
        experts = model.get_submodule(packed_name(name)).children()
        weight = stack_weights([cast(QuantLayer, expert).stored() for expert in experts])
        layer = pack_stack(model, name, layout, weight)
        layer.hold(ops.to_resident(weight).tensors())
        layer.quant.loading = False
        _join_notes(notes, name, layout)


def _join_notes(notes: dict[str, str], stack: str, layout: StackLayout) -> None:
    experts_by_note = defaultdict(list)
    for number, name in enumerate(expert_names(stack, layout)):
        if name in notes:
            experts_by_note[notes.pop(name)].append(number)
    parts = [f"{_describe_experts(numbers, layout.experts)}: {note}" for note, numbers in experts_by_note.items()]
    if parts:
        notes[packed_name(stack)] = "; ".join(parts)


def _describe_experts(numbers: Collection[int], experts: int) -> str:
    if len(numbers) == experts:
        return "every expert"
    if len(numbers) > _MOST_LISTED:
        return f"{len(numbers)} of {experts} experts"
    return f"expert{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


class ExpertPlace(NamedTuple):
    """Where a module sits within its expert. Modules at the same place do not feed each other."""

    experts: nn.Module  # the list that holds the expert
    name: str  # the module's name within the expert


def expert_places(block: nn.Module) -> dict[nn.Module, ExpertPlace]:
    """Returns the place of each module that belongs to an expert."""
    return {
        module: ExpertPlace(experts, name)
        for holder in block.modules()
        for experts in _expert_lists(holder)
        for expert in experts.children()
        for name, module in expert.named_modules()
    }


def _expert_lists(holder: nn.Module) -> Iterator[nn.Module]:
    """Yields the children that hold experts. A list of the model's own does if a router beside it has as many rows."""
    others = [child for child in holder.children() if not isinstance(child, nn.ModuleList | nn.ModuleDict)]
    router_sizes = {len(parameter) for child in others for parameter in child.parameters() if parameter.dim() == 2}
    for child in holder.children():
        is_routed = isinstance(child, nn.ModuleList | nn.ModuleDict) and len(child) in router_sizes
        if is_routed or isinstance(child, SplitExperts):
            yield child
