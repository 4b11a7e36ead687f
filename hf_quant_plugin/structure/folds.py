"""Finds where a scale can be folded into a model without changing its output.

A fold divides the outputs of one module, the producer, by a scale, and multiplies the weights of the layers that
read them, the consumers, by the same scale. Candidates come from looking, and each is verified on real inputs.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .blocks import watching_inputs
from .nested import agree
from .roles import weight_of

# Other layers may run between a producer and its consumers, such as the gate after `up_proj`.
_NEAREST_PRODUCERS = 5


@dataclass(frozen=True)
class Fold:
    producer: nn.Module
    consumers: Sequence[nn.Module]
    channels: Tensor  # for each of the consumers' inputs, the producer's output that it is proportional to
    offset: float = 0.0  # some norms multiply by `1 + weight`

    def average_shared(self, values: Tensor) -> Tensor:
        """Averages `[in]` over the inputs that come from one output, as with grouped-query attention."""
        channels, on_cpu = self.channels.cpu(), values.cpu()
        totals = on_cpu.new_zeros(int(channels.max()) + 1).index_add_(0, channels, on_cpu)
        return (totals / channels.bincount()).to(values.device)[self.channels]

    def new_values(self, scale: Tensor) -> dict[Tensor, Tensor]:
        """Returns the value that each parameter would have once `scale` is folded."""
        weight, bias = weight_of(self.producer), getattr(self.producer, "bias", None)
        outputs_are_rows = weight.dim() == 2 and not isinstance(self.producer, Conv1D)
        divisor = weight.new_ones(weight.shape[0 if outputs_are_rows else -1]).index_put_((self.channels,), scale)
        values = {weight: (weight + self.offset) / (divisor[:, None] if outputs_are_rows else divisor) - self.offset}
        if isinstance(bias, nn.Parameter):
            values[bias] = bias / divisor
        for layer in self.consumers:
            values[weight_of(layer)] = weight_of(layer) * (scale[:, None] if isinstance(layer, Conv1D) else scale)
        return values

    def apply(self, scale: Tensor) -> dict[Tensor, Tensor]:
        """Folds `scale` into the parameters, and returns the values that they had."""
        replaced = {}
        for parameter, value in self.new_values(scale).items():
            replaced[parameter] = parameter.data
            parameter.data = value
        return replaced


class FoldFinder:
    """Finds and verifies the folds of one block.

    Args:
        run: Calls the block on a small input, in fp32.
        tied: Modules whose weight is used elsewhere too, and so must not change.
    """

    def __init__(self, block: nn.Module, run: Callable[[], object], tied: Collection[nn.Module]) -> None:
        self.run = run
        self.inputs: dict[nn.Module, Tensor] = {}  # of each weighted module's first call, in the order of the calls
        self.first_token: dict[nn.Module, Tensor] = {}  # its output for the first token
        weighted = [module for module in block.modules() if isinstance(module._parameters.get("weight"), nn.Parameter)]
        self.changeable = {module for module in weighted if module not in tied}
        with ExitStack() as hooks:
            for module in weighted:
                hooks.enter_context(module.register_forward_hook(self._record_call))
            self.expected = run()

    def _record_call(self, module: nn.Module, args: tuple[object, ...], output: object) -> None:
        if module not in self.inputs and args and isinstance(args[0], Tensor):
            self.inputs[module] = args[0].clone()
            if isinstance(output, Tensor):  # a router returns several things, and can only be a consumer
                self.first_token[module] = _first_token(output)

    def find(self, consumers: Sequence[nn.Module], producer: nn.Module | None = None) -> Fold | None:
        """Returns a verified fold into `producer`, or by default into the nearest module that allows one.

        `run` must reach the first consumer. It may miss the others, which are then experts.
        """
        if consumers[0] not in self.inputs or not self.changeable.issuperset(consumers):
            return None
        order = list(self.inputs)
        start = min(order.index(layer) for layer in consumers if layer in self.inputs)
        earlier = [module for module in order[:start] if module in self.first_token]
        x = self.inputs[consumers[0]]
        trial = torch.rand(x.shape[-1], generator=torch.Generator().manual_seed(0)).to(x.device) * 1.5 + 0.5
        for module in [producer] if producer is not None else reversed(earlier[-_NEAREST_PRODUCERS:]):
            if module not in self.changeable or module not in earlier:
                continue
            for fold in self._candidates(module, consumers):
                if self.holds([(fold, fold.average_shared(trial))]):
                    return fold
        return None

    def _candidates(self, producer: nn.Module, consumers: Sequence[nn.Module]) -> Iterator[Fold]:
        x, outputs = self.inputs[consumers[0]], self.first_token[producer]
        in_order = torch.arange(x.shape[-1], device=x.device)
        if weight_of(producer).shape == in_order.shape:  # a norm
            yield from (Fold(producer, consumers, in_order, offset) for offset in (0.0, 1.0))
        elif isinstance(producer, nn.Linear | Conv1D):
            # The first token attends to itself alone, so its values come through attention unchanged. That
            # shows which output feeds which input, however the heads are fused, interleaved or repeated.
            wanted = _first_token(x)
            distance, nearest = (wanted[:, None] - outputs).abs_().min(1)
            if distance.max() <= 1e-6 * wanted.abs().max():
                yield Fold(producer, consumers, nearest)
            if len(outputs) >= len(in_order):  # the last or first part of a fused projection, or all of a plain one
                for start in sorted({len(outputs) - len(in_order), 0}, reverse=True):
                    yield Fold(producer, consumers, in_order + start)

    def holds(self, folds: Sequence[tuple[Fold, Tensor]]) -> bool:
        """Whether each fold divides its consumers' input by its scale, and leaves the block's output unchanged.

        A norm that also feeds a residual fails, as does anything non-linear on the way. The folds must share no layer.
        """
        scales = {fold.consumers[0]: scale for fold, scale in folds}
        before: list[Tensor] = []
        after: list[Tensor] = []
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
    """Returns the first row of `[..., width]`, or zeros if an expert was sent no token."""
    return values.reshape(-1, values.shape[-1])[:1].sum(0)
