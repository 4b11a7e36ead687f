"""On a GPU, runs the gate, the up layer and the activation of an MLP in one launch."""

from torch import Tensor, nn

from ...kernels import ops
from ...nn.last_launch import LastLaunch
from ..calls import Call, Slots
from ..modules import is_linear
from ..plan import MlpPlan, ProgramPlan
from .runner import Runner

_ACTIVATIONS = ("silu", "gelu_tanh")


def bind_mlp_on_gpu(program: ProgramPlan, module: nn.Module, call: Call) -> Runner | None:
    """The GPU kernels fuse only separate gate and up layers, with one of two activations and no adapter."""
    plan = program.steps[0].body
    if program.steps[0].residual or not isinstance(plan, MlpPlan):
        return None
    if len(plan.gate_up) != 2 or plan.activation not in _ACTIVATIONS:
        return None
    gate, up, down = layers = [getattr(module, name) for name in (*plan.gate_up, plan.down)]
    if not (all(map(is_linear, layers)) and gate.is_plain and up.is_plain):
        return None
    if not ops.merges_launches(gate.resident()) or not all("bias" in each._parameters for each in (gate, up)):
        return None
    hidden, last_launch = call.hidden_name, LastLaunch()

    def run(slots: Slots) -> Tensor:
        x = slots[hidden]
        if results := last_launch.run(x, (gate, up), plan.activation):
            return down.multiply(results[0], down.bias)
        inner = ops.gated_linear(x, gate.resident(), up.resident(), gate.bias, up.bias, plan.activation, False)
        return down.multiply(inner, down.bias)

    return run
