"""One block's turn: what each calibrated method is given to work with."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import ops
from ..nn.convert import is_transposed, quantize_layer
from ..structure.blocks import watching_inputs
from ..tensor.weight import QuantWeight, Scheme
from . import ranks
from .memo import Memo
from .replay import Replay, Step, Stream

_SYMMETRIC_PART = 192


@dataclass
class BlockContext:
    replay: Replay
    step: Step
    schemes: Mapping[nn.Module, Scheme]  # the block's layers that are to be packed
    names: Mapping[nn.Module, str]
    dense: Stream  # the block's inputs in the dense model
    quantized: Stream  # and in the model as it is quantized so far
    notes: dict[str, str]  # for `report`, by layer

    @property
    def block(self) -> nn.Module:
        return self.replay.blocks[self.step.block]

    @cached_property
    def batches(self) -> list[int]:
        """Those that count towards this rank's statistics."""
        return [batch for batch in self.replay.batches_of(self.step) if ranks.counts(batch)]

    @cached_property
    def memo(self) -> Memo:
        return Memo(self.replay.store)

    def probe(self) -> Any:
        return self.replay.run(self.step, self.dense, self.replay.batches_of(self.step)[0])

    def dense_pass(
        self, layers: Iterable[nn.Module] = (), take: Callable[[nn.Module, int, Tensor], None] | None = None
    ) -> Stream:
        """Runs the dense block on every batch, and hands `take` the inputs of `layers` as `[tokens, in]`."""
        seen: dict[nn.Module, list[Tensor]] = {}

        def hand_over(batch: int) -> None:
            while seen and take:
                layer, calls = seen.popitem()
                if ranks.counts(batch):
                    take(layer, batch, torch.cat(calls))

        with watching_inputs(layers, lambda layer, x: seen.setdefault(layer, []).append(as_rows(x))):
            return self.replay.advance(self.step, self.dense, check=True, after=hand_over)


def as_rows(x: Tensor) -> Tensor:
    """A copy as `[tokens, in]`. A value that overflowed tells nothing, and would spoil every statistic."""
    return x.reshape(-1, x.shape[-1]).float().nan_to_num(0.0, 0.0, 0.0)


def matrix(layer: Any) -> Tensor:
    """A dense layer's weight as `[out, in]`."""
    return layer.weight.detach().T if is_transposed(layer) else layer.weight.detach()


def install(layer: nn.Module, weight: QuantWeight) -> None:
    packed = quantize_layer(layer, weight)
    packed.hold(ops.to_resident(weight).tensors())
    packed.quant.loading = False


class Hessian:
    """X'X over all the tokens added."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.upper, self.tokens = torch.zeros(size, size, device=device), 0

    def add(self, x: Tensor) -> None:
        self.tokens += len(x)
        for start in range(0, x.shape[1], _SYMMETRIC_PART):  # it is symmetric, so half of it will do
            end = start + _SYMMETRIC_PART
            self.upper[start:end, start:].addmm_(x[:, start:end].T, x[:, start:])

    def add_other_ranks(self) -> None:
        ranks.add_up([self.upper])
        self.tokens = ranks.total(self.tokens)

    def matrix(self) -> Tensor:
        for start in range(0, len(self.upper), _SYMMETRIC_PART):
            end = start + _SYMMETRIC_PART
            self.upper[end:, start:end] = self.upper[start:end, end:].T
        return self.upper
