"""Learns every scale at once, towards the dense model's predictions (as in MLX's DWQ)."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..data.samples import Inputs
from ..kernels import ops
from ..kernels.resident import ResidentWeight
from ..methods.grid import storable_scale
from ..nn.layer import QuantLayer, multiplying_with
from ..structure.nested import leaves, map_leaves
from ..tensor.weight import per_input, sum_groups
from . import ranks
from .placement import for_compute
from .store import Store, Stored
from .tuning import descend, split

_TOP_TOKENS = 128
_GAIN_RATE = 0.008


def predict(model: Any, batch: Inputs, device: torch.device) -> tuple[Tensor, bool]:
    """Log-probabilities and True, or the model's first output and False where it predicts no classes."""
    output = model(**map_leaves(batch, lambda tensor: for_compute(tensor, device)))
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.shape[-1] > 1:
        return logits.log_softmax(-1), True
    return next(tensor for tensor in leaves(output) if tensor.is_floating_point()), False


def teacher_targets(teacher: Any, batches: list[Inputs], store: Store, device: torch.device) -> list[list[Stored]]:
    targets = []
    for batch in tqdm(batches, desc="Recording predictions"):
        values, is_distribution = predict(teacher, batch, device)
        kept = values.topk(min(_TOP_TOKENS, values.shape[-1])) if is_distribution else (values,)
        targets.append([Stored(store, tensor) for tensor in kept])
    return targets


def _divergence(found: Tensor, wanted: Tensor, tokens: Tensor | None = None) -> Tensor:
    if tokens is None:
        return (found - wanted).square().mean() / wanted.square().mean()
    # KL over the teacher's likeliest tokens, with all the others as one more.
    ours, theirs = (
        torch.cat([top, (1 - top.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()], -1).clamp(min=-100)
        for top in (found.gather(-1, tokens), wanted)
    )
    return (theirs.exp() * (theirs - ours)).sum(-1).mean()


class _ScaledProduct(torch.autograd.Function):
    """`x @ weight.T`, with each group's scale times `exp(log_gain)`. It keeps no dense weight for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, log_gain: Tensor, w: ResidentWeight) -> Tensor:
        ctx.save_for_backward(x, log_gain)
        ctx.w = w
        return x @ _dense(w, log_gain).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, log_gain), w = ctx.saved_tensors, ctx.w
        dense = _dense(w, log_gain)
        each = (grad.reshape(-1, w.out_features).T @ x.reshape(-1, w.in_features)).mul_(dense)
        return grad @ dense, sum_groups(each, w.group_size), None


def _dense(w: ResidentWeight, log_gain: Tensor) -> Tensor:
    return ops.dequantize(w, torch.float32).mul_(per_input(log_gain.exp(), w.group_size, w.in_features))


def _product(layer: QuantLayer, log_gain: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    y = _ScaledProduct.apply(x, log_gain, layer.resident())
    return y if bias is None else y + bias


def distil(
    model: nn.Module,
    layers: list[QuantLayer],
    batches: list[Inputs],
    targets: list[list[Stored]],
    steps: int,
    seed: int,
    device: torch.device,
) -> None:
    """Changes the scales only if that lowers the loss on samples that it did not learn from."""
    training, held_out = split(list(range(len(batches))))
    gains = {layer: torch.zeros_like(layer.stored().scale, dtype=torch.float32, requires_grad=True) for layer in layers}

    def loss(batch: int) -> Tensor:
        return _divergence(predict(model, batches[batch], device)[0], *(held.load(device) for held in targets[batch]))

    best = None
    with multiplying_with({layer: partial(_product, layer, gain) for layer, gain in gains.items()}):
        least = ranks.total(sum(loss(batch).item() for batch in held_out))
        checks = descend([(list(gains.values()), _GAIN_RATE)], loss, training, steps, str(seed))
        for check in tqdm(checks, total=steps, desc="Distilling scales"):
            if check and (found := ranks.total(sum(loss(batch).item() for batch in held_out))) < least:
                least, best = found, {layer: gain.detach().exp() for layer, gain in gains.items()}
    for layer, gain in (best or {}).items():
        weight = layer.stored()
        layer.store(replace(weight, scale=storable_scale(weight.scale.float() * gain)))
