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
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.samples import Inputs
from ..structure.nested import agree, leaves, map_leaves
from .placement import for_compute, on_device
from .store import Store, Stored


class Step(NamedTuple):
    block: str
    call: int  # a model may call one block several times


@dataclass(frozen=True)
class Output:
    """The `leaf`-th tensor that a step returned."""

    step: Step
    leaf: int


Calls = dict[Step, Any]  # one batch's (args, kwargs), with a Stored or an Output for each tensor
Stream = list[dict[Output, Stored]]  # for each batch, the outputs that are still needed


class _Interrupt(Exception):
    pass


class _CannotSkip(Exception):
    pass


@contextmanager
def _intercepted(blocks: Mapping[str, nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    own = {name: vars(block).get("forward") for name, block in blocks.items()}
    for name, block in blocks.items():
        vars(block)["forward"] = wraps(block.forward)(partial(handler, name, block.forward))
    try:
        yield
    finally:
        for name, block in blocks.items():
            del vars(block)["forward"]
            vars(block).update({"forward": own[name]} if own[name] else {})


def _run_block(forward: Callable[..., Any], call: Any) -> Any:
    torch.default_generator.manual_seed(0)  # a few blocks draw random numbers even in eval mode
    return forward(*call[0], **call[1])


class Replay:
    def __init__(
        self, model: Any, blocks: Mapping[str, nn.Module], batches: list[Inputs], store: Store, device: torch.device
    ) -> None:
        self.model, self.blocks, self.store, self.device, self.dtype = model, blocks, store, device, model.dtype
        self.expected: dict[Step, Any] = {}  # what each block returned for the first batch, in the full pass
        self.calls = [self._record(batches[0], skip=False, keep_outputs=True)]
        skip = len(batches) > 1 and self._blocks_can_be_skipped(batches[0])
        for batch in batches[1:]:
            try:
                self.calls.append(self._record(batch, skip))
            except _CannotSkip:
                self.calls.append(self._record(batch, skip=False))
        order: TopologicalSorter[Step] = TopologicalSorter()
        for calls in self.calls:
            for step in calls:
                order.add(step)
            for before, step in pairwise(calls):
                order.add(step, before)
        self.steps = list(order.static_order())
        position = {step: i for i, step in enumerate(self.steps)}
        uses = ((position[step], call) for calls in self.calls for step, call in calls.items())
        self.last_use = {
            output: i for i, call in sorted(uses, key=lambda use: use[0]) for output in leaves(call, Output)
        }

    def _blocks_can_be_skipped(self, probe: Inputs) -> bool:
        """Usually nothing but a block's output depends on the blocks before it. The other batches can then be
        recorded without running any."""
        try:
            skipped = self._record(probe, skip=True)
        except _CannotSkip:
            return False
        ours, theirs = (list(calls.items()) for calls in (skipped, self.calls[0]))
        if [step for step, _ in ours] != [step for step, _ in theirs] or leaves(ours, Output) != leaves(theirs, Output):
            return False
        mine, real = leaves(ours, Stored), leaves(theirs, Stored)
        pairs = {(id(a), id(b)): (a, b) for a, b in zip(mine, real, strict=False)}.values()
        cpu = torch.device("cpu")
        return len(mine) == len(real) and all(torch.equal(a.load(cpu), b.load(cpu)) for a, b in pairs)

    def _record(self, batch: Inputs, skip: bool, keep_outputs: bool = False) -> Calls:
        calls: Calls = {}
        call_counts: Counter[str] = Counter()
        known: dict[tuple[int, int], tuple[Tensor, Stored | Output]] = {}  # holding a tensor keeps its id its own
        exact: dict[Output, Stored] = {}

        def describe(tensor: Tensor) -> Stored | Output:
            key = (id(tensor), 0 if tensor.is_inference() else tensor._version)
            if key not in known:
                known[key] = (tensor, Stored(self.store, for_compute(tensor, tensor.device)))
            return known[key][1]

        def handle(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            step = Step(name, call_counts[name])
            call_counts[name] += 1
            calls[step] = map_leaves((args, kwargs), describe)
            hidden = next(tensor for tensor in leaves((args, kwargs)) if tensor.is_floating_point())
            result = (
                self._stand_in(step, hidden)
                if skip
                else self._run_in_place(step, forward, (args, kwargs), known, exact)
            )
            if keep_outputs:
                self.expected[step] = map_leaves(result, partial(Stored, self.store))
            if not skip:
                exact.update({Output(step, i): Stored(self.store, tensor) for i, tensor in enumerate(leaves(result))})
                result = map_leaves(
                    result, lambda t: t.to(hidden.device, hidden.dtype if t.is_floating_point() else None)
                )
            for i, tensor in enumerate(leaves(result)):
                known[id(tensor), tensor._version] = (tensor, Output(step, i))
            if not keep_outputs and step == next(reversed(self.expected)):
                raise _Interrupt  # what follows the last block is not needed
            return result

        with _intercepted(self.blocks, handle), suppress(_Interrupt):
            self.model(**map_leaves(batch, torch.clone))
        return calls

    def _stand_in(self, step: Step, hidden: Tensor) -> Any:
        if len(leaves(self.expected.get(step), Stored)) != 1:
            raise _CannotSkip
        if leaves(self.expected[step], Stored)[0].shape[-1:] != hidden.shape[-1:]:
            raise _CannotSkip
        return map_leaves(self.expected[step], lambda _: torch.zeros_like(hidden), Stored)

    def _run_in_place(self, step: Step, forward: Any, call: Any, known: Any, exact: dict[Output, Stored]) -> Any:
        """Runs a block inside the model's own pass. What it writes to its arguments is handed back, as later
        blocks may read it there."""
        moved: list[tuple[Tensor, Tensor, int]] = []

        def move(tensor: Tensor) -> Tensor:
            source = known[id(tensor), 0 if tensor.is_inference() else tensor._version][1]
            copy = (exact[source] if isinstance(source, Output) else source).load(self.device)
            moved.append((tensor, copy, copy._version))
            return copy

        copied = map_leaves(call, move)
        with on_device(self.blocks[step.block], self.device, self.dtype):
            result = _run_block(forward, copied)
        for tensor, copy, version in moved:
            if copy._version != version:
                tensor.copy_(copy)
        homes = {id(copy): tensor for tensor, copy, _ in moved}

        def back(tensor: Tensor) -> Tensor:
            dtype = self.dtype if tensor.is_floating_point() else None
            return homes[id(tensor)] if id(tensor) in homes else tensor.to("cpu", dtype)

        _adopt(call, copied, back)
        return result

    def start(self) -> Stream:
        return [{} for _ in self.calls]

    def batches_of(self, step: Step) -> list[int]:
        return [i for i, calls in enumerate(self.calls) if step in calls]

    def run(self, step: Step, stream: Stream, batch: int) -> Any:
        """Calls the block, which must be on the device by now."""

        def load(leaf: Stored | Output) -> Tensor:
            return (stream[batch][leaf] if isinstance(leaf, Output) else leaf).load(self.device)

        return _run_block(self.blocks[step.block].forward, map_leaves(self.calls[batch][step], load, (Stored, Output)))

    def advance(
        self, step: Step, stream: Stream, check: bool = False, after: Callable[[int], None] | None = None
    ) -> Stream:
        """The stream past `step`. `check` compares the first batch with the model's own pass."""
        position, following = self.steps.index(step), list(stream)
        for batch in self.batches_of(step):
            result = self.run(step, stream, batch)
            if check and batch == 0 and step in self.expected:
                expected = map_leaves(self.expected.pop(step), lambda leaf: leaf.load(self.device), Stored)
                if not agree(result, expected, 1e-3):
                    raise ValueError(
                        f"Running {step.block} again with the arguments that the model gave it has another result, so "
                        "it keeps state of its own and cannot be calibrated. Use a method that needs no data."
                    )
            kept = {output: held for output, held in stream[batch].items() if self.last_use.get(output, -1) > position}
            for i, tensor in enumerate(leaves(result)):
                if i == 0 or Output(step, i) in self.last_use:
                    kept[Output(step, i)] = Stored(self.store, tensor)
            following[batch] = kept
            if after:
                after(batch)
        return following


def _adopt(original: Any, copy: Any, back: Callable[[Tensor], Tensor]) -> Any:
    """Makes `original` hold what `copy` now holds, in place at every level. A block may leave something for
    later ones in a container that it was handed, such as shared keys."""
    if original is copy:
        return original
    if isinstance(copy, Tensor) or type(original) is not type(copy):
        return map_leaves(copy, back)
    if isinstance(copy, list | tuple):
        items = [_adopt(original[i] if i < len(original) else None, item, back) for i, item in enumerate(copy)]
        if isinstance(original, list):
            original[:] = items
    elif isinstance(copy, dict):
        for key, item in copy.items():
            original[key] = _adopt(original.get(key), item, back)
    elif hasattr(copy, "__dict__"):
        _adopt(vars(original), vars(copy), back)
    else:
        return copy
    return original
