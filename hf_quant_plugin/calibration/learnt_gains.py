"""The factors that distillation learns for one packed layer. Its codes stay as they are."""

from typing import Any, Protocol

import torch
from torch import Tensor

from ..kernels import ops
from ..kernels.differentiation import LinearMap
from ..kernels.resident import ResidentWeight
from ..methods.gains import gain_like, inputs_per_gain, with_gain
from ..methods.grid import storable_scale
from ..nn.layer import QuantLayer
from ..tensor.groups import per_input, sum_groups
from ..tensor.rotation import rotate
from ..tensor.scheme import TRELLIS
from ..tensor.weight import QuantWeight


class Gains(Protocol):
    logs: list[Tensor]  # what is learnt
    rate: float  # its learning rate, before division by the square root of the number of steps

    def multiply(self, x: Tensor) -> Tensor:
        """Returns the product with the weight as the gains change it."""

    def apply(self, weight: QuantWeight, gains: list[Tensor]) -> QuantWeight:
        """Takes the exponentials of `logs`."""


class _ScaledProduct(torch.autograd.Function):
    """`x @ weight.T`, with each `run` of inputs times `exp(log_gain)`. It keeps no dense weight for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, log_gain: Tensor, weight: ResidentWeight, run: int) -> Tensor:
        ctx.save_for_backward(x, log_gain)
        ctx.weight, ctx.run = weight, run
        return x @ _dequantize_scaled(weight, log_gain, run).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, log_gain = ctx.saved_tensors
        weight = ctx.weight
        dense = _dequantize_scaled(weight, log_gain, ctx.run)
        weight_grad = grad.reshape(-1, weight.out_features).T @ x.reshape(-1, weight.in_features)
        return grad @ dense, sum_groups(weight_grad.mul_(dense), ctx.run), None, None


def _dequantize_scaled(weight: ResidentWeight, log_gain: Tensor, run: int) -> Tensor:
    gain = per_input(log_gain.exp(), run, weight.in_features)
    return ops.dequantize(weight, torch.float32).mul_(gain)


def _zeros_like(values: Tensor) -> Tensor:
    return torch.zeros_like(values, dtype=torch.float32, requires_grad=True)


class _GroupGains:
    """One gain for each group, or for each run of groups."""

    rate = 0.008

    def __init__(self, layer: QuantLayer, weight: QuantWeight, like: Tensor) -> None:
        self.layer, self.logs = layer, [_zeros_like(like)]
        self.run = inputs_per_gain(like, weight.scale, weight.group_size)

    def multiply(self, x: Tensor) -> Tensor:
        return _ScaledProduct.apply(x, *self.logs, self.layer.resident(), self.run)

    def apply(self, weight: QuantWeight, gains: list[Tensor]) -> QuantWeight:
        return weight.with_tensors(with_gain(weight.tensors(), weight.scheme, *gains))


class _TrellisGains:
    """One gain for each input, each rotated column and each row. All act on activations, which halves the work."""

    rate = 0.003

    def __init__(self, layer: QuantLayer, weight: QuantWeight) -> None:
        tensors = weight.tensors()
        self.layer, self.input_scale = layer, tensors["input_scale"]
        self.logs = [_zeros_like(tensors[name].flatten()) for name in ("input_scale", "column_scale", "scale")]

    def multiply(self, x: Tensor) -> Tensor:
        by_input, by_column, by_row = (log.exp() for log in self.logs)
        x = rotate(rotate(x * (self.input_scale * by_input)) * by_column) / self.input_scale
        w = self.layer.resident()
        y = LinearMap.apply(
            x, lambda x: ops.linear(x, w, None, True), lambda grad: ops.input_grad_op(grad, *w.op_arguments())
        )
        return y * by_row

    def apply(self, weight: QuantWeight, gains: list[Tensor]) -> QuantWeight:
        by_input, by_column, by_row = gains
        tensors = weight.tensors()
        return weight.with_tensors(
            {
                "input_scale": tensors["input_scale"] * by_input,
                "column_scale": tensors["column_scale"] * by_column,
                "scale": storable_scale(weight.scale * by_row[:, None]),
            }
        )


def make_gains(layer: QuantLayer, device: torch.device) -> Gains | None:
    """Returns gains on `device`, or None for a weight that has no scale to learn."""
    weight = layer.stored().to(device)
    if weight.codebook == TRELLIS:
        return _TrellisGains(layer, weight)
    like = gain_like(weight.tensors(), weight.scheme)
    return None if like is None else _GroupGains(layer, weight, like)
