"""Runs a plan's steps: in one native call if the cache allows it, and otherwise one at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.cpu import fused, steps
from ...kernels.cpu.program import AttentionInputs, Program
from ..calls import Call, Slots
from ..modules import linear_of, walk
from ..plan import AttentionPlan, MixturePlan, MlpPlan, ProgramPlan, StepPlan, index_slot
from ..templates import compile_template, slots_used
from .attention import BoundAttention, Reservation
from .operands import Operands
from .runner import DECLINED, Runner, decline
from .steps import bind_mixture, bind_mlp, bind_residual


def bind_program(plan: ProgramPlan, module: nn.Module, call: Call) -> Runner | None:
    first = plan.steps[0]
    if first.residual or isinstance(first.body, AttentionPlan):
        return BoundProgram(plan, module, call)
    return _bind_feed_forward(first.body, module, call)


def _bind_body(plan: MlpPlan | MixturePlan, module: nn.Module) -> steps.Mlp | steps.Mixture | None:
    return bind_mlp(plan, module) if isinstance(plan, MlpPlan) else bind_mixture(plan, module)


def _out_features(module: nn.Module, name: str) -> int:
    inner: Any = module.get_submodule(name)
    return layer.quant.out_features if (layer := linear_of(inner)) else len(inner.weight)


def _bind_feed_forward(plan: MlpPlan | MixturePlan, module: nn.Module, call: Call) -> Runner | None:
    """An MLP or a mixture by itself, whose input may have any number of dimensions."""
    if (body := _bind_body(plan, module)) is None:
        return None
    program, hidden = Program([steps.make_step(body)]), call.hidden_name
    width = _out_features(module, plan.down) if isinstance(plan, MlpPlan) else call.hidden.shape[-1]

    def run(slots: Slots) -> object:
        x = slots[hidden]
        try:
            return program.run(x.reshape(1, x.shape[:-1].numel(), x.shape[-1]), x.new_empty((*x.shape[:-1], width)))
        except ValueError as error:  # the kernel checks its tensors before it starts
            return decline(error)

    return run


class _FeedForward(NamedTuple):
    """A block's MLP or mixture. One that has no native step is called as a module."""

    step: steps.Step | None
    program: Program | None
    call_module: Callable[[Tensor], Tensor] | None


def _bind_half(plan: StepPlan, module: nn.Module) -> _FeedForward:
    assert not isinstance(plan.body, AttentionPlan)
    residual = bind_residual(plan.residual, module)
    if body := _bind_body(plan.body, module):
        step = steps.make_step(body, residual)
        return _FeedForward(step, Program([step]), None)
    assert isinstance(plan.body, MixturePlan) and residual is not None
    mixture, returns_tuple = module.get_submodule(plan.body.module), bool(plan.body.result_count)
    before, after, factor, post = residual

    def call_module(x: Tensor) -> Tensor:
        result = mixture(fused.normed(x, before))
        output = fused.normed(result[0] if returns_tuple else result, after)
        return fused.normed(torch.add(x, output, alpha=factor).to(x.dtype), post)

    return _FeedForward(None, None, call_module)


class BoundProgram:
    """A block, or attention by itself, bound to its module's tensors."""

    def __init__(self, plan: ProgramPlan, module: nn.Module, call: Call) -> None:
        self.plan, self.hidden_name, self.fill_result = plan, call.hidden_name, compile_template(plan.result)
        self._indices = {
            index_slot(path): vars(each).get("layer_idx") for path, each in walk(module) if "layer_idx" in vars(each)
        }
        returned = slots_used(plan.result)
        self._halves: list[BoundAttention | _FeedForward] = [
            BoundAttention(step.body, module, bind_residual(step.residual, module), place, returned, self._indices)
            if isinstance(step.body, AttentionPlan)
            else _bind_half(step, module)
            for place, step in enumerate(plan.steps)
        ]
        self.attentions = [each for each in self._halves if isinstance(each, BoundAttention)]
        first = plan.steps[0]
        is_alone = isinstance(first.body, AttentionPlan) and not first.residual
        self._width = _out_features(module, first.body.output) if is_alone else call.hidden.shape[-1]  # type: ignore[union-attr]

        self.whole: Program | None = None
        native = [each.step for each in self._halves if each.step]
        if len(native) == len(self._halves) and not any(each.must_run_in_parts for each in self.attentions):
            self.whole = Program([*native[:-1], native[-1]._replace(ends_block=True)])
        # A block can run ahead of its call only if that calls none of the model's code.
        self.can_run_ahead = bool(self.whole) and not is_alone and not returned & self._indices.keys()
        self.can_run_ahead &= not any(each.operands.calls_modules for each in self.attentions)

    def __call__(self, slots: Slots) -> object:
        x = slots[self.hidden_name]
        batch, tokens, _ = x.shape
        if not (batch and tokens):
            return DECLINED
        slots.update(self._indices)
        y = x.new_empty((batch, tokens, self._width))
        try:  # nothing here changes a cache
            operands = [each.operands.read(x, slots) for each in self.attentions]
            reservations = self._run_whole(x, y, operands, slots)
            if reservations is None:
                self._check_parts(x, slots)
        except ValueError as error:
            return decline(error)
        for layer, window in reservations or ():
            layer.commit(window, tokens)
        slots["<output>"] = self._run_in_parts(x, y, operands, slots) if reservations is None else y
        return self.fill_result(slots)

    def find_rows(
        self, x: Tensor, operands: list[Operands], slots: Slots
    ) -> tuple[list[AttentionInputs], list[Reservation]] | None:
        """Returns the kernel's inputs and the rows that it will write, or None if the steps must run in parts."""
        inputs, reservations = [], []
        for attention, own_operands in zip(self.attentions, operands, strict=True):
            if (found := attention.find_rows(x, own_operands, slots)) is None:
                return None
            inputs.append(found[0])
            if found[1]:
                reservations.append(found[1])
        return inputs, reservations

    def _run_whole(self, x: Tensor, y: Tensor, operands: list[Operands], slots: Slots) -> list[Reservation] | None:
        if not self.whole or not (found := self.find_rows(x, operands, slots)):
            return None
        self.whole.run(x, y, tuple(found[0]))
        return found[1]

    def _check_parts(self, x: Tensor, slots: Slots) -> None:
        for half in self._halves:
            if isinstance(half, BoundAttention):
                half.check(x, slots)
            elif half.program:
                half.program.bind()

    def _run_in_parts(self, x: Tensor, y: Tensor, operands: list[Operands], slots: Slots) -> Tensor:
        remaining = iter(operands)
        for half in self._halves:
            if isinstance(half, BoundAttention):
                half.run_in_parts(x, y, next(remaining), slots)
            elif half.program:
                half.program.run(x, y)
            elif half.call_module:
                y = half.call_module(x).contiguous()
            x = y  # a step may write over its input
        return y
