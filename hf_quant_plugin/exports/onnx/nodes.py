"""Builds the ONNX nodes that multiply by a packed weight, or look up its rows."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from .blocks import Blocks

CONTRIB = "com.microsoft"


@dataclass(frozen=True)
class NodeBuilder:
    """Records the nodes of one layer on `tape`.

    `store(name, tensor)` returns an initializer, and the same one each time for the same name.
    """

    tape: ir.tape.Tape
    store: Callable[[str, Tensor], ir.Value]
    name: str
    weight: Blocks

    def _op(self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: object) -> ir.Value:
        return self.tape.op(op_type, inputs, attributes, domain=domain)

    def _ints(self, *values: int) -> ir.Value:
        return self._op("Constant", value_ints=values)

    def _initializer(self, field: str) -> ir.Value:
        return self.store(f"{self.name}.{field}", getattr(self.weight, field))

    def _quantized_op(self, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        """Adds one of ONNX Runtime's own operators, which take the scales and zero points after their other inputs."""
        weight = self.weight
        grid = [self._initializer(field) for field in ("scales", "zero_points") if getattr(weight, field) is not None]
        return self._op(
            op_type, *inputs, *grid, domain=CONTRIB, bits=weight.bits, block_size=weight.block_size, **attributes
        )

    def _apply_input_scale(self, x: ir.Value) -> ir.Value:
        return x if (self.weight.input_scale == 1).all() else self._op("Mul", x, self._initializer("input_scale"))

    def _split_into_groups(self, x: ir.Value, rank: int, groups: int) -> ir.Value:
        """`[..., columns]` -> `[..., groups, columns / groups]`. To Reshape, a size of 0 means "unchanged"."""
        return self._op("Reshape", x, self._ints(*[0] * (rank - 1), groups, len(self.weight.inputs) // groups))

    def multiply(self, x: ir.Value, rank: int) -> ir.Value:
        """`[..., in]` -> `[..., out]`. `rank` is the number of dimensions of `x`."""
        weight = self.weight
        if not torch.equal(weight.inputs, torch.arange(len(weight.columns))):
            x = self._op("Gather", x, self._initializer("inputs"), axis=-1)
        x = self._apply_input_scale(x)
        y = self._quantized_op(
            "MatMulNBits", x, self._initializer("qweight"), K=len(weight.inputs), N=len(weight.qweight)
        )
        if weight.offsets is None:
            return y
        # An offset is the same for a whole group, so it multiplies the sum of that group's inputs.
        sums = self._op("ReduceSum", self._split_into_groups(x, rank, len(weight.offsets)), self._ints(-1), keepdims=0)
        return self._op("Add", y, self._op("MatMul", sums, self._initializer("offsets")))

    def look_up(self, ids: ir.Value, rank: int) -> ir.Value:
        """`[...]` -> `[..., in]`. `rank` is the number of dimensions of `ids`."""
        weight = self.weight
        # Gather rejects an id outside the table, for which GatherBlockQuantized would give zeros.
        ids = self._op(
            "Gather", self.store(f"{self.name}.ids", torch.arange(len(weight.qweight), dtype=torch.int32)), ids
        )
        table = self._op("Flatten", self._initializer("qweight"))  # a tied head shares the initializer
        rows = self._quantized_op("GatherBlockQuantized", table, ids)
        if weight.offsets is not None:
            offsets = self._op("Gather", self._op("Transpose", self._initializer("offsets")), ids)
            grouped = self._split_into_groups(rows, rank + 1, len(weight.offsets))
            grouped = self._op("Add", grouped, self._op("Unsqueeze", offsets, self._ints(-1)))
            rows = self._op("Reshape", grouped, self._ints(*[0] * rank, len(weight.inputs)))
        elif len(weight.inputs) % weight.block_size:
            rows = self._op("Slice", rows, self._ints(0), self._ints(len(weight.inputs)), self._ints(-1))
        rows = self._apply_input_scale(rows)
        if torch.equal(weight.columns, torch.arange(len(weight.inputs))):
            return rows
        return self._op("Gather", rows, self._initializer("columns"), axis=-1)
