"""Binds norms, and the residual connection around each half of a block."""

from typing import NamedTuple

from torch import nn

from ...kernels.cpu import fused
from ..plan import NormPlan, ResidualPlan


class Residual(NamedTuple):
    """`x + factor * after(module(before(x)))`."""

    before: fused.Norm | None
    after: fused.Norm | None
    factor: float


def bind_norm(plan: NormPlan | None, parent: nn.Module) -> fused.Norm | None:
    if plan is None:
        return None
    parameters = parent.get_submodule(plan.module)._parameters
    return fused.Norm(parameters, plan.weight, plan.bias, plan.width, plan.eps, plan.offset, plan.centre)


def bind_residual(plan: ResidualPlan, block: nn.Module) -> Residual:
    return Residual(bind_norm(plan.before, block), bind_norm(plan.after, block), plan.factor)
