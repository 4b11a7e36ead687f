"""Recognises a block of attention and an MLP or experts, each with its norms and residual, and runs it whole."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..kernels.cpu import fused
from ..structure.nested import agree
from .attention import DECLINED, Attention, BoundAttention
from .calls import Call, Slots, Template, Unverified, template
from .find_attention import find_attention, looks_like_attention, takes_mask
from .mixture import Mixture, find_mixture, looks_like_mixture
from .mlp import Mlp, find_mlp, looks_like_mlp
from .norm import Norm, find_norm, scramble
from .probe import Conditions, Probe, Seen, Stub, original_class
from .trace import LINEAR

_UNKNOWN = "it is not attention and then an MLP, each added to its input"
_HANDED_ON = ("<weights>", "<keys>", "<values>")


@dataclass(frozen=True)
class Half:
    """`x + factor * after(module(before(x)))`."""

    module: str
    before: Norm | None
    after: Norm | None
    factor: float

    def bind(self, block: nn.Module) -> tuple[fused.Norm | None, fused.Norm | None, float]:
        before, after = (norm.bind(block) if norm else None for norm in (self.before, self.after))
        return before, after, self.factor


@dataclass(frozen=True)
class Block:
    halves: tuple[Half, Half]
    attention: Attention
    attention_call: Template
    mlp: Mlp | Mixture
    result: Template

    def bind(self, block: nn.Module, call: Call) -> Callable[[Slots], Any] | None:
        if not call.get("hidden").is_cpu:
            return None
        first, second = self.halves
        needs_weights = "<weights>" in self.result.uses
        attention = BoundAttention(self.attention, block.get_submodule(first.module), needs_weights, *first.bind(block))
        mlp = self.mlp.half(block.get_submodule(second.module), *second.bind(block))
        hidden, arguments, result = call.name_of("hidden") or "", self.attention_call.fill, self.result.fill
        returns_arguments = not self.result.uses.isdisjoint(call.values)

        def run(slots: Slots) -> Any:
            inner = arguments(slots)
            if not attention(slots[hidden], inner):
                return DECLINED
            inner["<output>"] = mlp(inner["<output>"])
            return result(inner | slots if returns_arguments else inner)

        return run


def looks_like_block(module: nn.Module) -> bool:
    attentions = [child for child in module.children() if looks_like_attention(child)]
    mlps = [child for child in module.children() if _is_second_half(child) and child not in attentions]
    return len(attentions) == len(mlps) == 1 and takes_mask(module)


def _is_second_half(module: nn.Module) -> bool:
    return looks_like_mlp(module) or looks_like_mixture(module)


def _refuse(*_: Any, **__: Any) -> None:
    raise Unverified("it calls a part of one of its modules")


class _Run:
    def __init__(self, block: nn.Module, call: Call, conditions: Conditions, short: "_Run | None" = None) -> None:
        self.block, self.short = block, short
        self.probe = probe = Probe(LINEAR, conditions, is_long=short is not None)
        stubs = {}
        for name, child in block.named_children():
            if not isinstance(child, nn.Dropout | nn.Identity):
                is_attention, is_mlp = looks_like_attention(child), _is_second_half(child)
                function = self._attention if is_attention else self._mlp if is_mlp else scramble
                # A copy, since the block may ask what kind of module it has.
                stubs[name] = probe.copy(child, dict.fromkeys(child._modules, Stub(_refuse)))
                vars(stubs[name])["forward"] = probe.stub(name, partial(function, name))
        self.call = probe.made_up(block, call)
        self.result = probe.run(probe.copy(block, stubs), self.call)

    def _bind(self, name: str, args: Any, kwargs: Any) -> tuple[nn.Module, Call]:
        child = self.block.get_submodule(name)
        return child, Call.bind(original_class(child).forward, args, kwargs)

    def _attention(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        child, call = self._bind(name, args, kwargs)
        self.attention: Attention = (
            self.short.attention if self.short else find_attention(child, call, self.probe.conditions)
        )
        self.attention_name, self.attention_call, x = name, call, call.get("hidden")
        self.handed_on = {each: self.probe.random(1, 8) for each in _HANDED_ON}
        self.attention_ends = (x.clone(), self.probe.random(*x.shape))
        return self.attention.result.fill({**call.values, **self.handed_on, "<output>": self.attention_ends[1].clone()})

    def _mlp(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        child, call = self._bind(name, args, kwargs)
        find = find_mixture if looks_like_mixture(child) else find_mlp
        self.mlp: Mlp | Mixture = self.short.mlp if self.short else find(child, call, self.probe.conditions)
        x, results = call.get("hidden"), getattr(self.mlp, "results", None)
        self.mlp_name, self.mlp_ends = name, (x.clone(), self.probe.random(*x.shape))
        output = self.mlp_ends[1].clone()
        return (output, *(self.probe.random(1, 8) for _ in range(1, results))) if results else output

    def passed_on(self) -> dict[str, str]:
        """For each of attention's arguments, the block's own that it is."""
        inner, outer = self.attention_call, self.call.values
        pairs = ((name, own) for name in inner.roles for own in outer if inner.values[name] is outer[own])
        return dict(pairs)


def find_block(block: nn.Module, call: Call, conditions: Conditions) -> Block:
    run = _Run(block, call, conditions)
    order = [each.name for each in run.probe.seen]
    if not hasattr(run, "mlp") or not hasattr(run, "attention") or len(set(order)) != len(order):
        raise Unverified(_UNKNOWN)
    long = _Run(block, call, conditions, run)
    run.probe.trace.check_same(long.probe.trace)
    if order != [each.name for each in long.probe.seen] or run.passed_on() != long.passed_on():
        raise Unverified("it treats a long context in a way of its own")

    ends = {run.attention_name: run.attention_ends, run.mlp_name: run.mlp_ends}
    waiting = [Seen(s.name, ends[s.name], {}, ends[s.name][1]) if s.name in ends else s for s in run.probe.seen]
    output = run.result[0] if isinstance(run.result, tuple | list) else run.result
    first, x = _half(run, waiting, run.attention_name, run.call.get("hidden"), None)
    second, x = _half(run, waiting, run.mlp_name, x, output)
    if waiting:
        raise Unverified(_UNKNOWN)
    inner = run.attention_call
    arguments = {name: value for name, value in inner.values.items() if inner.roles.get(name) != "hidden"}
    own = {name: value for name, value in run.call.values.items() if run.call.roles.get(name) != "hidden"}
    return Block(
        (first, second),
        run.attention,
        template(arguments, own, "its call of attention"),
        run.mlp,
        template(run.result, {"<output>": x, **run.handed_on, **own}, "its result"),
    )


def _half(run: _Run, waiting: list[Seen], name: str, x: Tensor, output: Any) -> tuple[Half, Tensor]:
    """Explains the next calls in `waiting`, and takes them off it. The sum must be `output`, or else the input
    of the call that follows."""

    def through_norm(value: Tensor) -> tuple[Norm | None, Tensor]:
        if not waiting or waiting[0].name in (run.attention_name, run.mlp_name) or not agree(waiting[0].input, value):
            return None, value
        seen = waiting.pop(0)
        return find_norm(run.block, seen.name, value.shape[-1], run.probe.conditions), seen.output

    before, value = through_norm(x)
    if not waiting or waiting[0].name != name or not agree(waiting[0].input, value):
        raise Unverified(_UNKNOWN)
    after, value = through_norm(waiting.pop(0).output)
    found = waiting[0].input if output is None and waiting else output
    for factor in run.probe.trace.factors():
        if agree(found, x + factor * value, 1e-5):
            return Half(name, before, after, factor), x + factor * value
    raise Unverified(_UNKNOWN)
