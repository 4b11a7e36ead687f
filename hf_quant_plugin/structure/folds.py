"""Places to fold a scale: a module whose outputs can be divided by what its consumers' inputs are
multiplied by. Candidates come from looking, and only one that leaves the block's output alone is kept."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .blocks import watching_inputs
from .nested import agree

# Other layers may run between a producer and its consumers, such as the gate after `up_proj`.
_NEAREST_PRODUCERS = 5


@dataclass(frozen=True)
class Fold:
    producer: Any
    consumers: Sequence[Any]
    channels: Tensor  # for each of the consumers' inputs, the producer's output that it is proportional to
    offset: float = 0.0  # some norms multiply by `1 + weight`

    def shared(self, values: Tensor) -> Tensor:
        """Averages `[in]` over the inputs that come from one output, as with grouped-query attention."""
        size = int(self.channels.max()) + 1
        totals, counts = (
            v.cpu().new_zeros(size).index_add_(0, self.channels.cpu(), v.cpu()) for v in (values, values * 0 + 1)
        )
        return (totals / counts).to(values.device)[self.channels]

    def folded(self, scale: Tensor) -> dict[nn.Parameter, Tensor]:
        """The new value of each parameter."""
        weight, bias = self.producer.weight, getattr(self.producer, "bias", None)
        by_rows = weight.dim() == 2 and not isinstance(self.producer, Conv1D)
        divisor = weight.new_ones(weight.shape[0 if by_rows else -1]).index_put_((self.channels,), scale)
        values = {weight: (weight + self.offset) / (divisor[:, None] if by_rows else divisor) - self.offset}
        if isinstance(bias, nn.Parameter):
            values[bias] = bias / divisor
        for layer in self.consumers:
            values[layer.weight] = layer.weight * (scale[:, None] if isinstance(layer, Conv1D) else scale)
        return values

    def apply(self, scale: Tensor) -> dict[nn.Parameter, Tensor]:
        """Returns the values that were replaced."""
        replaced = {}
        for parameter, value in self.folded(scale).items():
            replaced[parameter], parameter.data = parameter.data, value
        return replaced


class FoldFinder:
    """Looks at one block. `run` calls it on a probe, in fp32."""

    def __init__(self, block: nn.Module, run: Callable[[], Any], shared: Collection[nn.Module]) -> None:
        self.run = run
        self.order: list[Any] = []
        self.inputs: dict[Any, Tensor] = {}
        self.first_token: dict[nn.Module, Tensor] = {}
        weighted = [m for m in block.modules() if isinstance(m._parameters.get("weight"), nn.Parameter)]
        self.movable = {module for module in weighted if module not in shared}

        def note(module: nn.Module, args: Any, output: Any) -> None:
            if module not in self.inputs and args and isinstance(args[0], Tensor):
                self.order.append(module)
                self.inputs[module] = args[0].clone()
                if isinstance(output, Tensor):  # a router gives several things, and can only be a consumer
                    self.first_token[module] = _first_token(output)

        with ExitStack() as stack:
            for module in weighted:
                stack.enter_context(module.register_forward_hook(note))
            self.expected = run()

    def find(self, consumers: Sequence[Any], producer: nn.Module | None = None) -> Fold | None:
        """The probe must reach the first consumer. It may miss others, which are then experts."""
        if consumers[0] not in self.inputs or not self.movable.issuperset(consumers):
            return None
        start = min(self.order.index(layer) for layer in consumers if layer in self.inputs)
        earlier = [module for module in self.order[:start] if module in self.first_token]
        x = self.inputs[consumers[0]]
        trial = torch.rand(x.shape[-1], generator=torch.Generator().manual_seed(0)).to(x.device) * 1.5 + 0.5
        for module in [producer] if producer is not None else reversed(earlier[-_NEAREST_PRODUCERS:]):
            for fold in self._candidates(module, consumers) if module in self.movable and module in earlier else ():
                if self.holds([(fold, fold.shared(trial))]):
                    return fold
        return None

    def _candidates(self, module: Any, consumers: Sequence[Any]) -> Iterator[Fold]:
        x, outputs = self.inputs[consumers[0]], self.first_token[module]
        straight = torch.arange(x.shape[-1], device=x.device)
        if module.weight.shape == straight.shape:
            yield from (Fold(module, consumers, straight, offset) for offset in (0.0, 1.0))
        elif isinstance(module, nn.Linear | Conv1D):
            # The first token attends to itself alone, so its values come through attention unchanged. That
            # shows which output feeds which input, however the heads are fused, interleaved or repeated.
            wanted = _first_token(x)
            distance, nearest = (wanted[:, None] - outputs).abs_().min(1)
            if distance.max() <= 1e-6 * wanted.abs().max():
                yield Fold(module, consumers, nearest)
            if len(outputs) >= len(straight):  # one part of a fused projection, or all of a plain one
                for start in sorted({len(outputs) - len(straight), 0}, reverse=True):
                    yield Fold(module, consumers, straight + start)

    def holds(self, folds: Sequence[tuple[Fold, Tensor]]) -> bool:
        """Whether each fold divides its consumers' input by its scale, and nothing else changes. A norm that
        also feeds a residual fails here, as does anything non-linear on the way. The folds share no layer."""
        before, after, scales = [], [], {fold.consumers[0]: scale for fold, scale in folds}
        with watching_inputs(scales, lambda _, x: before.append(x.clone())):
            self.run()
        replaced = {parameter: old for fold, scale in folds for parameter, old in fold.apply(scale).items()}
        try:
            with watching_inputs(scales, lambda layer, x: after.append(x * scales[layer])):
                return agree(self.run(), self.expected) and agree(after, before, 1e-3)
        finally:
            for parameter, value in replaced.items():
                parameter.data = value


def _first_token(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1])[:1].sum(0)
