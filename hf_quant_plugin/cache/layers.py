"""One layer's keys and values, in buffers that have room to grow."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from ..kernels.cpu.program import ROW_FORMATS, KeysAndValues
from ..log import warn_once
from .packing import pack, row_bytes, unpack

_LEAST_SPARE_ROWS = 32
_EXPANDS = (
    "with kv_bits, attention that is not fused expands its cache on each step, which is slower. "
    "report(model) says why it is not fused."
)
# These only move rows about, so they run on packed rows as they are.
_ROW_METHODS = (
    "reorder_cache",
    "crop",
    "batch_repeat_interleave",
    "batch_select_indices",
    "reset",
    "offload",
    "prefetch",
)
_OWN_ATTRIBUTES = ("bits", "_buffers", "_forms", "_rows", "_unpacked_as", "_shows_packed_rows")


class Form(NamedTuple):
    """All that there is to know of some keys, or values, but their number."""

    batch: int
    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        batch, heads, _, width = tensor.shape
        return Form(batch, heads, width, tensor.dtype, tensor.device)


class GrowingLayer(DynamicLayer):
    """`grow` mixes this into the class of one of transformers' dynamic layers.

    Rows are only ever added after the last, so a view of `keys` or `values` stays as it was. Assigning to either
    gives up the buffers, and the next step copies the rows to new ones.
    """

    stock_class: ClassVar[type[DynamicLayer]]
    sliding_window: int
    cumulative_length: int

    bits: int | None = None
    _buffers: KeysAndValues | None = None  # its `begin` and `end` are of the rows in use
    _forms: tuple[Form, Form] | None = None  # of the buffers
    _rows: tuple[Any, Any] = (None, None)  # the keys and the values, if there are no buffers
    _unpacked_as: tuple[Any, Any] = (None, None)  # the width and dtype of packed rows
    _shows_packed_rows = False

    @property
    def keys(self) -> Any:
        return self._read(0)

    @keys.setter
    def keys(self, tensor: Tensor | None) -> None:
        self._assign(0, tensor)

    @property
    def values(self) -> Any:
        return self._read(1)

    @values.setter
    def values(self, tensor: Tensor | None) -> None:
        self._assign(1, tensor)

    def stored_rows(self) -> tuple[Any, Any]:
        if (buffers := self._buffers) is None:
            return self._rows
        return buffers.keys[:, :, buffers.begin : buffers.end], buffers.values[:, :, buffers.begin : buffers.end]

    def _read(self, part: int) -> Tensor | None:
        rows = self.stored_rows()[part]
        return rows if self._shows_packed_rows else self._expand(part, rows)

    def _expand(self, part: int, rows: Any) -> Any:
        is_packed = self.bits and rows is not None and rows.dtype == torch.uint8
        return unpack(rows, self.bits or 0, *self._unpacked_as[part]) if is_packed else rows

    def _assign(self, part: int, tensor: Tensor | None) -> None:
        if self.bits and tensor is not None and tensor.is_floating_point() and tensor.dim() == 4:
            self._unpacked_as = _replace(self._unpacked_as, part, (tensor.shape[3], tensor.dtype))
            tensor = pack(tensor, self.bits)
        self._rows = _replace(self.stored_rows(), part, tensor)
        self._buffers = self._forms = None

    def _count_rows(self) -> int:
        if (buffers := self._buffers) is not None:
            return buffers.end - buffers.begin
        keys = self._rows[0]
        return keys.shape[-2] if keys is not None and keys.numel() else 0

    def get_seq_length(self) -> int:
        return self.cumulative_length if self.is_sliding else self._count_rows()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        new, window, tokens = (key_states, value_states), None, key_states.shape[-2]
        is_plain = not (torch.compiler.is_compiling() or torch.is_grad_enabled())
        if is_plain and all(type(each) is Tensor and each.dim() == 4 and each.shape[2] == tokens for each in new):
            window = self.reserve((Form.of(key_states), Form.of(value_states)), tokens)
        if window is None:
            return super().update(key_states, value_states, *args, **kwargs)
        if self.bits and self._count_rows():
            warn_once(_EXPANDS)
        for buffer, rows in zip(window[:2], new, strict=True):
            buffer[:, :, window.end - tokens : window.end] = pack(rows, self.bits) if self.bits else rows
        self.commit(window, tokens)
        keys, values = (buffer[:, :, window.begin : window.end] for buffer in window[:2])
        return self._expand(0, keys), self._expand(1, values)

    # For a kernel that writes the new rows itself.

    def reserve(self, forms: tuple[Form, Form], tokens: int) -> KeysAndValues | None:
        """Returns the rows to attend to, of which the last `tokens` are still to be written.

        They are no part of the cache until `commit`. Returns None if rows of these forms do not go with those held.
        """
        buffers = self._buffers
        fits = buffers is not None and self._forms == forms and buffers.end + tokens <= buffers.capacity
        # A window that has slid past a long prompt frees it.
        if buffers is None or not fits or buffers.begin > 2 * (buffers.end - buffers.begin + _LEAST_SPARE_ROWS):
            buffers = self._reallocate(forms, tokens)
        if buffers is None:
            return None
        keys, values, row_format, capacity, begin, end = buffers
        if self.is_sliding:
            begin = max(begin, end - self.sliding_window + 1)
        return KeysAndValues(keys, values, row_format, capacity, begin, end + tokens)

    def can_commit(self, window: KeysAndValues, tokens: int) -> bool:
        """Whether the layer is still as it was when `window` was reserved."""
        buffers = self._buffers
        return buffers is not None and buffers.keys is window.keys and buffers.end + tokens == window.end

    def commit(self, window: KeysAndValues, tokens: int) -> None:
        assert self._buffers is not None and self._forms is not None
        keys, values, row_format, capacity, begin, _ = self._buffers
        if not self.is_initialized:
            self._initialize(self._forms)
        if self.is_sliding:
            self.cumulative_length += tokens
            if not getattr(self, "record_past", False):
                begin = max(begin, window.end - self.sliding_window + 1)
        self._buffers = KeysAndValues(keys, values, row_format, capacity, begin, window.end)

    def _initialize(self, forms: tuple[Form, Form]) -> None:
        """Has the stock class set what it sets on a first update. That also assigns to `keys` and `values`."""
        empty = [torch.empty(*form[:2], 0, form.width, dtype=form.dtype, device=form.device) for form in forms]
        super().update(*empty)
        self._rows, self._forms = (None, None), forms

    def _reallocate(self, forms: tuple[Form, Form], tokens: int) -> KeysAndValues | None:
        count, held = self._count_rows(), self.stored_rows()
        if any(form.dtype not in ROW_FORMATS or 0 in form[:3] for form in forms):
            return None
        if count and not all(self._holds(part, held[part], count, forms[part]) for part in (0, 1)):
            return None
        capacity = count + tokens + (max(_LEAST_SPARE_ROWS, (count + tokens) // 8) if tokens else 0)
        keys, values = (self._new_buffer(form, capacity) for form in forms)
        if count:
            keys[:, :, :count], values[:, :, :count] = held[0].detach(), held[1].detach()
        self._buffers = KeysAndValues(keys, values, ROW_FORMATS[self.bits or forms[0].dtype], capacity, 0, count)
        self._forms, self._rows = forms, (None, None)
        self._unpacked_as = (forms[0][2:4], forms[1][2:4])
        return self._buffers

    def _holds(self, part: int, rows: Tensor | None, count: int, form: Form) -> bool:
        if rows is None or rows.dim() != 4 or rows.shape[2] != count:
            return False
        width, dtype = self._unpacked_as[part] if self.bits else (rows.shape[3], rows.dtype)
        return (*rows.shape[:2], width, dtype, rows.device) == form

    def _new_buffer(self, form: Form, capacity: int) -> Tensor:
        width, dtype = (row_bytes(form.width, self.bits), torch.uint8) if self.bits else (form.width, form.dtype)
        with torch.inference_mode(False):  # or it could not be written to outside that mode
            return torch.empty(form.batch, form.heads, capacity, width, dtype=dtype, device=form.device)

    # Copies.

    def __copy__(self) -> "GrowingLayer":
        """Shares the rows, but not the room after them."""
        copied: Any = object.__new__(type(self))
        vars(copied).update(vars(self), _rows=self.stored_rows(), _buffers=None, _forms=None)
        return copied

    def __deepcopy__(self, memo: dict[int, object]) -> "GrowingLayer":
        copied: Any = copy.copy(self)
        rows = tuple(None if each is None else each.clone() for each in vars(copied).pop("_rows"))
        vars(copied).update(copy.deepcopy(vars(copied), memo), _rows=rows)
        return copied

    def __reduce_ex__(self, protocol: Any) -> tuple[object, ...]:
        """A saved cache holds transformers' own class and plain tensors, so that it opens anywhere."""
        state = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        keys, values = (None if each is None else each.clone() for each in (self.keys, self.values))
        return copy.copy, (_stock_layer(self.stock_class, {**state, "keys": keys, "values": values}),)


def _stock_layer(kind: type[DynamicLayer], attributes: dict[str, object]) -> DynamicLayer:
    layer = object.__new__(kind)
    vars(layer).update(attributes)
    return layer


def _replace(pair: tuple[Any, Any], part: int, value: object) -> tuple[Any, Any]:
    return (pair[0], value) if part else (value, pair[1])


def _on_stored_rows(stock: Callable[..., object]) -> Callable[..., object]:
    def method(self: GrowingLayer, *args: object, **kwargs: object) -> object:
        showed, self._shows_packed_rows = self._shows_packed_rows, True
        try:
            return stock(self, *args, **kwargs)
        finally:
            self._shows_packed_rows = showed

    return method


@cache
def _make_growing_class(stock: type[DynamicLayer]) -> type[GrowingLayer]:
    members = {name: _on_stored_rows(getattr(stock, name)) for name in _ROW_METHODS if hasattr(stock, name)}
    bases = (GrowingLayer,) if stock is DynamicLayer else (GrowingLayer, stock)
    return type(f"Growing{stock.__name__}", bases, {**members, "stock_class": stock, "_layer_type": None})


def grow(layer: DynamicLayer, bits: int | None) -> None:
    """Turns a stock layer into a growing one, in place and with the rows that it holds."""
    keys, values = vars(layer).pop("keys"), vars(layer).pop("values")
    layer.__class__ = _make_growing_class(type(layer))  # type: ignore[arg-type]
    assert isinstance(layer, GrowingLayer)
    layer.bits, layer.keys, layer.values = bits, keys, values
