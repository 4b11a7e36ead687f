"""Learns one block's rounding and ranges, towards the dense block's output."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..methods.grid import Rounding
from ..methods.levels import LevelRounding
from ..methods.tuned import Learnable, make_learnable
from ..nn.layer import multiplying_with
from ..structure.nested import leaves
from . import ranks
from .block_context import BlockContext
from .layers import install
from .replay import Output, Stream

# How many times a run measures its loss on the held-out batches.
_CHECKS = 4
# Learning rates for codes and for log scales, before division by the square root of the number of steps.
_CODE_RATE = 0.18
_GAIN_RATE = 0.018


class ParameterGroup(NamedTuple):
    parameters: list[Tensor]
    rate: float


def hold_out(batches: list[int]) -> tuple[list[int], list[int]]:
    """Returns the batches to learn from, and the one in eight to check on."""
    held_out = batches[1::8]
    return [batch for batch in batches if batch not in held_out], held_out


def total_loss(loss: Callable[[int], Tensor], batches: list[int]) -> float:
    """Adds up the loss over `batches`, and over the ranks."""
    return ranks.total(sum((loss(batch).item() for batch in batches), 0.0))


def descend(
    groups: Iterable[ParameterGroup], loss: Callable[[int], Tensor], batches: list[int], steps: int, seed: str
) -> Iterator[bool]:
    """Runs Adam with a falling rate, on shuffled batches. Yields after each step whether it is time for a check."""
    options = [
        {"params": group.parameters, "lr": group.rate / math.sqrt(steps)} for group in groups if group.parameters
    ]
    optimiser = torch.optim.Adam(options, eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps)
    shuffler = random.Random(seed)
    queue: list[int] = []
    for step in range(1, steps + 1):
        queue = queue or shuffler.sample(batches, len(batches))
        with torch.enable_grad():
            value = loss(queue.pop())
            if value.isfinite() and value.requires_grad:
                value.backward()
        ranks.add_up_gradients(parameter for group in optimiser.param_groups for parameter in group["params"])
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        yield step % math.ceil(steps / _CHECKS) == 0 or step == steps


def _multiply(weight: Learnable, x: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.linear(x, weight.dense(), bias)


def tune_block(
    context: BlockContext, start: Mapping[nn.Module, Rounding | LevelRounding], target: Stream, steps: int, seed: int
) -> None:
    """Learns from GPTQ's result, `start`. The packed layers change only if the loss on held-out batches falls."""
    replay, step = context.replay, context.step
    training, held_out = hold_out(replay.batches_of(step))
    if not ranks.true_on_all(bool(start and held_out)):
        return
    weights = {layer: make_learnable(rounding) for layer, rounding in start.items()}

    def loss(batch: int) -> Tensor:
        wanted = target[batch][Output(step, 0)].load(replay.device)
        found = leaves(replay.run(step, context.quantized, batch))[0]
        # The error is relative to each token's size, as the next norm will see it. Otherwise a few huge tokens
        # would be all that counts.
        return ((found - wanted).square().sum(-1) / wanted.square().sum(-1).clamp(min=1e-20)).mean()

    groups = [
        ParameterGroup([weight.codes for weight in weights.values()], _CODE_RATE),
        ParameterGroup([weight.log_gain for weight in weights.values() if weight.log_gain.requires_grad], _GAIN_RATE),
    ]
    # Each block has an order of batches of its own. This exact text decides it, and so the result's bytes.
    block_seed = f"{seed} Step(block={step.block!r}, visit={step.call})"
    best = {}
    with multiplying_with({layer: partial(_multiply, weight) for layer, weight in weights.items()}):
        least = total_loss(loss, held_out)
        for is_check in descend(groups, loss, training, steps, block_seed):
            for weight in weights.values():
                weight.keep_in_range()
            if is_check and (found := total_loss(loss, held_out)) < least:
                least = found
                best = {layer: weight.packed() for layer, weight in weights.items()}
    for layer, packed in best.items():
        install(layer, packed)
