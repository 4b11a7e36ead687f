"""Recognises a feed-forward module."""

from functools import partial
from itertools import permutations

import torch
from torch import Tensor, nn

from ...structure.nested import agree
from ..calls import Call, NotFusable
from ..formulas import ACTIVATIONS
from ..modules import linear_of
from ..plan import MlpPlan
from .candidates import check_matrices_are_packed
from .run import BATCH, LONG_CONTEXT, Probe, ProbeSettings, StubCall
from .trace import ARITHMETIC

MLP_OPERATIONS = ARITHMETIC | {"silu", "sigmoid", "gelu", "erf", "tanh", "pow", "relu", "square"}
_UNKNOWN = "it is not a plain or gated MLP with SiLU, GELU or ReLU"
MAGNITUDES = 7  # the powers of ten from 0.01 to 10,000


def make_mlp_arguments(module: nn.Module, dtype: torch.dtype) -> tuple[Tensor]:
    """Returns the arguments of a typical call: one token."""
    width = next(filter(None, map(linear_of, module.children()))).quant.in_features
    return (torch.zeros(1, 1, width, dtype=dtype, device="cpu"),)


def random_of_all_magnitudes(probe: Probe, *shape: int) -> Tensor:
    """Returns random values whose size differs by token. The number of tokens must be a multiple of `MAGNITUDES`."""
    sizes = torch.logspace(-2, 4, MAGNITUDES, device="cpu")[:, None]
    return (probe.random(*shape).view(-1, MAGNITUDES, shape[-1]) * sizes).view(shape)


def find_activation(gate_up: Tensor, down_input: Tensor) -> str | None:
    """Returns the activation that makes `down_input` from gate and up side by side, or from gate alone."""
    parts = gate_up.split(down_input.shape[-1], -1)
    if len(parts) > 2 or parts[-1].shape != down_input.shape:
        return None
    gate, up = parts[0], parts[1] if len(parts) == 2 else 1
    # Scale each token to one size, or the huge ones would hide which GELU it is.
    size = down_input.norm(dim=-1, keepdim=True).clamp(min=1e-20)
    for name, activation in ACTIVATIONS.items():
        if agree(down_input / size, activation(gate) * up / size, 2e-5):
            return name
    return None


def _run(module: nn.Module, call: Call, settings: ProbeSettings, is_long: bool) -> tuple[Probe, Tensor, object]:
    """Returns the probe, the input that it made up, and the module's result."""
    probe = Probe(MLP_OPERATIONS, settings, is_long)
    make_output = None if is_long else partial(random_of_all_magnitudes, probe)
    layers = {name: layer for name, child in module.named_children() if (layer := linear_of(child))}
    stubs = {name: probe.stub_linear(name, layer, make_output) for name, layer in layers.items()}
    x = probe.random(BATCH, LONG_CONTEXT if is_long else MAGNITUDES, call.hidden.shape[-1])
    return probe, x, probe.run(probe.copy(module, stubs), call.with_values({call.hidden_name: x}))


def find_mlp(module: nn.Module, call: Call, settings: ProbeSettings) -> MlpPlan:
    if len(call.roles) > 1:
        raise NotFusable("it takes more than the hidden states")
    check_matrices_are_packed(module)
    short, x, result = _run(module, call, settings, is_long=False)
    long, _, _ = _run(module, call, settings, is_long=True)
    short.trace.check_same_arithmetic(long.trace)

    unknown = NotFusable(_UNKNOWN)
    if len(short.stub_calls) not in (2, 3) or not isinstance(result, Tensor):
        raise unknown
    *gate_up, down = short.stub_calls
    if not agree(result, down.output) or not all(agree(each.input, x) for each in gate_up):
        raise unknown
    for order in permutations(gate_up):
        if activation := find_activation(torch.cat([each.output for each in order], -1), down.input):
            return MlpPlan(tuple(each.name for each in order), activation, down.name)
    raise unknown


def columns_of_all_magnitudes(probe: Probe, *shape: int) -> Tensor:
    """Returns random values whose size differs by column, for a block, whose number of tokens is not free."""
    sizes = torch.logspace(-2, 4, MAGNITUDES, device="cpu")
    return probe.random(*shape) * sizes[torch.arange(shape[-1], device="cpu") % MAGNITUDES]


def read_mlp(calls: list[StubCall]) -> MlpPlan:
    """Explains the calls of an MLP's layers within a block. Gate and up gave `columns_of_all_magnitudes`."""
    *gate_up, down = calls
    width = down.input.shape[-1]

    def by_magnitude(x: Tensor) -> Tensor:
        parts = (part[..., : width - width % MAGNITUDES].reshape(-1, MAGNITUDES).T for part in x.split(width, -1))
        return torch.cat(list(parts), -1)

    if width >= MAGNITUDES and sum(each.output.shape[-1] for each in gate_up) in (width, 2 * width):
        for order in permutations(gate_up):
            outputs = torch.cat([each.output for each in order], -1)
            if activation := find_activation(by_magnitude(outputs), by_magnitude(down.input)):
                return MlpPlan(tuple(each.name for each in order), activation, down.name)
    raise NotFusable(_UNKNOWN)
