"""Learns every scale at once, towards the dense model's predictions (as in MLX's DWQ)."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..data.samples import Inputs
from ..kernels import ops
from ..kernels.resident import ResidentWeight
from ..methods.gains import gain_like, inputs_per_gain, with_gain
from ..nn.layer import QuantLayer, multiplying_with
from ..structure.finite import not_finite_error
from ..tensor.groups import per_input, sum_groups
from . import ranks
from .stand_in import predict
from .store import Store, Stored
from .tuning import ParameterGroup, descend, hold_out, total_loss

_TOP_TOKENS = 128
_GAIN_RATE = 0.008


class Target(NamedTuple):
    """What the teacher gave for one batch."""

    values: Stored  # the log-probabilities of `tokens`, or else its whole output
    tokens: Stored | None  # its likeliest tokens, if it predicts any


def record_targets(teacher: nn.Module, batches: list[Inputs], store: Store, device: torch.device) -> list[Target]:
    """Returns what the teacher predicts for each batch. Raises, on every rank, if any of that is not finite."""
    targets, is_finite = [], True
    for batch in tqdm(batches, desc="Recording predictions"):
        prediction = predict(teacher, batch, device)
        if not (is_finite := prediction.is_finite):
            break
        values = prediction.values
        if prediction.is_distribution:
            top = values.topk(min(_TOP_TOKENS, values.shape[-1]))
            targets.append(Target(Stored(store, top.values), Stored(store, top.indices)))
        else:
            targets.append(Target(Stored(store, values), None))
    if not ranks.true_on_all(is_finite):
        raise not_finite_error("The model's output on the calibration data")
    return targets


def _divergence(found: Tensor, target: Target) -> Tensor:
    """Returns the KL over the teacher's likeliest tokens, or the relative squared error if it predicts none."""
    wanted = target.values.load(found.device)
    if target.tokens is None:
        return (found - wanted).square().mean() / wanted.square().mean()
    ours = _with_other_tokens(found.gather(-1, target.tokens.load(found.device)))
    theirs = _with_other_tokens(wanted)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean()


def _with_other_tokens(top: Tensor) -> Tensor:
    """Appends one log-probability that stands for all the tokens outside `top`."""
    others = (1 - top.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()
    return torch.cat([top, others], -1).clamp(min=-100)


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


def _multiply(layer: QuantLayer, log_gain: Tensor, run: int, x: Tensor, bias: Tensor | None) -> Tensor:
    y = _ScaledProduct.apply(x, log_gain, layer.resident(), run)
    return y if bias is None else y + bias


def distil(
    model: nn.Module,
    layers: list[QuantLayer],
    batches: list[Inputs],
    targets: list[Target],
    steps: int,
    seed: int,
    device: torch.device,
) -> None:
    """Learns a factor for each scale of `layers`. The scales change only if the loss on held-out batches falls."""
    training, held_out = hold_out(list(range(len(batches))))
    log_gains, products = {}, {}
    for layer in layers:
        weight = layer.stored()
        if (like := gain_like(weight.tensors(), weight.scheme)) is not None:
            log_gains[layer] = torch.zeros_like(like, dtype=torch.float32, requires_grad=True)
            run = inputs_per_gain(like, weight.scale, weight.group_size)
            products[layer] = partial(_multiply, layer, log_gains[layer], run)
    if not log_gains:
        return

    def loss(batch: int) -> Tensor:
        return _divergence(predict(model, batches[batch], device).values, targets[batch])

    best = {}
    with multiplying_with(products):
        least = total_loss(loss, held_out)
        progress = descend([ParameterGroup(list(log_gains.values()), _GAIN_RATE)], loss, training, steps, str(seed))
        for is_check in tqdm(progress, total=steps, desc="Distilling scales"):
            if is_check and (found := total_loss(loss, held_out)) < least:
                least = found
                best = {layer: log_gain.detach().exp() for layer, log_gain in log_gains.items()}
    for layer, gain in best.items():
        weight = layer.stored()
        layer.store(weight.with_tensors(with_gain(weight.tensors(), weight.scheme, gain)))
