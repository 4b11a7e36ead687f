"""The half of a block that routes tokens to experts. Routing is the model's own code, so the module is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.cpu import fused
from ..nn.experts import QuantExperts
from .calls import Call, Unverified
from .guard import Guard
from .probe import Conditions
from .survey import hollow


@dataclass(frozen=True)
class Mixture:
    results: int | None  # how many it returns, of which the first is its output; None where that is all

    def half(
        self, module: nn.Module, before: fused.Norm | None, after: fused.Norm | None, factor: float
    ) -> Callable[[Tensor], Tensor]:
        def run(x: Tensor) -> Tensor:
            y = module(fused.normed(x, before))
            return torch.add(x, fused.normed(y[0] if self.results else y, after), alpha=factor).to(x.dtype)

        return run


def looks_like_mixture(module: nn.Module) -> bool:
    return any(isinstance(inner, QuantExperts) for inner in module.modules())


def find_mixture(module: nn.Module, call: Call, conditions: Conditions) -> Mixture:
    if len(call.values) > 1:
        raise Unverified("its experts take more than their input")
    copied, x = hollow(module, conditions.dtype), call.get("hidden")
    guard = Guard(copied)
    with torch.random.fork_rng([]), torch.device("cpu"):
        result: Any = copied(torch.zeros(x.shape, dtype=conditions.dtype))
    if not guard.holds(copied):
        raise Unverified("its router keeps state between calls")
    output = result[0] if type(result) is tuple else result
    if type(output) is not Tensor or output.shape != x.shape:
        raise Unverified("its experts give another shape than they take")
    return Mixture(len(result) if type(result) is tuple else None)
