"""Runs a copy of an attention module, with stubs for its linear layers, its norms and its rotary submodule."""

import inspect
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from ...structure.nested import map_leaves
from ..calls import Call, NotFusable
from ..modules import is_linear
from .arguments import MadeUpCall
from .copies import Stub
from .norm import scramble
from .run import BATCH, Probe, ProbeSettings, StubCall
from .trace import ARITHMETIC, SDPA

_OPERATIONS = ARITHMETIC | {"matmul", "softmax", "tanh", SDPA}
ChildKind = Literal["linear", "norm", "rotary"]


class AttentionRun:
    """What the module did with made-up arguments. Given the `short` run, this is the long one."""

    def __init__(
        self,
        module: nn.Module,
        real: Call,
        settings: ProbeSettings,
        spare_keys: int,
        short: "AttentionRun | None" = None,
    ) -> None:
        self.module, self.spare_keys, self._short = module, spare_keys, short
        self.probe = Probe(_OPERATIONS, settings, is_long=short is not None)
        self._kinds = {name: kind for name, child in module.named_children() if (kind := _guess_kind(child))}
        stubs = {name: self._make_stub(name, kind) for name, kind in self._kinds.items()}
        made_up = MadeUpCall(self.probe, module, real, spare_keys)
        self.call, self.tokens, self.total = made_up.call, made_up.tokens, made_up.total
        self.result = self.probe.run(self.probe.copy(module, stubs), self.call)

    def calls_of_kind(self, kind: ChildKind) -> list[StubCall]:
        return self.probe.calls_of(*(name for name, each in self._kinds.items() if each == kind))

    def covers_all_positions(self, rotary: StubCall) -> bool:
        """Whether a rotary submodule gave tables for all positions so far, and not only for this call's tokens."""
        return rotary.output[0].shape[:-1] != (BATCH, self.tokens)

    def _make_stub(self, name: str, kind: ChildKind) -> Stub:
        if kind == "linear":
            return self.probe.stub_linear(name, getattr(self.module, name))
        function = partial(scramble, name) if kind == "norm" else partial(self._make_tables, name)
        return Stub(self.probe.record_calls(name, function))

    def _make_tables(self, name: str, /, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        """Stands in for the rotary submodule, with random tables of the shape that it gives."""
        if self._short:
            rotary = self._short.probe.calls_of(name)[0]
            *leading, _, rotary_dim = rotary.output[0].shape
            shape = (*leading, self.total if self._short.covers_all_positions(rotary) else self.tokens, rotary_dim)
        else:
            shape = self._find_table_shape(name, args, kwargs)
        return self.probe.random(*shape), self.probe.random(*shape)

    def _find_table_shape(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[int, ...]:
        # The runtime will pass tensors that are not yet filled in. NaN shows whether the submodule reads their values.
        args, kwargs = map_leaves((args, kwargs), lambda each: each * torch.nan if each.is_floating_point() else each)
        tables = self.probe.copy(self.module.get_submodule(name), {})(*args, **kwargs)
        if type(tables) is not tuple or len(tables) != 2 or tables[0].isnan().any():
            raise NotFusable(f"{name} does not return plain cos and sin tables")
        return tuple(tables[0].shape)


def _guess_kind(child: nn.Module) -> ChildKind | None:
    """A child of no kind gets no stub, and runs as part of the module's own code."""
    if is_linear(child):
        return "linear"
    if next(child.parameters(), None) is not None:
        return "norm"
    return "rotary" if len(inspect.signature(child.forward).parameters) > 1 else None
