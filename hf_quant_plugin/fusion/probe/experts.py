"""Recognises a module that adds up the MLPs of each token's chosen experts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ...kernels.cpu.fused import DTYPES
from ...nn.experts import QuantExperts
from ...nn.stack_view import StackView
from ...structure.nested import agree
from ...structure.stacks import StackLayout
from ..calls import Call, NotFusable, Role
from ..plan import ExpertsPlan
from .mlp import MAGNITUDES, MLP_OPERATIONS, find_activation, random_of_all_magnitudes
from .run import BATCH, Probe, ProbeSettings

_ROLES: tuple[Role, ...] = ("hidden", "experts", "routing_weights")
_TOKENS = MAGNITUDES * BATCH
_MANY_TOKENS = 1 << 16
_EXPERTS_PER_TOKEN = 3


def make_experts_arguments(module: nn.Module, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Returns the arguments of a typical call: one token, its expert, and that expert's routing weight."""
    first, second = (child.layout for child in module.children() if isinstance(child, QuantExperts))
    # The stacks come in no fixed order. Gate and up take the width that down gives.
    width = first.in_features if first.in_features == second.rows else second.in_features
    index = torch.zeros(1, 1, dtype=torch.long, device="cpu")
    return index.new_zeros((1, width), dtype=dtype), index, index.float()


@dataclass
class _StackStub:
    """Stands in for the packed layer behind a `StackView`."""

    layout: StackLayout
    dtype: torch.dtype
    multiply: Callable[..., Any]
    is_loading = False

    def __call__(self, x: Tensor, index: Tensor) -> Tensor:
        return self.multiply(x, index)

    def matrices(self, *_: object, **__: object) -> NoReturn:
        raise NotFusable("their code reads the weights of the experts directly")

    parameters = matrices


def _copy_with_stack_stubs(probe: Probe, module: nn.Module) -> nn.Module:
    def multiply(rows: int, x: Tensor, index: Tensor) -> Tensor:
        return probe.random(len(x), rows) if probe.is_long else random_of_all_magnitudes(probe, len(x), rows)

    layers = [name for name, child in module.named_children() if isinstance(child, QuantExperts)]
    copied = probe.copy(module, dict.fromkeys(layers, nn.Identity()))
    for name, view in vars(module).items():
        if isinstance(view, StackView):
            layout = view.layer.layout
            if layout.rows != layout.height:
                raise NotFusable("their sizes are not multiples of 8")
            stub = _StackStub(layout, probe.dtype, probe.record_calls(name, partial(multiply, layout.rows)))
            vars(copied)[name] = StackView(stub, view.transposed)
    return copied


def _run(module: nn.Module, call: Call, settings: ProbeSettings, is_long: bool) -> tuple[Probe, Call, object]:
    """Returns the probe, the call that it made up, and the module's result."""
    probe = Probe(MLP_OPERATIONS | {"bmm", "sum"}, settings, is_long)
    copied = _copy_with_stack_stubs(probe, module)
    experts = next(child for child in module.children() if isinstance(child, QuantExperts)).layout.experts
    tokens = _MANY_TOKENS if is_long else _TOKENS
    index = torch.randint(experts, (tokens, _EXPERTS_PER_TOKEN), generator=probe.generator, device="cpu")
    values = probe.random(tokens, call.hidden.shape[-1]), index.to(probe.device), probe.random(*index.shape)
    made_up = call.with_values({call.name_of(role) or "": value for role, value in zip(_ROLES, values, strict=True)})
    return probe, made_up, probe.run(copied, made_up)


def _check_arguments(call: Call) -> None:
    _, index, routing_weights = given = [call.get(role) for role in _ROLES]
    if len(call.roles) != 3 or any(type(each) is not Tensor or each.dim() != 2 for each in given):
        raise NotFusable("they take other arguments than tokens, their experts and their routing weights")
    if index.dtype != torch.long or routing_weights.dtype not in DTYPES:
        raise NotFusable(f"their indices are {index.dtype} and their routing weights {routing_weights.dtype}")


def find_experts(module: nn.Module, call: Call, settings: ProbeSettings) -> ExpertsPlan:
    _check_arguments(call)
    short, made_up, result = _run(module, call, settings, is_long=False)
    long, _, _ = _run(module, call, settings, is_long=True)
    short.trace.check_same_arithmetic(long.trace)

    unknown = NotFusable("they are not plain or gated MLPs with SiLU, GELU or ReLU, added up by their routing weights")
    if len(short.stub_calls) != 2 or not isinstance(result, Tensor):
        raise unknown
    gate_up, down = short.stub_calls
    x, index, routing_weights = map(made_up.get, _ROLES)
    if not all(torch.equal(each.args[1], index.flatten()) for each in (gate_up, down)):
        raise unknown
    weighted_sum = (down.output.view(*index.shape, -1) * routing_weights[..., None]).sum(1)
    if not agree(result, weighted_sum) or not agree(gate_up.input, x.repeat_interleave(_EXPERTS_PER_TOKEN, 0)):
        raise unknown
    if activation := find_activation(gate_up.output, down.input):
        return ExpertsPlan(gate_up.name, activation, down.name)
    raise unknown
