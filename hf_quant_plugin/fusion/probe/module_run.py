"""Runs a copy of a block or of an attention module, with stubs for its layers, however deep they lie."""

import inspect
from collections.abc import Collection
from functools import partial
from types import FunctionType
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ...structure.nested import map_leaves
from ..calls import Call, NotFusable, Slots
from ..modules import is_dense_linear, join, linear_of, original_class
from ..plan import MixturePlan
from .arguments import MadeUpCall
from .candidates import check_is_no_matrix, count_packed, looks_like_mixture, takes_mask
from .copies import Stub
from .mixture import find_mixture
from .mlp import MLP_OPERATIONS, columns_of_all_magnitudes
from .norm import computes_a_norm, scramble
from .run import BATCH, Probe, ProbeSettings, StubCall
from .trace import ARITHMETIC, BIAS_OPERATIONS, SDPA, Trace

ATTENTION_OPERATIONS = ARITHMETIC | {"matmul", "softmax", "tanh", SDPA}
ChildKind = Literal["linear", "norm", "rotary", "bias", "mixture"]


class Variant(NamedTuple):
    """What may differ between the runs of one module."""

    spare_keys: int = 0  # the mask's columns past the last key
    is_long: bool = False
    loud_layers: Collection[str] = ()  # these give values of all magnitudes
    cross_heads: tuple[int, int] | None = None  # the number and size of those that the cache holds, if it holds any


class ModuleRun:
    """What the module did with made-up arguments. Later runs are given the `first`, and reuse what it found out."""

    def __init__(
        self, module: nn.Module, real: Call, settings: ProbeSettings, variant: Variant, first: "ModuleRun | None" = None
    ) -> None:
        self.module, self.variant, self._first = module, variant, first
        self.probe = Probe(ATTENTION_OPERATIONS | BIAS_OPERATIONS | MLP_OPERATIONS, settings, variant.is_long)
        self.kinds: dict[str, ChildKind] = {}
        self.mixtures: dict[str, MixturePlan] = dict(first.mixtures) if first else {}
        self._stubs: dict[str, nn.Module] = {}
        self._add_stubs(module, "")
        made_up = MadeUpCall(self.probe, module, real, variant.spare_keys, variant.cross_heads)
        self.call, self.tokens, self.past = made_up.call, made_up.tokens, made_up.past
        self.total, self.memory = made_up.total, made_up.memory
        copied = self.probe.copy(module, self._stubs)
        for path in (path for path, kind in self.kinds.items() if kind == "bias"):
            owner, _, method = path.rpartition(".")
            vars(copied.get_submodule(owner))[method] = self.probe.record_calls(path, partial(self._make_bias, path))
        self.result = self.probe.run(copied, self.call)

    @property
    def slots(self) -> Slots:
        """What the module may pass on as it is: its arguments but the hidden states, and its layer indices."""
        arguments = {name: value for name, value in self.call.values.items() if name != self.call.hidden_name}
        return {**arguments, **self.probe.indices}

    def covers_all_positions(self, rotary: StubCall) -> bool:
        """Whether a rotary submodule gave tables for all positions so far, and not only for this call's tokens."""
        return rotary.output[0].shape[:-1] != (BATCH, self.tokens)

    def _add_stubs(self, parent: nn.Module, parent_path: str) -> None:
        """A child that gets no stub runs as part of the module's own code."""
        probe = self.probe
        for name, child in parent.named_children():
            path = join(parent_path, name)
            if layer := linear_of(child) or self._as_dense_layer(child):
                make_output = partial(columns_of_all_magnitudes, probe) if path in self.variant.loud_layers else None
                self.kinds[path], self._stubs[path] = "linear", probe.stub_linear(path, layer, make_output)
            elif looks_like_mixture(child):
                self.kinds[path] = "mixture"
                self._stubs[path] = probe.stub_module(path, child, partial(self._run_mixture, path))
            elif isinstance(child, nn.Embedding) and takes_mask(parent) and (method := _method_using(parent, name)):
                self.kinds[join(parent_path, method)], self._stubs[path] = "bias", nn.Module()
            elif _holds_parts(child):
                self._add_stubs(child, path)
            else:
                check_is_no_matrix(path, child)
                self._add_small_stub(path, child)

    def _as_dense_layer(self, child: nn.Module) -> nn.Linear | None:
        """A layer that was left dense may stand among packed ones. In another dtype, it would change its output's."""
        return child if is_dense_linear(child) and child.weight.dtype == self.probe.settings.dtype else None

    def _add_small_stub(self, path: str, child: nn.Module) -> None:
        if next(child.parameters(), None) is None and len(inspect.signature(child.forward).parameters) > 1:
            self.kinds[path] = "rotary"
            self._stubs[path] = Stub(self.probe.record_calls(path, partial(self._make_tables, path)))
        elif next(child.parameters(), None) is not None or self._is_norm(path, child):
            self.kinds[path], self._stubs[path] = "norm", self.probe.stub_module(path, child, partial(scramble, path))

    def _is_norm(self, path: str, child: nn.Module) -> bool:
        return path in self._first.kinds if self._first else computes_a_norm(child, self.probe.settings)

    def _run_mixture(self, path: str, /, *args: object, **kwargs: object) -> object:
        child = self.module.get_submodule(path)
        call = Call.bind(original_class(child).forward, args, kwargs)
        if path not in self.mixtures:
            self.mixtures[path] = find_mixture(path, child, call, self.probe.settings)
        output, count = self.probe.random(*call.hidden.shape), self.mixtures[path].result_count
        return (output, *(self.probe.random(1, 8) for _ in range(1, count))) if count else output

    def _make_tables(self, path: str, /, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        """Stands in for the rotary submodule, with random tables of the shape that it gives."""
        if self._first:
            rotary = self._first.probe.calls_of(path)[0]
            *leading, _, rotary_dim = rotary.output[0].shape
            shape = (*leading, self.total if self._first.covers_all_positions(rotary) else self.tokens, rotary_dim)
        else:
            shape = self._find_table_shape(path, args, kwargs)
        return self.probe.random(*shape), self.probe.random(*shape)

    def _find_table_shape(self, path: str, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[int, ...]:
        # The runtime will pass tensors that are not yet filled in. NaN shows whether the submodule reads their values.
        args, kwargs = map_leaves((args, kwargs), lambda each: each * torch.nan if each.is_floating_point() else each)
        tables = self.probe.copy(self.module.get_submodule(path), {}, path)(*args, **kwargs)
        if type(tables) is not tuple or len(tables) != 2 or tables[0].isnan().any():
            raise NotFusable(f"{path} does not return plain cos and sin tables")
        return tuple(tables[0].shape)

    def _make_bias(self, path: str, /, *args: object, **kwargs: object) -> Tensor:
        """Stands in for the method that looks up a position bias, whose table has a column for each head."""
        owner = self.module.get_submodule(path.rpartition(".")[0])
        table = next(child for child in owner.children() if isinstance(child, nn.Embedding))
        return self.probe.random(1, table.embedding_dim, self.tokens, self.total)


def _holds_parts(module: nn.Module) -> bool:
    """Whether a module groups layers or norms, which then get stubs of their own."""
    if next(module.children(), None) is None:
        return False
    return count_packed(module) > 0 or isinstance(module, nn.ModuleList | nn.ModuleDict)


def _method_using(module: nn.Module, child: str) -> str | None:
    """Returns the one method that names a child, if that is neither `forward` nor the constructor."""
    functions = inspect.getmembers(original_class(module), lambda each: isinstance(each, FunctionType))
    names = [name for name, each in functions if name != "__init__" and child in inspect.unwrap(each).__code__.co_names]
    return names[0] if len(names) == 1 and names[0] != "forward" else None


class Section(NamedTuple):
    """The part of a run that is one attention, one MLP or one mixture: the calls from `begin` up to `end`."""

    run: ModuleRun
    begin: int
    end: int

    @property
    def calls(self) -> list[StubCall]:
        return self.run.probe.stub_calls[self.begin : self.end]

    @property
    def trace(self) -> Trace:
        return self.run.probe.trace.part(self.calls[0].position, self.calls[-1].position)

    def calls_named(self, *names: str) -> list[StubCall]:
        return [each for each in self.calls if each.name in names]

    def calls_of_kind(self, kind: ChildKind) -> list[StubCall]:
        return [each for each in self.calls if self.run.kinds.get(each.name) == kind]
