"""Recognises a feed-forward module, and runs it in one call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..kernels import ops
from ..kernels.cpu import fused
from ..structure.nested import agree
from .calls import Call, Slots, Unverified
from .probe import BATCH, Conditions, Probe, is_linear
from .trace import LINEAR

ALLOWED = LINEAR | {"silu", "sigmoid", "gelu", "erf", "tanh", "pow", "relu", "square"}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


@dataclass(frozen=True)
class Mlp:
    """`last(activation(gate) * up)`, or `last(activation(gate))`. Side by side, `first` give gate, then up."""

    first: tuple[str, ...]
    activation: str
    last: str

    def branch(self, module: nn.Module, *around: Any) -> fused.Branch:
        activation = fused.ACTIVATIONS.index(self.activation)
        return fused.Branch(fused.layers(module, self.first), activation, fused.layers(module, [self.last]), *around)

    def half(
        self, module: nn.Module, before: fused.Norm | None, after: fused.Norm | None, factor: float
    ) -> Callable[[Tensor], Tensor]:
        branch = self.branch(module, before, after, factor)
        return lambda x: fused.branch(x, branch, x)

    def bind(self, module: Any, call: Call) -> Callable[[Slots], Any] | None:
        name = call.name_of("hidden") or ""
        if call.get("hidden").is_cpu:
            branch = self.branch(module)
            return lambda slots: fused.branch(slots[name], branch)
        first, last = [module.get_submodule(each) for each in self.first], module.get_submodule(self.last)
        if len(first) != 2 or self.activation not in ("silu", "gelu_tanh") or not all(each.is_plain for each in first):
            return None  # the GPU kernels fuse no other kind
        return partial(_gated_on_gpu, name, first[0], first[1], self.activation, last)


def _gated_on_gpu(name: str, gate: Any, up: Any, activation: str, last: Any, slots: Slots) -> Tensor:
    inner = ops.gated_linear(slots[name], gate.resident(), up.resident(), gate.bias, up.bias, activation, False)
    return last.multiply(inner, last.bias)


def looks_like_mlp(module: nn.Module) -> bool:
    return sum(map(is_linear, module.children())) in (2, 3)


def extreme(probe: Probe, *shape: int) -> Tensor:
    """Random values, of seven very different sizes, for a multiple of seven tokens."""
    values = probe.random(*shape)
    return (values.view(-1, 7, shape[-1]) * torch.logspace(-2, 4, 7, device="cpu")[:, None]).view(shape)


def activation_between(projected: Tensor, inner: Tensor) -> str | None:
    """The one that makes `inner` from gate and up side by side, or from gate alone."""
    gate, *up = parts = projected.split(inner.shape[-1], -1)
    if len(parts) <= 2 and parts[-1].shape == inner.shape:
        size = inner.norm(dim=-1, keepdim=True).clamp(min=1e-20)  # or the huge tokens would hide which GELU it is
        for name, activation in _ACTIVATIONS.items():
            if agree(inner / size, activation(gate) * (up[0] if up else 1) / size, 2e-5):
                return name
    return None


def _run(module: nn.Module, call: Call, conditions: Conditions, is_long: bool) -> tuple[Probe, Tensor, Any]:
    probe = Probe(ALLOWED, conditions, is_long)
    make = None if is_long else partial(extreme, probe)
    stubs = {name: probe.linear(name, child, make) for name, child in module.named_children() if is_linear(child)}
    x = probe.random(BATCH, 1 << 20 if is_long else 7, call.get("hidden").shape[-1])
    made_up = Call({**call.values, call.name_of("hidden") or "": x}, call.positional, call.roles)
    return probe, x, probe.run(probe.copy(module, stubs), made_up)


def find_mlp(module: nn.Module, call: Call, conditions: Conditions) -> Mlp:
    if len(call.roles) > 1:
        raise Unverified("it takes more than its input")
    short, x, result = _run(module, call, conditions, is_long=False)
    short.trace.check_same(_run(module, call, conditions, is_long=True)[0].trace)
    if len(short.seen) in (2, 3) and isinstance(result, Tensor):
        *first, last = short.seen
        is_plain = agree(result, last.output) and all(agree(each.input, x) for each in first)
        for order in permutations(first) if is_plain else ():
            if activation := activation_between(torch.cat([each.output for each in order], -1), last.input):
                return Mlp(tuple(each.name for each in order), activation, last.name)
    raise Unverified("it is not a known kind of MLP")
