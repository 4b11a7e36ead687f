"""LoRA on packed experts. PEFT would add the adapter to a dense copy of the whole stack, on every call."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.stack_view import Experts, StackView
from ...structure.stacks import StackLayout


@contextmanager
def showing_as_parameters(stacks: Iterable[tuple[nn.Module, str]]) -> Iterator[None]:
    """Lists each holder's stack among its parameters, which is where PEFT looks. It then reads the view itself."""
    stacks = list(stacks)
    for holder, leaf in stacks:
        holder._parameters[leaf] = nn.Parameter(torch.empty(0), requires_grad=False)
    try:
        yield
    finally:
        for holder, leaf in stacks:
            del holder._parameters[leaf]


@dataclass
class _AdaptedExperts:
    """Packed experts, each with `down[e] @ up[e]` added to the transpose of its matrix."""

    base: Experts
    down: Tensor  # [experts, in, rank]
    up: Tensor  # [experts, rank, out]
    is_loading = False

    @property
    def layout(self) -> StackLayout:
        return self.base.layout

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    def parameters(self) -> Iterator[Tensor]:
        return self.base.parameters()

    def __call__(self, x: Tensor, index: Tensor) -> Tensor:
        """Each row meets every expert's adapter, and keeps its own. That copies no matrix for each row."""
        y = self.base(x, index)
        reduced = torch.einsum("ni,eir->ner", x.to(self.down.dtype), self.down)
        own = reduced * nn.functional.one_hot(index.long(), len(self.down))[..., None]
        return y + (own.flatten(1) @ self.up.flatten(0, 1)).to(y.dtype)

    def matrices(self, index: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        dense, chosen = self.base.matrices(index, dtype), slice(None) if index is None else index
        return dense + (self.down[chosen] @ self.up[chosen]).mT.to(dense.dtype)


def activate(original: Callable[..., Any], wrapper: Any, adapters: list[str]) -> AbstractContextManager[None]:
    """Stands in for the context within which PEFT has adapters added to a parameter."""
    return _adapting(wrapper, adapters) if isinstance(wrapper.get_param(), StackView) else original(wrapper, adapters)


@contextmanager
def _adapting(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    attributes, view = vars(wrapper.get_base_layer()), wrapper.get_param()
    layer = view.layer
    for name in (each for each in adapters if each in wrapper.lora_A):
        left, right, scaling = wrapper.get_delta_factors(name)  # their product is in the stack's own layout
        down, up = (left, right) if view.transposed else (right.mT, left.mT)
        layer = _AdaptedExperts(layer, down, up * scaling)
    attributes[wrapper.parameter_name] = StackView(layer, view.transposed)
    try:
        yield
    finally:
        attributes[wrapper.parameter_name] = view
