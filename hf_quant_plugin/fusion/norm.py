"""Recognises a norm."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from ..kernels.cpu import fused
from ..structure.nested import agree
from .calls import Call, Unverified
from .probe import BATCH, Conditions, Probe
from .trace import LINEAR

_ALLOWED = LINEAR | {"pow", "square", "mean", "sqrt", "rsqrt", "layer_norm", "rms_norm"}


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x^2) + eps) * (offset + weight) + bias`, with the mean of x taken off first if `centre`."""

    name: str
    weight: str | None
    bias: str | None
    width: int
    eps: float
    offset: float
    centre: bool

    def bind(self, parent: nn.Module) -> fused.Norm:
        parameters = parent.get_submodule(self.name)._parameters
        return fused.Norm(parameters, self.weight, self.bias, self.width, self.eps, self.offset, self.centre)

    def expected(self, norm: nn.Module, x: Tensor) -> Tensor:
        x = x - x.mean(-1, keepdim=True) if self.centre else x
        x = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        x = x * (self.offset + getattr(norm, self.weight)) if self.weight else x
        return x + getattr(norm, self.bias) if self.bias else x


def find_norm(parent: nn.Module, name: str, width: int, conditions: Conditions) -> Norm:
    module = parent.get_submodule(name)
    tensors = dict(module.named_parameters())
    if len(tensors) > 2 or any("." in each or tensor.shape != (width,) for each, tensor in tensors.items()):
        raise Unverified(f"{name} is not a known kind of norm")
    short, long = (Probe(_ALLOWED, conditions, is_long) for is_long in (False, True))
    # From where eps is all that counts to where it is nothing.
    x = (short.random(BATCH, 4, width) + 1) * torch.tensor([[1e-5], [1e-3], [1.0], [1e4]], device="cpu")
    copied = short.copy(module, {})
    found = short.run(copied, Call({"x": x}, 1, {"x": "hidden"}))
    long.run(long.copy(module, {}), Call({"x": long.random(BATCH, 1 << 20, width)}, 1, {"x": "hidden"}))
    short.trace.check_same(long.trace)
    weight, bias, *_ = *tensors, None, None
    for eps, offset, centre in product(sorted(short.trace.constants()), (0.0, 1.0), (False, True)):
        norm = Norm(name, weight, bias, width, eps, offset, centre)
        if agree(found, norm.expected(copied, x)):
            return norm
    raise Unverified(f"{name} is not a known kind of norm")


def scramble(name: str, x: Tensor) -> Tensor:
    """Stands in for the norm called `name`: a function of the last dimension that commutes with nothing."""
    if x.is_meta:
        return torch.empty_like(x)
    generator = torch.Generator().manual_seed(int.from_bytes(name.encode(), "little") % 1_000_003)
    return (x.roll(1, -1) + torch.randn(x.shape[-1], generator=generator, device="cpu")).sin() * 2
