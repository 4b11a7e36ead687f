"""Recognises a block, or attention by itself, as a list of steps."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..calls import Call, NotFusable, Slots
from ..plan import AttentionPlan, MixturePlan, MlpPlan, NormPlan, ProgramPlan, ResidualPlan, StepPlan, step_slot
from ..templates import make_template
from .attention import (
    LONG_CONTEXT_DIFFERS,
    UNKNOWN_ATTENTION,
    check_attends_to_all,
    check_cached_cross_attention,
    read_attention,
)
from .flow import Half, find_halves, find_section, main_output
from .mlp import MLP_OPERATIONS, read_mlp
from .module_run import ModuleRun, Section, Variant
from .norm import find_norm
from .run import ProbeSettings, StubCall
from .trace import ARITHMETIC, SDPA

_UNKNOWN_BLOCK = "it does not add attention to its input, and then an MLP to that sum"
_Cut = Callable[[ModuleRun], list[Half]]
_Body = AttentionPlan | MlpPlan | MixturePlan


def find_block(block: nn.Module, call: Call, settings: ProbeSettings) -> ProgramPlan:
    return _ProgramFinder(block, call, settings, _cut_block).find()


def find_attention(module: nn.Module, call: Call, settings: ProbeSettings) -> ProgramPlan:
    return _ProgramFinder(module, call, settings, _cut_attention).find()


def _cut_block(run: ModuleRun) -> list[Half]:
    halves = find_halves(run, 0, run.call.hidden)
    if not halves or getattr(main_output(run.result), "shape", None) != run.call.hidden.shape:
        raise NotFusable(_UNKNOWN_BLOCK)
    return halves


def _cut_attention(run: ModuleRun) -> list[Half]:
    section = find_section(run, 0, run.call.hidden)
    if not section or section.end != len(run.probe.stub_calls) or not _attends(section):
        raise NotFusable(UNKNOWN_ATTENTION)
    if section.calls[-1].output.shape[:-1] != run.call.hidden.shape[:-1]:
        raise NotFusable(UNKNOWN_ATTENTION)
    return [Half(section, None, None, 1.0, None)]


def _attends(section: Section) -> bool:
    return bool(section.trace.steps_named(SDPA, "softmax"))


def _check_plain_between(halves: Sequence[Half]) -> None:
    """Outside the sections, values are only scaled and added."""
    trace, begin = halves[0].section.run.probe.trace, 0
    for half in halves:
        trace.part(begin, half.section.calls[0].position).allow_only(ARITHMETIC)
        begin = half.section.calls[-1].position
    trace.part(begin, None).allow_only(ARITHMETIC)


class _ProgramFinder:
    def __init__(self, module: nn.Module, call: Call, settings: ProbeSettings, cut: _Cut) -> None:
        self._run_module, self._cut = partial(ModuleRun, module, call, settings), cut
        try:  # older code cuts the mask to the keys, and newer code refuses a longer one
            self.first = self._run_module(Variant(spare_keys=2))
        except (RuntimeError, ValueError):
            self.first = self._run_module(Variant())
        self.halves = cut(self.first)
        _check_plain_between(self.halves)
        self._extras: Slots = {}

    def find(self) -> ProgramPlan:
        bodies = [self._read_body(step, half.section) for step, half in enumerate(self.halves)]
        self._check_long_context(bodies, self.halves)
        self._check_cached_cross_attention(bodies)
        if self._cut is _cut_attention:
            steps, output = [StepPlan(bodies[0])], self.halves[0].section.calls[-1].output
        else:
            steps = [StepPlan(body, self._read_residual(half)) for body, half in zip(bodies, self.halves, strict=True)]
            output = main_output(self.first.result)
        slots = {"<output>": output, **self._extras, **self.first.slots}
        return ProgramPlan(tuple(steps), make_template(self.first.result, slots, "returns"))

    def _run_again(self, **changes: object) -> ModuleRun:
        return self._run_module(self.first.variant._replace(**changes), self.first)  # type: ignore[arg-type]

    def _read_body(self, step: int, section: Section) -> _Body:
        if section.calls_of_kind("mixture"):
            return self.first.mixtures[section.calls[0].name]
        if _attends(section):
            plan, extras = read_attention(section)
            self._extras |= {step_slot(name, step): value for name, value in extras.items() if value is not None}
            return plan
        section.trace.allow_only(MLP_OPERATIONS)
        if len(section.calls) != len(section.calls_of_kind("linear")) or len(section.calls) > 3:
            raise NotFusable(_UNKNOWN_BLOCK)
        loud = self._run_again(loud_layers=[each.name for each in section.calls[:-1]])
        return read_mlp(section._replace(run=loud).calls)

    def _read_residual(self, half: Half) -> ResidualPlan:
        def read_norm(norm: StubCall | None) -> NormPlan | None:
            run = self.first
            return find_norm(run.module, norm.name, norm.input.shape[-1], run.probe.settings) if norm else None

        return ResidualPlan(read_norm(half.before), read_norm(half.after), half.factor, read_norm(half.post))

    def _check_long_context(self, bodies: Sequence[_Body], halves: Sequence[Half]) -> None:
        """Refuses a module that has a window or a switch which the short run could not show."""
        short = halves[0].section.run
        long = self._run_again(is_long=True, cross_heads=short.variant.cross_heads)
        short.probe.trace.check_same_arithmetic(long.probe.trace)
        if short.probe.call_order() != long.probe.call_order() or _passed_on(short) != _passed_on(long):
            raise NotFusable(LONG_CONTEXT_DIFFERS)
        returned = [each for each in tree_leaves(long.result) if isinstance(each, Tensor)]
        for body, half in zip(bodies, halves, strict=True):
            if isinstance(body, AttentionPlan):
                check_attends_to_all(body, half.section._replace(run=long))
                lengths = {each.shape[2] for each in returned if each.shape[3:] == (body.layout.head_dim,)}
                if lengths - {long.total, long.memory}:
                    raise NotFusable(LONG_CONTEXT_DIFFERS)

    def _check_cached_cross_attention(self, bodies: Sequence[_Body]) -> None:
        """The first run found the cache without the encoder's keys. All else must be the same once it has them."""
        crosses = [each for each in bodies if isinstance(each, AttentionPlan) and each.arguments.memory and each.cache]
        if not crosses:
            return
        halves = self._cut(self._run_again(cross_heads=(crosses[0].layout.key_heads, crosses[0].layout.head_dim)))
        _check_plain_between(halves)
        if [half.outline() for half in halves] != [half.outline() for half in self.halves]:
            raise NotFusable(UNKNOWN_ATTENTION)
        for body, half, first in zip(bodies, halves, self.halves, strict=True):
            if body is crosses[0]:
                check_cached_cross_attention(crosses[0], half.section)
            elif isinstance(body, AttentionPlan) and read_attention(half.section)[0] != body:
                raise NotFusable(UNKNOWN_ATTENTION)
            else:
                half.section.trace.check_same_arithmetic(first.section.trace)
        self._check_long_context(bodies, halves)


def _passed_on(run: ModuleRun) -> list[object]:
    """Returns what shows which arguments reached attention: the number of tensors in each step."""
    return [len(step.shapes) for step in run.probe.trace.steps]
