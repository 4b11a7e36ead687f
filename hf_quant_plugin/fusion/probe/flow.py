"""Follows the hidden states through a run, and cuts it into sections with the norms and the sums between them."""

from typing import NamedTuple

from torch import Tensor

from ...structure.nested import agree
from .module_run import ModuleRun, Section
from .run import StubCall


class Half(NamedTuple):
    """`post(x + factor * after(section(before(x))))`."""

    section: Section
    before: StubCall | None
    after: StubCall | None
    factor: float
    post: StubCall | None

    def outline(self) -> tuple[object, ...]:
        """What must be the same in each run."""
        norms = (each and each.name for each in (self.before, self.after, self.post))
        return self.section.calls[-1].name, self.factor, *norms


def main_output(result: object) -> object:
    return result[0] if isinstance(result, tuple | list) and result else result


def _is_same(found: object, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Some code folds the batch into the tokens on the way."""
    fits = type(found) is Tensor and found.shape[-1:] == expected.shape[-1:] and found.numel() == expected.numel()
    return type(found) is Tensor and fits and agree(found.reshape(expected.shape), expected, tolerance)


def find_section(run: ModuleRun, begin: int, x: Tensor) -> Section | None:
    """A section is a mixture; or layers that take `x` or the encoder's output, up to the first that takes neither."""
    memory, takes_x = run.call.get("memory"), False
    for end, call in enumerate(run.probe.stub_calls[begin:], begin + 1):
        kind = run.kinds.get(call.name)
        if kind == "mixture":
            return Section(run, begin, end) if end == begin + 1 and _is_same(call.input, x) else None
        if kind != "linear" or (memory is not None and _is_same(call.input, memory)):
            continue
        if not _is_same(call.input, x):
            return Section(run, begin, end) if takes_x else None
        takes_x = True
    return None


def _norm_of(run: ModuleRun, place: int, x: Tensor) -> StubCall | None:
    """Returns the call at `place`, if it is a norm of `x`."""
    calls = run.probe.stub_calls[place : place + 1]
    return calls[0] if calls and run.kinds.get(calls[0].name) == "norm" and _is_same(calls[0].input, x, 1e-5) else None


def find_halves(run: ModuleRun, place: int, x: Tensor) -> list[Half] | None:
    """Explains the calls from `place` on, and the block's output, as residual connections that start from `x`."""
    if place == len(run.probe.stub_calls):
        return [] if _is_same(main_output(run.result), x, 1e-5) else None
    before = _norm_of(run, place, x)
    section = find_section(run, place + bool(before), before.output if before else x)
    value = main_output(section.calls[-1].output) if section else None
    if not section or not isinstance(value, Tensor) or value.numel() != x.numel():
        return None
    after = _norm_of(run, section.end, value)
    value, place = (after.output if after else value).reshape(x.shape), section.end + bool(after)
    for factor in run.probe.trace.factors():
        total = x + factor * value
        # A norm of the sum belongs to the next half, unless that half adds the norm's output and not the sum.
        if (rest := find_halves(run, place, total)) is not None:
            return [Half(section, before, after, factor, None), *rest]
        post = _norm_of(run, place, total)
        if post and (rest := find_halves(run, place + 1, post.output.reshape(x.shape))) is not None:
            return [Half(section, before, after, factor, post), *rest]
    return None
