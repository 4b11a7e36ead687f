"""Watches the tensor operations of a module's own code.

A probe compares values at a few points. That proves a formula only for code that is one smooth formula: no
clamp, no mask of its own, no arithmetic on positions, and no branch on a value. So any other operation ends
the probe, before it runs.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..calls import NotFusable

SDPA = "scaled_dot_product_attention"
ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg"})
BIAS_OPERATIONS = frozenset({"arange", "ge", "where", "zeros"})
# These read a tensor's properties, or move its values without changing them.
_LAYOUT_OPERATIONS = frozenset(
    {"get", "size", "dim", "len", "numel", "stride", "is_contiguous", "is_floating_point"}
    | {"view", "view_as", "reshape", "transpose", "permute", "unsqueeze", "squeeze", "flatten", "unflatten"}
    | {"getitem", "split", "chunk", "unbind", "cat", "concat", "stack", "expand", "repeat", "repeat_interleave"}
    | {"to", "float", "type", "type_as", "contiguous", "clone", "dropout"}
)
# These choose among values, and so take masks and indices. Only the probes that allow them need them.
_SELECTIONS = frozenset({SDPA, "where", "ge", "gather", "scatter", "masked_fill", "invert", "bool"})
# Matches the reflected and in-place variants of an operator, such as `rmul` and `itruediv`.
_OPERATOR_VARIANT = re.compile(r"^[ri]?(?:true)?(add|sub|mul|div|pow|matmul)$")


class Step(NamedTuple):
    """One arithmetic operation, with its Python numbers and the shapes of its tensors."""

    name: str
    constants: tuple[float, ...]
    shapes: tuple[tuple[int, ...], ...]


def _refuse_operation(name: str) -> NoReturn:
    raise NotFusable(f"its code calls {name}, an operation that fusion does not support there")


def _without_sizes(name: str, constants: tuple[float, ...]) -> tuple[float, ...]:
    """Leaves out what may differ with the length or the dtype, of the steps that join a causal mask to a bias."""
    if name not in BIAS_OPERATIONS:
        return constants
    is_plain = {"arange": len(constants) == 1, "ge": not constants, "where": all(each < -6e4 for each in constants)}
    if not is_plain.get(name, True):
        raise NotFusable("its code does arithmetic on positions or on a boolean mask")
    return ()


class Trace(TorchFunctionMode):
    """Records the operations that run inside it, and raises `NotFusable` for any that is not allowed."""

    def __init__(self, allowed: Collection[str]) -> None:
        super().__init__()
        self.allowed = allowed
        self.is_recording = True
        self.steps: list[Step] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if self.is_recording:
            self._record(_OPERATOR_VARIANT.sub(r"\1", func.__name__.strip("_")), args, kwargs)
        # What torch does inside an operation is none of the module's code, and following it would be slow.
        profile_function = sys.getprofile()
        sys.setprofile(None)
        try:
            return func(*args, **kwargs)
        finally:
            sys.setprofile(profile_function)

    def _record(self, name: str, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        if name == "dropout" and kwargs.get("training") and kwargs.get("p"):
            raise NotFusable("it applies dropout outside training")
        if name in _LAYOUT_OPERATIONS:
            return
        if name not in self.allowed:
            _refuse_operation(name)
        values = (*args, *kwargs.values())
        tensors = [value for value in values if isinstance(value, Tensor)]
        if name not in _SELECTIONS and not all(tensor.is_floating_point() for tensor in tensors):
            raise NotFusable("its code does arithmetic on positions or on a boolean mask")
        constants = tuple(float(value) for value in values if type(value) is int or type(value) is float)
        self.steps.append(Step(name, _without_sizes(name, constants), tuple(tuple(each.shape) for each in tensors)))

    def part(self, begin: int, end: int | None) -> "Trace":
        """Returns a trace of some of the steps."""
        part = Trace(self.allowed)
        part.steps = self.steps[begin:end]
        return part

    def allow_only(self, names: Collection[str]) -> None:
        for step in self.steps:
            if step.name not in names:
                _refuse_operation(step.name)

    @contextmanager
    def pause(self) -> Iterator[None]:
        was_recording, self.is_recording = self.is_recording, False
        try:
            yield
        finally:
            self.is_recording = was_recording

    def steps_named(self, *names: str) -> list[Step]:
        return [step for step in self.steps if step.name in names]

    def constants(self) -> list[float]:
        """Returns the positive numbers that the code computed with. A formula's constants are sought among these."""
        return list(dict.fromkeys(value for step in self.steps for value in step.constants if value > 0))

    def factors(self) -> list[float]:
        """Returns the numbers by which the code may have scaled a value, whether it multiplied or divided."""
        return [1.0, *self.constants(), *(1 / value for value in self.constants())]

    def check_same_arithmetic(self, other: "Trace") -> None:
        ours, theirs = ([(step.name, step.constants) for step in trace.steps] for trace in (self, other))
        if ours != theirs:
            raise NotFusable("it computes something else for long inputs, or in this dtype")
