"""Recognises a feed-forward module, and runs it in one call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..kernels import fused, ops
from ..structure.nested import agree
from .calls import Call, Slots, Unverified
from .probe import BATCH, Conditions, Probe, is_linear
from .trace import LINEAR

_ALLOWED = LINEAR | {"silu", "sigmoid", "gelu", "erf", "tanh", "pow", "relu", "square"}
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

    def branch(self, module: nn.Module) -> fused.Branch:
        activation = fused.ACTIVATIONS.index(self.activation)
        return fused.Branch(fused.layers(module, self.first), activation, fused.layers(module, [self.last]))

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


def _run(module: nn.Module, call: Call, conditions: Conditions, is_long: bool) -> tuple[Probe, Tensor, Any]:
    probe = Probe(_ALLOWED, conditions, is_long)

    def extreme(*shape: int) -> Tensor:  # one size for each token
        sizes = torch.logspace(-2, 4, 7, device="cpu").repeat(BATCH).view(*shape[:-1], 1)
        return probe.random(*shape) * sizes

    make = None if is_long else extreme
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
        width, is_plain = last.input.shape[-1], agree(result, last.output) and all(agree(s.input, x) for s in first)
        for order in permutations(first if is_plain else ()):
            parts = torch.cat([each.output for each in order] or [x[..., :0]], -1).split(width, -1)
            if [part.shape[-1] for part in parts] not in ([width], [width, width]):
                break
            for name, activation in _ACTIVATIONS.items():
                if agree(last.input, activation(parts[0]) * (parts[1] if len(parts) > 1 else 1), 2e-5):
                    return Mlp(tuple(each.name for each in order), name, last.name)
    raise Unverified("it is not a known kind of MLP")
