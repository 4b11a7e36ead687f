"""Records the calls that a model makes to its blocks, and plays them again one block at a time.

No call is ever built here. Each tensor that a block was handed is either an earlier block's output, which
replay computes afresh, or anything else, which is kept as it was. Masks, rotary tables and whatever a later
release adds are all of the second kind, and move with the rest.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial, wraps
from graphlib import TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.samples import Inputs
from ..log import warn_once
from ..structure.finite import has_finite_output, not_finite_error
from ..structure.nested import agree, copy_back, leaves, map_leaves
from ..tensor.weight import all_finite
from . import ranks
from .placement import for_compute, on_device
from .store import Store, Stored
from .tables import holds_tables

Forward = Callable[..., object]


class Step(NamedTuple):
    """One call of one block."""

    block: str
    call: int  # from 0, as a model may call one block several times


@dataclass(frozen=True)
class Output:
    """Stands for the `leaf`-th tensor that a step returned."""

    step: Step
    leaf: int


class Arguments(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]


Calls = dict[Step, Arguments]  # one batch's calls, with a Stored or an Output in place of each tensor
Stream = list[dict[Output, Stored]]  # for each batch, the outputs that later steps still need


class _LastBlockDone(Exception):
    """Ends the model's pass, as what follows its last block is not needed."""


class _CannotSkip(Exception):
    """A block's output has a form that zeros cannot stand in for."""


@contextmanager
def intercepting(blocks: Mapping[str, nn.Module], handler: Forward) -> Iterator[None]:
    """Sends each call of a block to `handler(name, forward, *args, **kwargs)`."""
    own = {name: vars(block).get("forward") for name, block in blocks.items()}
    for name, block in blocks.items():
        vars(block)["forward"] = wraps(block.forward)(partial(handler, name, block.forward))
    try:
        yield
    finally:
        for name, block in blocks.items():
            del vars(block)["forward"]
            if own[name]:
                vars(block)["forward"] = own[name]


def _run_block(forward: Forward, arguments: Arguments) -> object:
    torch.default_generator.manual_seed(0)  # a few blocks draw random numbers even in eval mode
    return forward(*arguments.args, **arguments.kwargs)


def _identity(tensor: Tensor) -> tuple[int, int]:
    """Tells tensors apart, and a tensor from itself before a write in place."""
    return id(tensor), 0 if tensor.is_inference() else tensor._version


class _Recorder:
    """Records one pass of the model over one batch.

    Args:
        skip: Give zeros in place of each block's output, without running it.
        is_first: This is the pass that runs the model to its end, and keeps each block's output in `replay.expected`.
    """

    def __init__(self, replay: "Replay", skip: bool = False, is_first: bool = False) -> None:
        self.replay = replay
        self.skip = skip
        self.is_first = is_first
        self.calls: Calls = {}
        self.call_counts: Counter[str] = Counter()
        # What stands for each tensor that the model has handled. Holding the tensor keeps its id from being reused.
        self.known: dict[tuple[int, int], tuple[Tensor, Stored | Output]] = {}
        self.fp32_outputs: dict[Output, Stored] = {}
        self.has_overflowed = False

    def record(self, batch: Inputs) -> Calls:
        with intercepting(self.replay.blocks, self._handle_call), suppress(_LastBlockDone):
            output = self.replay.model(**map_leaves(batch, torch.clone))
            if self.is_first and self.has_overflowed:
                warn_once(
                    f"this model's activations overflow {self.replay.dtype}. Calibration runs in fp32 and is not "
                    "affected, but run the result with dtype=torch.bfloat16 or torch.float32."
                )
            elif self.is_first and not has_finite_output(output):
                raise not_finite_error("The model's output on the calibration data")
        return self.calls

    def _handle_call(self, name: str, forward: Forward, /, *args: object, **kwargs: object) -> object:
        replay, arguments = self.replay, Arguments(args, kwargs)
        step = Step(name, self.call_counts[name])
        self.call_counts[name] += 1
        self.calls[step] = map_leaves(arguments, self._describe)
        hidden = next(tensor for tensor in leaves(arguments) if tensor.is_floating_point())
        result = self._zeros_for(step, hidden) if self.skip else self._run_for_model(step, forward, arguments, hidden)
        for i, tensor in enumerate(leaves(result)):
            self.known[_identity(tensor)] = (tensor, Output(step, i))
        if not self.is_first and step == next(reversed(replay.expected), None):
            raise _LastBlockDone
        return result

    def _describe(self, tensor: Tensor) -> Stored | Output:
        key = _identity(tensor)
        if key not in self.known:
            self.known[key] = (tensor, Stored(self.replay.store, for_compute(tensor, tensor.device)))
        return self.known[key][1]

    def _zeros_for(self, step: Step, hidden: Tensor) -> object:
        expected = self.replay.expected.get(step)
        outputs = leaves(expected, Stored)
        if len(outputs) != 1 or outputs[0].shape[-1:] != hidden.shape[-1:]:
            raise _CannotSkip
        return map_leaves(expected, lambda _: torch.zeros_like(hidden), Stored)

    def _run_for_model(self, step: Step, forward: Forward, arguments: Arguments, hidden: Tensor) -> object:
        """Runs a block in fp32 and keeps its output. Returns that output in the dtype and place of `hidden`."""
        store = self.replay.store
        result = self._run_on_device(step, forward, arguments)
        for i, tensor in enumerate(leaves(result)):
            self.fp32_outputs[Output(step, i)] = Stored(store, tensor)
        for_model = map_leaves(result, lambda t: t.to(hidden.device, hidden.dtype if t.is_floating_point() else None))
        if self.is_first:
            if not _has_finite_hidden_state(result):
                raise not_finite_error(f"The output of {step.block}")
            self.has_overflowed |= not _has_finite_hidden_state(for_model)
            self.replay.expected[step] = map_leaves(result, partial(Stored, store))
        return for_model

    def _run_on_device(self, step: Step, forward: Forward, arguments: Arguments) -> object:
        """Runs a block on fp32 copies of its arguments.

        What it writes to them is copied back to the model's own, as later blocks may read it there.
        """
        replay = self.replay
        moved: list[tuple[Tensor, Tensor, int]] = []

        def move(tensor: Tensor) -> Tensor:
            source = self._describe(tensor)
            copy = (self.fp32_outputs[source] if isinstance(source, Output) else source).load(replay.device)
            moved.append((tensor, copy, copy._version))
            return copy

        copied = map_leaves(arguments, move)
        with on_device(replay.blocks[step.block], replay.device, replay.dtype):
            result = _run_block(forward, copied)
        for tensor, copy, version in moved:
            if copy._version != version:
                tensor.copy_(copy)
        originals = {id(copy): tensor for tensor, copy, _ in moved}

        def move_back(tensor: Tensor) -> Tensor:
            if id(tensor) in originals:
                return originals[id(tensor)]
            return tensor.to("cpu", replay.dtype if tensor.is_floating_point() else None)

        copy_back(arguments, copied, move_back)
        return result


def _has_finite_hidden_state(result: object) -> bool:
    """Looks at a block's first output alone. The others may be masks or biases that hold -inf."""
    return all(all_finite(tensor) for tensor in leaves(result)[:1])


def _longest_row(batch: Inputs) -> int:
    return max((tensor[0].numel() for tensor in leaves(batch) if tensor.dim() and len(tensor)), default=0)


class Replay:
    """The constructor records every batch. `advance` then takes a stream of activations through one step."""

    def __init__(
        self,
        model: PreTrainedModel,
        blocks: Mapping[str, nn.Module],
        batches: list[Inputs],
        store: Store,
        device: torch.device,
    ) -> None:
        self.model = model
        self.blocks = blocks
        self.store = store
        self.device = device
        self.dtype = model.dtype
        self.expected: dict[Step, object] = {}  # what each step returned for the first batch, in the model's own pass
        self._grow_tables(batches)
        self.calls = [_Recorder(self, is_first=True).record(batches[0])]
        skip = len(batches) > 1 and self._can_skip_blocks(batches[0])
        for batch in batches[1:]:
            try:
                self.calls.append(_Recorder(self, skip).record(batch))
            except _CannotSkip:
                self.calls.append(_Recorder(self).record(batch))
        self.steps = _order_steps(self.calls)
        # For each output, the position of the last step that reads it.
        self.last_use = {
            output: position
            for position, step in enumerate(self.steps)
            for calls in self.calls
            for output in leaves(calls.get(step), Output)
        }

    def _grow_tables(self, batches: list[Inputs]) -> None:
        """Runs the longest batch first, so that no block's tables change between its recording and its replay."""
        longest = max(batches, key=_longest_row)
        if longest is not batches[0] and any(map(holds_tables, self.blocks.values())):
            _Recorder(self).record(longest)

    def _can_skip_blocks(self, probe: Inputs) -> bool:
        """Whether the probe's calls are the same when no block runs, so that other batches can be recorded that way.

        That is usual, as only the hidden state depends on the blocks before.
        """
        try:
            skipped = list(_Recorder(self, skip=True).record(probe).items())
        except _CannotSkip:
            return False
        real = list(self.calls[0].items())
        if [step for step, _ in skipped] != list(self.calls[0]) or leaves(skipped, Output) != leaves(real, Output):
            return False
        ours, theirs = leaves(skipped, Stored), leaves(real, Stored)
        if len(ours) != len(theirs):
            return False
        cpu = torch.device("cpu")
        distinct_pairs = set(zip(ours, theirs, strict=True))  # most blocks are handed the same mask
        return all(torch.equal(a.load(cpu), b.load(cpu)) for a, b in distinct_pairs)

    def start(self) -> Stream:
        """Returns the stream before the first step."""
        return [{} for _ in self.calls]

    def batches_of(self, step: Step) -> list[int]:
        """Returns the numbers of the batches that reach `step`."""
        return [i for i, calls in enumerate(self.calls) if step in calls]

    def run(self, step: Step, stream: Stream, batch: int) -> object:
        """Calls the block on one batch. It must be on the device by now."""

        def load(leaf: Stored | Output) -> Tensor:
            return (stream[batch][leaf] if isinstance(leaf, Output) else leaf).load(self.device)

        return _run_block(self.blocks[step.block].forward, map_leaves(self.calls[batch][step], load, (Stored, Output)))

    def advance(
        self, step: Step, stream: Stream, check: bool = False, after: Callable[[int], None] | None = None
    ) -> Stream:
        """Runs `step` on every batch that reaches it, and returns the stream after it.

        Args:
            check: Compare the first batch's result with that of the model's own pass.
            after: Called with the number of each batch, once it has run.
        """
        position, following, is_finite = self.steps.index(step), list(stream), True
        for batch in self.batches_of(step):
            result = self.run(step, stream, batch)
            if not (is_finite := _has_finite_hidden_state(result)):
                break
            if check and batch == 0 and step in self.expected:
                self._check_repeats(step, result)
            kept = {output: held for output, held in stream[batch].items() if self.last_use.get(output, -1) > position}
            for i, tensor in enumerate(leaves(result)):
                if i == 0 or Output(step, i) in self.last_use:
                    kept[Output(step, i)] = Stored(self.store, tensor)
            following[batch] = kept
            if after:
                after(batch)
        if not ranks.true_on_all(is_finite):  # all ranks must stop, or the others would wait for this one
            raise not_finite_error(f"The output of {step.block}")
        return following

    def _check_repeats(self, step: Step, result: object) -> None:
        expected = map_leaves(self.expected.pop(step), lambda leaf: leaf.load(self.device), Stored)
        if not agree(result, expected, 1e-3):
            raise ValueError(
                f"Running {step.block} again with the arguments that the model gave it has another result, so "
                "it keeps state of its own and cannot be calibrated. Use a method that needs no data."
            )


def _order_steps(recorded: list[Calls]) -> list[Step]:
    """Returns all steps in an order that agrees with each batch's own. Not every batch need reach every step."""
    order: TopologicalSorter[Step] = TopologicalSorter()
    for calls in recorded:
        for step in calls:
            order.add(step)
        for before, step in pairwise(calls):
            order.add(step, before)
    return list(order.static_order())
