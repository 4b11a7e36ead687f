"""Runs a list of steps in one native call."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import cpu
from .steps import Step

# As `hq_row_format` in csrc/attention.h: a dtype, or the bits of a packed row.
ROW_FORMATS: dict[torch.dtype | int, int] = {**cpu.DTYPE_CODES, 8: 3, 4: 4}  # type: ignore[dict-item]
_WHOLE, _PROJECT, _FROM_QUERY, _FROM_RESULT = range(4)


class KeysAndValues(NamedTuple):
    """Two contiguous tensors of `[batch, key_heads, capacity, row]`, whose rows from `begin` to `end` are attended to.

    A step that projects keys and values writes them over the last of those rows.
    """

    keys: Tensor
    values: Tensor
    row_format: int
    capacity: int
    begin: int
    end: int

    @staticmethod
    def of(keys: Tensor, values: Tensor) -> "KeysAndValues":
        """Describes two plain tensors of `[batch, key_heads, tokens, head_dim]`."""
        if keys.dtype not in ROW_FORMATS or (keys.dtype, keys.shape) != (values.dtype, values.shape):
            raise ValueError("the keys and values are not two tensors of one shape, in fp32, fp16 or bf16")
        count = keys.shape[2]
        return KeysAndValues(keys.contiguous(), values.contiguous(), ROW_FORMATS[keys.dtype], count, 0, count)


Tables = tuple[Tensor, Tensor, int]
Mask = tuple[Tensor, bool, int, int, int, int]
# The rotary tables, the mask, the position bias and the cache of one attention step.
AttentionInputs = tuple[Tables | None, Mask | None, Mask | None, KeysAndValues | None]


def describe_tables(cos: Tensor, sin: Tensor) -> Tables:
    """Takes two tensors of `[batch or 1, tokens, rotary_dim]`."""
    return cos.contiguous(), sin.contiguous(), cos.shape[0]


def describe_mask(mask: Tensor | None) -> Mask | None:
    """Takes a mask or a bias that broadcasts to `[batch, heads, tokens, keys]`, or has more columns than that."""
    if mask is None:
        return None
    if not mask.is_contiguous():  # a dimension that was expanded is not worth a copy
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])].contiguous()
    batch, heads, rows, columns = mask.shape
    return mask, mask.dtype == torch.bool, batch, heads, rows, columns


class Program:
    """Steps that are bound to a native object at their first run, and again whenever one of their tensors has moved.

    Hidden states are `[batch, tokens, width]`. Each method raises `ValueError`, before it has written anything, for a
    tensor that the kernel cannot take.
    """

    def __init__(self, steps: Iterable[Step]) -> None:
        self.steps = tuple(steps)
        self._native: object = None

    def bind(self) -> None:
        """Checks the steps' own tensors now, if they have not been bound yet."""
        if self._native is None:
            self._native = cpu._C.bind(self.steps)

    def run(self, x: Tensor, y: Tensor, inputs: tuple[AttentionInputs, ...] = ()) -> Tensor:
        """Fills `y` with the output of each block in turn, and returns it. `inputs` are for the attention steps."""
        self._call(inputs, x, y, _WHOLE, None)
        return y

    # A program of one attention step can run in parts. `query` is fp32, of `[batch, tokens, heads * head_dim]`.

    def project(self, x: Tensor, inputs: AttentionInputs, query: Tensor | None) -> None:
        """Fills `query`, and the keys and values in `inputs`."""
        self._call((inputs,), x, None, _PROJECT, query)

    def finish_from_query(self, x: Tensor, y: Tensor, inputs: AttentionInputs, query: Tensor) -> None:
        """Attends, which overwrites `query`, and fills `y`."""
        self._call((inputs,), x, y, _FROM_QUERY, query)

    def finish_from_result(self, x: Tensor, y: Tensor, attended: Tensor) -> None:
        self._call(((None, None, None, None),), x, y, _FROM_RESULT, attended.contiguous())

    def _call(
        self, inputs: tuple[AttentionInputs, ...], x: Tensor, y: Tensor | None, phase: int, query: Tensor | None
    ) -> None:
        batch, tokens, _ = x.shape
        arguments = (inputs, x.contiguous(), y, batch, tokens, phase, query)
        while self._native is None or not cpu._C.run(cpu.isa, torch.get_num_threads(), self._native, *arguments):
            self._native = cpu._C.bind(self.steps)
