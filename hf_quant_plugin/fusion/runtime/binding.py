"""Binds a plan of any kind to a module."""

from collections.abc import Callable

from torch import nn

from ..calls import Call
from ..plan import ExpertsPlan, Plan, ProgramPlan
from .experts import bind_experts_alone
from .gpu_mlp import bind_mlp_on_gpu
from .program import bind_program
from .runner import Runner

_Binders = dict[type, Callable[..., Runner | None]]
_ON_CPU: _Binders = {ProgramPlan: bind_program, ExpertsPlan: bind_experts_alone}
_ON_GPU: _Binders = {ProgramPlan: bind_mlp_on_gpu}


def bind_plan(plan: Plan, module: nn.Module, call: Call) -> Runner | None:
    """Returns a runner for calls of this kind, or None if the call's device has no kernel for the plan."""
    bind = (_ON_CPU if call.hidden.is_cpu else _ON_GPU).get(type(plan))
    return bind(plan, module, call) if bind else None
