"""Runs each token's chosen experts, and adds them up, in one call."""

from torch import nn

from ...kernels.cpu import fused
from ..calls import Call, Slots
from ..plan import ExpertsPlan
from .runner import DECLINED, Runner, decline
from .steps import bind_experts


def bind_experts_alone(plan: ExpertsPlan, module: nn.Module, call: Call) -> Runner | None:
    if (experts := bind_experts(plan, module)) is None:
        return None
    hidden_name = call.hidden_name
    index_name, weights_name = call.name_of("experts") or "", call.name_of("routing_weights") or ""

    def run(slots: Slots) -> object:
        x, index, routing_weights = slots[hidden_name], slots[index_name], slots[weights_name]
        if not index.numel() or index.shape != routing_weights.shape:
            return DECLINED
        try:
            return fused.mixture(x, index, routing_weights, experts)
        except ValueError as error:  # the kernel checks its tensors before it starts
            return decline(error)

    return run
