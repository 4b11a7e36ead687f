"""Recognises a block: attention and then an MLP or a mixture of experts, each with its norms and its residual."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, NoReturn, TypeVar

from torch import Tensor, nn

from ...structure.nested import agree
from ..calls import Call, NotFusable, Slots
from ..modules import original_class
from ..plan import AttentionPlan, BlockPlan, MixturePlan, MlpPlan, NormPlan, ResidualPlan
from ..templates import compile_template, make_template
from .arguments import MadeUpCall
from .attention import find_attention
from .candidates import looks_like_attention, looks_like_block, looks_like_feed_forward, looks_like_mixture
from .copies import Stub
from .mixture import find_mixture
from .mlp import find_mlp
from .norm import find_norm, scramble
from .run import Probe, ProbeSettings
from .trace import ARITHMETIC

_UNKNOWN = "it does not add attention to its input, and then an MLP to that sum"
# What attention may return beside its output, and a block may pass on.
_ATTENTION_EXTRAS = ("<weights>", "<keys>", "<values>")
_PlanT = TypeVar("_PlanT")


class _ChildCall(NamedTuple):
    name: str
    input: Tensor
    output: Tensor


@dataclass(frozen=True)
class _Half(Generic[_PlanT]):
    """The block's attention or its MLP: its plan, the call that it got, and the values that went in and out."""

    plan: _PlanT
    call: Call
    values: _ChildCall


def _refuse_call(*_: object, **__: object) -> NoReturn:
    raise NotFusable("it calls a layer inside its attention or its MLP directly")


class _BlockRun:
    """Runs a copy of a block with a stub for each child. Given the `short` run, this is the long one.

    In the short run, the stubs for attention and the MLP probe the real child with the call that they receive.
    """

    def __init__(self, block: nn.Module, real: Call, settings: ProbeSettings, short: "_BlockRun | None" = None) -> None:
        self.block, self._short = block, short
        self.probe = Probe(ARITHMETIC, settings, is_long=short is not None)
        self.attention: _Half[AttentionPlan] | None = None
        self.mlp: _Half[MlpPlan | MixturePlan] | None = None
        self.attention_extras: Slots = {}
        stubs = {
            name: self._make_stub(name, child)
            for name, child in block.named_children()
            if not isinstance(child, nn.Dropout | nn.Identity)
        }
        self.call = MadeUpCall(self.probe, block, real).call
        self.result = self.probe.run(self.probe.copy(block, stubs), self.call)

    def _make_stub(self, name: str, child: nn.Module) -> nn.Module:
        function: Callable[..., object]
        if looks_like_attention(child):
            function = partial(self._run_attention, name)
        elif looks_like_feed_forward(child):
            function = partial(self._run_mlp, name)
        else:
            function = partial(scramble, name)
        # The stub is a copy, since the block's code may ask what kind of module it has.
        stub = self.probe.copy(child, dict.fromkeys(child._modules, Stub(_refuse_call)))
        vars(stub)["forward"] = self.probe.record_calls(name, function)
        return stub

    def _run_attention(self, name: str, /, *args: object, **kwargs: object) -> object:
        child = self.block.get_submodule(name)
        call = Call.bind(original_class(child).forward, args, kwargs)
        known = self._short.attention if self._short else None
        plan = known.plan if known else find_attention(child, call, self.probe.settings)
        self.attention_extras = {each: self.probe.random(1, 8) for each in _ATTENTION_EXTRAS}
        output = self.probe.random(*call.hidden.shape)
        self.attention = _Half(plan, call, _ChildCall(name, call.hidden.clone(), output))
        return compile_template(plan.result)({**call.values, **self.attention_extras, "<output>": output.clone()})

    def _run_mlp(self, name: str, /, *args: object, **kwargs: object) -> object:
        child = self.block.get_submodule(name)
        call = Call.bind(original_class(child).forward, args, kwargs)
        plan: MlpPlan | MixturePlan
        if self._short and self._short.mlp:
            plan = self._short.mlp.plan
        elif looks_like_mixture(child):
            plan = find_mixture(child, call, self.probe.settings)
        else:
            plan = find_mlp(child, call, self.probe.settings)
        output = self.probe.random(*call.hidden.shape)
        self.mlp = _Half(plan, call, _ChildCall(name, call.hidden.clone(), output))
        if isinstance(plan, MixturePlan) and plan.result_count:
            return output.clone(), *(self.probe.random(1, 8) for _ in range(1, plan.result_count))
        return output.clone()

    def forwarded_arguments(self) -> dict[str, str]:
        """Maps each argument of attention that is one of the block's own arguments to that one's name."""
        if not self.attention:
            return {}
        inner, outer = self.attention.call, self.call.values
        return {name: own for name in inner.roles for own in outer if inner.values[name] is outer[own]}


def find_block(block: nn.Module, call: Call, settings: ProbeSettings) -> BlockPlan:
    if not looks_like_block(block):
        raise NotFusable("its attention and its MLP are not one module each")
    run = _BlockRun(block, call, settings)
    attention, mlp, order = run.attention, run.mlp, run.probe.call_order()
    if not attention or not mlp or len(set(order)) != len(order):
        raise NotFusable(_UNKNOWN)
    _check_long_context(run, _BlockRun(block, call, settings, run))

    reader = _ResidualReader(run, attention.values, mlp.values)
    output = run.result[0] if isinstance(run.result, tuple | list) else run.result
    attention_residual, x = reader.read(attention.values.name, run.call.hidden)
    mlp_residual, x = reader.read(mlp.values.name, x, output)
    if reader.pending:
        raise NotFusable(_UNKNOWN)
    arguments = _other_arguments(run.call)
    return BlockPlan(
        attention_residual=attention_residual,
        attention=attention.plan,
        attention_arguments=make_template(_other_arguments(attention.call), arguments, "gives attention"),
        mlp_residual=mlp_residual,
        mlp=mlp.plan,
        result=make_template(run.result, {"<output>": x, **run.attention_extras, **arguments}, "returns"),
    )


def _other_arguments(call: Call) -> Slots:
    return {name: value for name, value in call.values.items() if name != call.hidden_name}


def _check_long_context(short: _BlockRun, long: _BlockRun) -> None:
    short.probe.trace.check_same_arithmetic(long.probe.trace)
    if short.probe.call_order() != long.probe.call_order() or short.forwarded_arguments() != long.forwarded_arguments():
        raise NotFusable("it treats a long context differently")


class _ResidualReader:
    """Goes through a block's calls of its children in order, and explains them as residual connections."""

    def __init__(self, run: _BlockRun, attention: _ChildCall, mlp: _ChildCall) -> None:
        self._run = run
        self._halves = {attention.name: attention, mlp.name: mlp}
        self.pending = [
            self._halves.get(each.name) or _ChildCall(each.name, each.input, each.output)
            for each in run.probe.stub_calls
        ]

    def read(self, name: str, x: Tensor, expected: object = None) -> tuple[ResidualPlan, Tensor]:
        """Explains the next calls as `x + factor * after(module(before(x)))`, and returns that sum too.

        The sum must be `expected`, or by default the input of the call that follows.
        """
        before, value = self._read_norm(x)
        if not self.pending or self.pending[0].name != name or not agree(self.pending[0].input, value):
            raise NotFusable(_UNKNOWN)
        after, value = self._read_norm(self.pending.pop(0).output)
        if expected is None and self.pending:
            expected = self.pending[0].input
        for factor in self._run.probe.trace.factors():
            if agree(expected, x + factor * value, 1e-5):
                return ResidualPlan(name, before, after, factor), x + factor * value
        raise NotFusable(_UNKNOWN)

    def _read_norm(self, value: Tensor) -> tuple[NormPlan | None, Tensor]:
        """If the next call is a norm of `value`, returns its plan and its output. If not, returns None and `value`."""
        if not self.pending or self.pending[0].name in self._halves or not agree(self.pending[0].input, value):
            return None, value
        norm = self.pending.pop(0)
        return find_norm(self._run.block, norm.name, value.shape[-1], self._run.probe.settings), norm.output
