"""Watches the tensor operations of a module's own code.

A probe compares values at a few points. That proves a formula only for code that is one smooth formula: no
clamp, no mask of its own, no arithmetic on positions, and no branch on a value. So any other operation ends
the probe, before it runs.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .calls import Unverified

_LAYOUT = frozenset(
    {"get", "size", "dim", "len", "numel", "stride", "is_contiguous", "is_floating_point"}
    | {"view", "view_as", "reshape", "transpose", "permute", "unsqueeze", "squeeze", "flatten", "unflatten"}
    | {"getitem", "split", "chunk", "unbind", "cat", "concat", "stack", "expand", "repeat", "repeat_interleave"}
    | {"to", "float", "type", "type_as", "contiguous", "clone", "dropout"}
)
LINEAR = frozenset({"add", "sub", "mul", "div", "neg"})


class Step(NamedTuple):
    name: str
    constants: tuple[float, ...]
    shapes: tuple[tuple[int, ...], ...]


class Trace(TorchFunctionMode):
    def __init__(self, allowed: Collection[str]) -> None:
        super().__init__()
        self.allowed, self.watching = allowed, True
        self.steps: list[Step] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.watching:
            self._note(func.__name__, args, kwargs)
        return func(*args, **kwargs)

    def _note(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = re.sub(r"^[ri]?(?:true)?(add|sub|mul|div|pow|matmul)$", r"\1", name.strip("_"))
        if name == "dropout" and kwargs.get("training") and kwargs.get("p"):
            raise Unverified("it applies dropout outside training")
        if name in _LAYOUT:
            return
        values = (*args, *kwargs.values())
        tensors = [value for value in values if isinstance(value, Tensor)]
        if name not in self.allowed:
            raise Unverified(f"it uses {name}")
        if name != "scaled_dot_product_attention" and not all(tensor.is_floating_point() for tensor in tensors):
            raise Unverified("it computes with positions or a mask")
        constants = tuple(float(value) for value in values if type(value) in (int, float))
        self.steps.append(Step(name, constants, tuple(tuple(tensor.shape) for tensor in tensors)))

    @contextmanager
    def paused(self) -> Iterator[None]:
        watching, self.watching = self.watching, False
        try:
            yield
        finally:
            self.watching = watching

    def constants(self) -> list[float]:
        """The positive numbers that the code computes with. A formula's constants are looked for among these."""
        return list(dict.fromkeys(value for step in self.steps for value in step.constants if value > 0))

    def factors(self) -> list[float]:
        return [1.0, *self.constants(), *(1 / value for value in self.constants())]

    def check_same(self, other: "Trace") -> None:
        if [step[:2] for step in self.steps] != [step[:2] for step in other.steps]:
            raise Unverified("it computes something else for long inputs, or in this dtype")
