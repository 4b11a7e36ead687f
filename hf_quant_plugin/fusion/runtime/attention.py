"""Gives an attention step its keys and values.

The kernel reads and writes a growing cache in place. Any other cache is given its `update` in the middle of the step.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ...cache.layers import Form, GrowingLayer
from ...cache.packing import read_window
from ...kernels.cpu import steps
from ...kernels.cpu.program import AttentionInputs, KeysAndValues, Program, describe_mask
from ..calls import Slots
from ..formulas import attend_with_weights
from ..plan import AttentionPlan, BiasMethod, ZeroBias, step_slot
from ..templates import compile_template
from .operands import OperandReader, Operands
from .steps import bind_attention

_STOCK_UPDATE = DynamicCache.update
_EXTRAS = ("weights", "keys", "values", "bias")


class Reservation(NamedTuple):
    """Rows that the kernel is to write, and that then become part of a cache."""

    layer: GrowingLayer
    window: KeysAndValues


@lru_cache(maxsize=16)
def _forms_of(batch: int, heads: int, width: int, dtype: torch.dtype) -> tuple[Form, Form]:
    form = Form(batch, heads, width, dtype, torch.device("cpu"))
    return form, form


class BoundAttention:
    """`place` is the step's number, and `returned` names the slots that the module's result is made of."""

    def __init__(
        self,
        plan: AttentionPlan,
        module: nn.Module,
        residual: steps.Residual | None,
        place: int,
        returned: set[str],
        indices: Slots,
    ) -> None:
        self.plan, self.operands = plan, OperandReader(plan, module)
        self.is_cross = plan.arguments.memory is not None
        body = bind_attention(plan, module, steps.PROJECTS_QUERIES if self.is_cross else steps.PROJECTS_ALL)
        self.step = steps.make_step(body, residual)
        self._program = Program([self.step])
        if self.is_cross:
            self._memory = Program([steps.make_step(bind_attention(plan, module, steps.PROJECTS_KEYS_AND_VALUES))])
        self._returned = {name: step_slot(name, place) for name in _EXTRAS if step_slot(name, place) in returned}
        self.must_run_in_parts = bool(self._returned) or isinstance(plan.bias, BiasMethod)
        self._index: Any = compile_template(plan.cache.index)(indices) if plan.cache else None
        self._fill_update = compile_template(plan.cache.update) if plan.cache else None

    def check(self, x: Tensor, slots: Slots) -> None:
        """Raises `ValueError` now, and not once a cache has changed, if the step cannot run in parts."""
        self._program.bind()
        if self.is_cross:
            self._memory.bind()
            self._read_memory(x, slots)

    # In one call.

    def find_rows(
        self, x: Tensor, operands: Operands, slots: Slots
    ) -> tuple[AttentionInputs, Reservation | None] | None:
        """Returns the kernel's inputs, or None if the step must run in parts. It adds nothing to any cache."""
        plan = self.plan
        if plan.arguments.cache is None and not self.is_cross:
            self._check_columns(operands, x.shape[1])
            return (*operands, None), None
        if plan.cache is None:
            return None
        if self.is_cross:
            is_cached = slots[plan.arguments.cache or ""].is_updated.get(self._index)
            rows, reservation = self._cached_memory(x, slots) if is_cached else None, None
        else:
            reservation = self._reserve(x, x.shape[1], slots)
            rows = reservation.window if reservation else None
        if rows is None:
            return None
        if operands.mask or operands.bias:
            self._check_columns(operands, rows.end - rows.begin)
        return (*operands, rows), reservation

    def _cache(self, slots: Slots) -> Any:
        cache, part = slots[self.plan.arguments.cache or ""], self.plan.cache and self.plan.cache.part
        return getattr(cache, part) if part else cache

    def _reserve(self, x: Tensor, tokens: int, slots: Slots) -> Reservation | None:
        cache, index, layout = self._cache(slots), self._index, self.plan.layout
        if type(cache).update is not _STOCK_UPDATE or "update" in vars(cache) or type(index) is not int:
            return None
        layer = cache.layers[index] if index < len(cache.layers) else None
        if not isinstance(layer, GrowingLayer):
            return None
        window = layer.reserve(_forms_of(x.shape[0], layout.key_heads, layout.head_dim, x.dtype), tokens)
        return Reservation(layer, window) if window else None

    def _check_columns(self, operands: Operands, keys: int) -> None:
        """The original code raises here too."""
        for mask, may_be_longer in ((operands.mask, self.plan.cuts_mask), (operands.bias, False)):
            if mask and mask[-1] > keys and not (may_be_longer or self.plan.scores.is_causal):
                raise RuntimeError(f"The attention mask has {mask[-1]} columns, and there are only {keys} keys.")

    # Cross attention.

    def _read_memory(self, x: Tensor, slots: Slots) -> Tensor:
        memory = slots[self.plan.arguments.memory or ""]
        if len(memory) != len(x) or not memory.shape[1] or memory.dtype != x.dtype:
            raise ValueError("the encoder's output has another batch size or dtype than the decoder's input")
        return memory

    def _cached_memory(self, x: Tensor, slots: Slots) -> KeysAndValues:
        if reservation := self._reserve(x, 0, slots):
            return reservation.window
        layer = self._cache(slots).layers[self._index]
        return KeysAndValues.of(layer.keys, layer.values)

    def _find_memory_rows(self, x: Tensor, slots: Slots) -> KeysAndValues:
        """Projects the encoder's output, unless the cache has it already."""
        is_updated = slots[self.plan.arguments.cache or ""].is_updated if self.plan.cache else {}
        if is_updated.get(self._index):
            return self._cached_memory(x, slots)
        memory = self._read_memory(x, slots)
        rows = self._project(self._memory, memory, Operands(None, None, None), None, slots)
        is_updated[self._index] = True
        return rows if isinstance(rows, KeysAndValues) else KeysAndValues.of(*rows)

    # In parts.

    def run_in_parts(self, x: Tensor, y: Tensor, operands: Operands, slots: Slots) -> None:
        layout = self.plan.layout
        query = x.new_empty((*x.shape[:2], layout.heads * layout.head_dim), dtype=torch.float32)
        rows: KeysAndValues | tuple[Tensor, Tensor]
        if self.is_cross:
            rows = self._find_memory_rows(x, slots)
            self._program.project(x, (None, None, None, rows), query)
        else:
            rows = self._project(self._program, x, operands, query, slots)
        keys = rows.end - rows.begin if isinstance(rows, KeysAndValues) else rows[0].shape[2]
        extras: Slots = {}
        if isinstance(self.plan.bias, BiasMethod):
            extras["bias"] = self.operands.compute_bias(slots["<self>"], keys, slots)
            operands = operands._replace(bias=describe_mask(extras["bias"]))
        elif isinstance(self.plan.bias, ZeroBias):
            extras["bias"] = x.new_zeros(1, layout.heads, x.shape[1], keys)
        self._check_columns(operands, keys)
        if "weights" in self._returned or not self._attend_natively(x, y, operands, query, rows):
            extras["weights"] = self._attend_in_torch(x, y, operands, query, rows)
        if "keys" in self._returned or "values" in self._returned:
            extras["keys"], extras["values"] = self._as_tensors(rows, x.dtype)
        slots.update({slot: extras[name] for name, slot in self._returned.items()})

    def _project(
        self, program: Program, x: Tensor, operands: Operands, query: Tensor | None, slots: Slots
    ) -> KeysAndValues | tuple[Tensor, Tensor]:
        """Adds the keys and values of `x` to the cache, and returns all those to attend to."""
        plan, (batch, tokens, _) = self.plan, x.shape
        if reservation := self._reserve(x, tokens, slots) if plan.cache else None:
            program.project(x, (operands.tables, None, None, reservation.window), query)
            reservation.layer.commit(reservation.window, tokens)
            return reservation.window
        key, value = (x.new_empty((batch, plan.layout.key_heads, tokens, plan.layout.head_dim)) for _ in range(2))
        program.project(x, (operands.tables, None, None, KeysAndValues.of(key, value)), query)
        if self._fill_update:
            args, kwargs = self._fill_update({**slots, "<key>": key, "<value>": value})
            return self._cache(slots).update(*args, **kwargs)
        if plan.arguments.cache:
            past_keys, past_values = slots[plan.arguments.cache]
            return torch.cat([past_keys, key], 2), torch.cat([past_values, value], 2)
        return key, value

    def _attend_natively(
        self, x: Tensor, y: Tensor, operands: Operands, query: Tensor, rows: KeysAndValues | tuple[Tensor, Tensor]
    ) -> bool:
        try:
            window = rows if isinstance(rows, KeysAndValues) else KeysAndValues.of(*rows)
            self._program.finish_from_query(x, y, (*operands, window), query)
        except ValueError:  # such as a mask that broadcasts over the keys, or a cache that returns fp64
            return False
        return True

    def _attend_in_torch(
        self, x: Tensor, y: Tensor, operands: Operands, query: Tensor, rows: KeysAndValues | tuple[Tensor, Tensor]
    ) -> Tensor:
        """Returns the attention weights."""
        scores, heads = self.plan.scores, query.unflatten(-1, (self.plan.layout.heads, -1)).transpose(1, 2)
        mask, bias = (each[0] if each else None for each in (operands.mask, operands.bias))
        attended, weights = attend_with_weights(heads, *self._as_tensors(rows, x.dtype), mask, bias, scores)
        self._program.finish_from_result(x, y, attended)
        return weights.to(x.dtype)

    def _as_tensors(self, rows: KeysAndValues | tuple[Tensor, Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return read_window(rows, self.plan.layout.head_dim, dtype) if isinstance(rows, KeysAndValues) else rows
