"""Learns one block's rounding and ranges, towards the dense block's output."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ..methods.grid import Rounding
from ..methods.tuned import Learnable
from ..nn.layer import multiplying_with
from ..structure.nested import leaves
from . import ranks
from .replay import Output, Stream
from .visit import BlockContext, install

_CHECKS = 4  # on the held-out samples, in the course of a run
# Learning rates, before division by the root of the number of steps: for codes, and for log scales.
_CODE_RATE, _GAIN_RATE = 0.18, 0.018


def split(batches: list[int]) -> tuple[list[int], list[int]]:
    """Batches to learn from, and one in eight to check on."""
    held_out = batches[1::8]
    return [batch for batch in batches if batch not in held_out], held_out


def descend(
    rates: Iterable[tuple[list[Tensor], float]],
    loss: Callable[[int], Tensor],
    batches: list[int],
    steps: int,
    seed: str,
) -> Iterator[bool]:
    """Adam with a falling rate, on shuffled batches. Yields after each step whether it is time for a check."""
    optimiser = torch.optim.Adam(
        [{"params": p, "lr": rate / math.sqrt(steps)} for p, rate in rates], eps=1e-12, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps)
    shuffler = random.Random(seed)
    queue: list[int] = []
    for step in range(1, steps + 1):
        queue = queue or shuffler.sample(batches, len(batches))
        with torch.enable_grad():
            if (value := loss(queue.pop())).isfinite() and value.requires_grad:
                value.backward()
        ranks.add_up_gradients(p for group in optimiser.param_groups for p in group["params"])
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        yield step % math.ceil(steps / _CHECKS) == 0 or step == steps


def _product(weight: Learnable, x: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.linear(x, weight.dense(), bias)


def tune_block(visit: BlockContext, start: dict[nn.Module, Rounding], target: Stream, steps: int, seed: int) -> None:
    """Replaces the packed layers only if that lowers the loss on samples that it did not learn from."""
    training, held_out = split(visit.replay.batches_of(visit.step))
    if not ranks.on_all(bool(start and held_out)):
        return
    weights = {layer: Learnable(rounding) for layer, rounding in start.items()}

    def loss(batch: int) -> Tensor:
        wanted = target[batch][Output(visit.step, 0)].load(visit.replay.device)
        found = leaves(visit.replay.run(visit.step, visit.quantized, batch))[0]
        # Relative to each token's size, as the next norm will see it; or a few huge tokens would be all that counts.
        return ((found - wanted).square().sum(-1) / wanted.square().sum(-1).clamp(min=1e-20)).mean()

    rates = [
        ([w.codes for w in weights.values()], _CODE_RATE),
        ([w.log_gain for w in weights.values()], _GAIN_RATE),
    ]
    best = None
    with multiplying_with({layer: partial(_product, weight) for layer, weight in weights.items()}):
        least = ranks.total(sum(loss(batch).item() for batch in held_out))
        for check in descend(rates, loss, training, steps, f"{seed} {visit.step}"):
            for weight in weights.values():
                weight.keep_in_range()
            if check and (found := ranks.total(sum(loss(batch).item() for batch in held_out))) < least:
                least, best = found, {layer: weight.rounding().packed() for layer, weight in weights.items()}
    for layer, packed in (best or {}).items():
        install(layer, packed)
