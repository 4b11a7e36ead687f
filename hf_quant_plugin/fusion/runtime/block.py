"""Runs a whole block: attention, and then an MLP or a mixture of experts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...kernels.cpu import fused
from ..calls import Call, Slots
from ..plan import BlockPlan, MixturePlan
from ..templates import compile_template, slots_used
from .attention import BoundAttention
from .mlp import make_branch
from .norm import bind_residual
from .runner import DECLINED, Runner


def bind_block(plan: BlockPlan, block: nn.Module, call: Call) -> Runner:
    in_result = slots_used(plan.result)
    attention = BoundAttention(
        plan.attention,
        block.get_submodule(plan.attention_residual.module),
        needs_weights="<weights>" in in_result,
        residual=bind_residual(plan.attention_residual, block),
    )
    run_second_half = _bind_second_half(plan, block)
    fill_arguments, fill_result = compile_template(plan.attention_arguments), compile_template(plan.result)
    hidden, returns_arguments = call.hidden_name, not in_result.isdisjoint(call.values)

    def run(slots: Slots) -> object:
        inner = fill_arguments(slots)
        if attention.run(slots[hidden], inner) is DECLINED:
            return DECLINED
        inner["<output>"] = run_second_half(inner["<output>"])
        return fill_result(inner | slots if returns_arguments else inner)

    return run


def _bind_second_half(plan: BlockPlan, block: nn.Module) -> Callable[[Tensor], Tensor]:
    module, residual = block.get_submodule(plan.mlp_residual.module), bind_residual(plan.mlp_residual, block)
    if not isinstance(plan.mlp, MixturePlan):
        branch = make_branch(plan.mlp, module, residual)
        return lambda x: fused.branch(x, branch, x)
    before, after, factor = residual
    returns_tuple = bool(plan.mlp.result_count)

    def run_mixture(x: Tensor) -> Tensor:
        result = module(fused.normed(x, before))
        output = fused.normed(result[0] if returns_tuple else result, after)
        return torch.add(x, output, alpha=factor).to(x.dtype)

    return run_mixture
