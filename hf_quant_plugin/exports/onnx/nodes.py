"""The nodes that multiply by a packed weight, or look up its rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from .blocks import Blocks

CONTRIB = "com.microsoft"


@dataclass(frozen=True)
class Nodes:
    """Records nodes on `tape`. `store(name, tensor)` gives an initializer, the same one for the same name."""

    tape: Any
    store: Callable[[str, Tensor], ir.Value]
    name: str
    weight: Blocks

    def _op(self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        return self.tape.op(op_type, inputs, attributes, domain=domain)

    def _ints(self, *values: int) -> ir.Value:
        return self._op("Constant", value_ints=values)

    def _tensor(self, field: str) -> ir.Value:
        return self.store(f"{self.name}.{field}", getattr(self.weight, field))

    def _contrib(self, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        w = self.weight
        grid = [self._tensor(field) for field in ("scales", "zero_points") if getattr(w, field) is not None]
        return self._op(op_type, *inputs, *grid, domain=CONTRIB, bits=w.bits, block_size=w.block_size, **attributes)

    def _scaled(self, x: ir.Value) -> ir.Value:
        return x if (self.weight.input_scale == 1).all() else self._op("Mul", x, self._tensor("input_scale"))

    def _in_groups(self, x: ir.Value, rank: int, groups: int) -> ir.Value:
        return self._op("Reshape", x, self._ints(*[0] * (rank - 1), groups, len(self.weight.inputs) // groups))

    def multiply(self, x: ir.Value, rank: int) -> ir.Value:
        w = self.weight
        if not torch.equal(w.inputs, torch.arange(len(w.columns))):
            x = self._op("Gather", x, self._tensor("inputs"), axis=-1)
        x = self._scaled(x)
        y = self._contrib("MatMulNBits", x, self._tensor("qweight"), K=len(w.inputs), N=len(w.qweight))
        if w.offsets is None:
            return y
        sums = self._op("ReduceSum", self._in_groups(x, rank, len(w.offsets)), self._ints(-1), keepdims=0)
        return self._op("Add", y, self._op("MatMul", sums, self._tensor("offsets")))

    def look_up(self, ids: ir.Value, rank: int) -> ir.Value:
        w = self.weight
        # Gather rejects an id outside the table, for which GatherBlockQuantized would give zeros.
        ids = self._op("Gather", self.store(f"{self.name}.ids", torch.arange(len(w.qweight), dtype=torch.int32)), ids)
        table = self._op("Flatten", self._tensor("qweight"))  # a tied head shares the initializer
        rows = self._contrib("GatherBlockQuantized", table, ids)
        if w.offsets is not None:
            offsets = self._op("Gather", self._op("Transpose", self._tensor("offsets")), ids)
            grouped = self._in_groups(rows, rank + 1, len(w.offsets))
            grouped = self._op("Add", grouped, self._op("Unsqueeze", offsets, self._ints(-1)))
            rows = self._op("Reshape", grouped, self._ints(*[0] * rank, len(w.inputs)))
        elif len(w.inputs) % w.block_size:
            rows = self._op("Slice", rows, self._ints(0), self._ints(len(w.inputs)), self._ints(-1))
        rows = self._scaled(rows)
        if torch.equal(w.columns, torch.arange(len(w.inputs))):
            return rows
        return self._op("Gather", rows, self._tensor("columns"), axis=-1)
