"""What a driver is given to calibrate one block."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from ..structure.blocks import watching_inputs
from ..tensor.scheme import Scheme
from . import ranks
from .memo import Memo
from .replay import Replay, Step, Stream
from .statistics import as_rows
from .workspace import Workspace

# Receives a layer, the number of a batch, and all that batch's inputs to the layer as `[tokens, in]`.
InputHandler = Callable[[nn.Module, int, Tensor], None]


@dataclass
class BlockContext:
    """One call of a block, with its inputs. The block is on the compute device, in fp32."""

    workspace: Workspace
    replay: Replay
    step: Step
    schemes: Mapping[nn.Module, Scheme]  # the block's layers that are to be packed
    names: Mapping[nn.Module, str]  # of every module in the model
    dense: Stream  # the block's inputs in the dense model
    quantized: Stream  # its inputs in the model as it is quantized so far

    @property
    def block(self) -> nn.Module:
        return self.replay.blocks[self.step.block]

    @property
    def file_name(self) -> str:
        """The file in `work_dir` that keeps this block's result."""
        return f"block-{self.replay.steps.index(self.step)}.safetensors"

    @cached_property
    def batches(self) -> list[int]:
        """The batches that count towards this rank's statistics."""
        return [batch for batch in self.replay.batches_of(self.step) if ranks.counts_batch(batch)]

    @cached_property
    def memo(self) -> Memo:
        return Memo(self.replay.store)

    def probe(self) -> object:
        """Runs the block on the dense inputs of its first batch, which is small."""
        return self.replay.run(self.step, self.dense, self.replay.batches_of(self.step)[0])

    def run_dense(self, layers: Iterable[nn.Module] = (), handle: InputHandler | None = None) -> Stream:
        """Runs the block on every dense batch, and returns its outputs. `handle` receives the inputs of `layers`."""
        inputs: dict[nn.Module, list[Tensor]] = {}

        def hand_over(batch: int) -> None:
            while inputs and handle:
                layer, calls = inputs.popitem()
                if ranks.counts_batch(batch):
                    handle(layer, batch, torch.cat(calls))

        with watching_inputs(layers, lambda layer, x: inputs.setdefault(layer, []).append(as_rows(x))):
            return self.replay.advance(self.step, self.dense, check=True, after=hand_over)

    def run_quantized(self) -> Stream:
        """Runs the block, once it is packed, on every quantized batch, and returns its outputs."""
        with self.memo.serving(self.schemes):
            return self.replay.advance(self.step, self.quantized)
