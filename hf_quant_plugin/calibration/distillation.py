"""Learns every scale at once, towards the dense model's predictions (as in MLX's DWQ)."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..data.samples import Inputs
from ..nn.layer import QuantLayer, multiplying_with
from ..structure.finite import not_finite_error
from . import ranks
from .learnt_gains import Gains, make_gains
from .stand_in import predict
from .store import Store, Stored
from .tuning import ParameterGroup, descend, hold_out, total_loss

_TOP_TOKENS = 128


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


def _multiply(gains: Gains, x: Tensor, bias: Tensor | None) -> Tensor:
    return gains.multiply(x) if bias is None else gains.multiply(x) + bias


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
    gains = {layer: found for layer in layers if (found := make_gains(layer, device))}
    if not gains:
        return

    def loss(batch: int) -> Tensor:
        return _divergence(predict(model, batches[batch], device).values, targets[batch])

    best = {}
    with multiplying_with({layer: partial(_multiply, each) for layer, each in gains.items()}):
        least = total_loss(loss, held_out)
        groups = [ParameterGroup(each.logs, each.rate) for each in gains.values()]
        for is_check in tqdm(descend(groups, loss, training, steps, str(seed)), total=steps, desc="Distilling scales"):
            if is_check and (found_loss := total_loss(loss, held_out)) < least:
                least = found_loss
                best = {layer: [log.detach().exp().cpu() for log in each.logs] for layer, each in gains.items()}
    for layer, factors in best.items():
        weight = layer.stored()
        layer.store(gains[layer].apply(weight, [each.to(weight.qweight.device) for each in factors]))
