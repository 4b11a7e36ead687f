"""For the length of a calibration each expert is a linear layer of its own, so every method treats it as one."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import ops
from ..kernels.experts import by_expert
from ..nn.experts import each_matrix, pack_stack, replace_stack, stack_weights
from ..structure.stacks import StackLayout, packed_name

_MOST_LISTED = 12


class SplitExperts(nn.ModuleList):
    """Stands where a `QuantExperts` will. Its layers' weights are views of the dense stack."""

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
    def dtype(self) -> Any:
        return self[0].weight.dtype

    def matrices(self, index: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        layers: list[Any] = list(self)
        dense = torch.stack([layer.weight.detach().clone() for layer in layers])
        return (dense if index is None else dense[index]).to(dtype=dtype)


def expert_names(stack: str, layout: StackLayout) -> list[str]:
    return [f"{packed_name(stack)}.{number}" for number in range(layout.experts)]


def split(model: nn.Module, stacks: Mapping[str, StackLayout]) -> None:
    for name, layout in stacks.items():
        replace_stack(model, name, SplitExperts(model.get_parameter(name), layout))


def join_packed(model: nn.Module, stacks: Mapping[str, StackLayout], notes: dict[str, str]) -> None:
    """Makes one layer of each stack's packed experts, and one note of theirs."""
    for name, layout in stacks.items():
        experts: Any = model.get_submodule(packed_name(name))
        weight = stack_weights([layer.stored() for layer in experts])
        layer = pack_stack(model, name, layout, weight)
        layer.hold(ops.to_resident(weight).tensors())
        layer.quant.loading = False
        numbers = defaultdict(list)
        for number, each in enumerate(expert_names(name, layout)):
            if each in notes:
                numbers[notes.pop(each)].append(number)
        if numbers:
            notes[packed_name(name)] = "; ".join(f"{_listed(v, layout.experts)}: {note}" for note, v in numbers.items())


def _listed(numbers: Collection[int], experts: int) -> str:
    if len(numbers) == experts:
        return "every expert"
    if len(numbers) > _MOST_LISTED:
        return f"{len(numbers)} of {experts} experts"
    return f"expert{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


def expert_places(block: nn.Module) -> dict[nn.Module, tuple[nn.Module, str]]:
    """For each module of an expert: its list, and its name within the expert. Modules at one place do not feed
    each other. A list of the model's own holds experts if a router beside it has an output for each."""
    places: dict[nn.Module, tuple[nn.Module, str]] = {}
    for holder in block.modules():
        beside = [child for child in holder.children() if not isinstance(child, nn.ModuleList | nn.ModuleDict)]
        routed = {len(p) for child in beside for p in child.parameters() if p.dim() == 2}
        for each in holder.children():
            is_list = isinstance(each, nn.ModuleList | nn.ModuleDict) and len(each) in routed
            if is_list or isinstance(each, SplitExperts):
                places |= {m: (each, name) for expert in each.children() for name, m in expert.named_modules()}
    return places
