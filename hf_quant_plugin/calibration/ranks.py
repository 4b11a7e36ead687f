"""Splits a calibration's samples over the ranks of torch.distributed, and adds up what they measure.

In a process that calibrates alone, these functions return what they are given, and communicate nothing.
"""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from operator import add
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..log import warn_once

T = TypeVar("T")
Number = TypeVar("Number", int, float, Tensor)

PATIENCE_SECONDS = 60.0  # how long a rank waits for the others to begin
_meetings: Counter[str] = Counter()  # how often this process has begun each job
# Whether all ranks run this calibration, and whether its batches have been split among them.
_is_together: ContextVar[bool] = ContextVar("together", default=False)
_is_split: ContextVar[bool] = ContextVar("split", default=False)


def meet(job: str) -> bool:
    """Waits for the other ranks, and returns whether every one has come with the same job.

    A collective would hang where only one rank loads the model. So they meet in the process group's store, and
    the first to write a verdict there decides for all.
    """
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    _meetings[job] += 1
    key = f"hf_quant_plugin/{hashlib.sha256(job.encode()).hexdigest()}/{_meetings[job]}"
    store = dist.distributed_c10d._get_default_store()
    everyone = store.add(f"{key}/count", 1) == dist.get_world_size()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not everyone and not store.check([key]) and time.monotonic() < deadline:
        time.sleep(0.02)
    if store.compare_set(key, "", "together" if everyone else "alone") == b"together":
        return True
    warn_once(
        f"not every rank began this calibration within {PATIENCE_SECONDS:.0f} s, so this one runs all of it. "
        "To split the samples, load the same model with the same QuantConfig on every rank."
    )
    return False


@contextmanager
def working(together: bool) -> Iterator[None]:
    """Marks one calibration. `together` is what `meet` returned for it."""
    together_token, split_token = _is_together.set(together), _is_split.set(False)
    try:
        yield
    finally:
        _is_together.reset(together_token)
        _is_split.reset(split_token)


def _gather(value: T) -> list[T]:
    if not _is_together.get():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check_same(value: object, what: str) -> None:
    """Raises on every rank unless they all have the same `value`."""
    if any(other != value for other in _gather(value)):
        raise ValueError(
            f"The ranks differ in {what}. Pass all of the calibration data, in the same order, on every rank; "
            "it is split for you. Or calibrate before torch.distributed is initialised."
        )


def from_first_rank(value: T) -> T:
    """Returns rank 0's `value`. Use it for what each rank works out by itself, but all must share exactly."""
    if not _is_together.get():
        return value
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]


def smallest(number: int) -> int:
    return min(_gather(number))


def local_count() -> int:
    """Returns how many ranks share this machine, as torchrun tells them."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def true_on_all(condition: bool) -> bool:
    return all(_gather(condition))


def own_folder(folder: Path) -> Path:
    return folder / f"rank-{dist.get_rank()}-of-{dist.get_world_size()}" if _is_together.get() else folder


def share_batches(batches: list[T]) -> list[T]:
    """Returns this rank's batches. All keep the first, so that they probe the model alike; only rank 0 counts it."""
    if not _is_together.get():
        return batches
    if len(batches) <= dist.get_world_size():
        warn_once("there are too few calibration samples to split over the ranks, so each one runs them all.")
        return batches
    _is_split.set(True)
    return batches[:1] + batches[1 + dist.get_rank() :: dist.get_world_size()]


def counts_batch(batch: int) -> bool:
    """Whether this rank's `batch`-th batch belongs in its statistics."""
    return batch > 0 or not _is_split.get() or dist.get_rank() == 0


def add_up(tensors: Iterable[Tensor]) -> None:
    """Sums each tensor over the ranks, in place."""
    if _is_split.get():
        for tensor in tensors:
            dist.all_reduce(tensor)


def total(number: Number) -> Number:
    """Sums a number over the ranks."""
    return reduce(add, _gather(number)) if _is_split.get() else number


def add_up_gradients(parameters: Iterable[Tensor]) -> None:
    """Sums each gradient over the ranks. Adam takes no notice of their scale, so they need no averaging."""
    if not _is_split.get():
        return
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad)


def make_equal(model: nn.Module) -> None:
    """Gives every rank the parameters of rank 0. They solve the same sums, but different chips may round apart."""
    if not _is_together.get():
        return
    parameters = list(model.parameters())
    digests = [hashlib.sha256(p.detach().reshape(-1).view(torch.uint8).numpy().data).digest() for p in parameters]
    for parameter, *versions in zip(parameters, *_gather(digests), strict=True):
        if len(set(versions)) > 1:
            parameter.data = from_first_rank(parameter.data)
