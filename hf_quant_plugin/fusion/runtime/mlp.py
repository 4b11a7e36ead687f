"""Runs an MLP plan in one call."""

from torch import Tensor, nn

from ...kernels import ops
from ...kernels.cpu import fused
from ..calls import Call, Slots
from ..plan import MlpPlan
from .norm import Residual
from .runner import Runner, decline

_GPU_ACTIVATIONS = ("silu", "gelu_tanh")


def make_branch(plan: MlpPlan, module: nn.Module, residual: Residual | None = None) -> fused.Branch:
    """Describes the MLP, and any norms around it, as the C kernel takes them."""
    gate_up, down = fused.layers(module, plan.gate_up), fused.layers(module, [plan.down])
    return fused.Branch(gate_up, fused.ACTIVATIONS.index(plan.activation), down, *residual or ())


def bind_mlp(plan: MlpPlan, module: nn.Module, call: Call) -> Runner:
    branch, hidden = make_branch(plan, module), call.hidden_name

    def run(slots: Slots) -> object:
        try:
            return fused.branch(slots[hidden], branch)
        except ValueError as error:  # the kernel checks its tensors before it starts
            return decline(error)

    return run


def bind_mlp_on_gpu(plan: MlpPlan, module: nn.Module, call: Call) -> Runner | None:
    """The GPU kernels fuse only separate gate and up layers, with one of two activations."""
    if len(plan.gate_up) != 2 or plan.activation not in _GPU_ACTIVATIONS:
        return None
    gate, up, down = (getattr(module, name) for name in (*plan.gate_up, plan.down))
    if not (gate.is_plain and up.is_plain):
        return None
    hidden = call.hidden_name

    def run(slots: Slots) -> Tensor:
        x = slots[hidden]
        inner = ops.gated_linear(x, gate.resident(), up.resident(), gate.bias, up.bias, plan.activation, False)
        return down.multiply(inner, down.bias)

    return run
