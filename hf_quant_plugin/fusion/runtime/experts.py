"""Runs each token's chosen experts, and adds them up, in one call."""

from torch import nn

from ...kernels.cpu import fused
from ...kernels.cpu.backend import MOST_UNSORTED, mixture
from ..calls import Call, Slots
from ..plan import ExpertsPlan
from .runner import DECLINED, Runner, decline


def bind_experts(plan: ExpertsPlan, module: nn.Module, call: Call) -> Runner:
    gate_up, down = (vars(module)[name].layer for name in (plan.gate_up, plan.down))
    hidden_name = call.hidden_name
    index_name, weights_name = call.name_of("experts") or "", call.name_of("routing_weights") or ""
    experts, activation = gate_up.layout.experts, fused.ACTIVATIONS.index(plan.activation)

    def run(slots: Slots) -> object:
        x, index, routing_weights = slots[hidden_name], slots[index_name], slots[weights_name]
        is_small = len(x) == 1 or index.numel() <= MOST_UNSORTED  # many tokens are quicker when sorted by expert
        if not is_small or not index.numel() or index.shape != routing_weights.shape:
            return DECLINED
        int8 = gate_up.quant.int8_activations
        if gate_up.order is not None or down.order is not None or down.quant.int8_activations != int8:
            return DECLINED
        try:
            return mixture(x, index, routing_weights, gate_up.resident(), down.resident(), experts, activation, int8)
        except ValueError as error:  # the kernel checks its tensors before it starts
            return decline(error)

    return run
