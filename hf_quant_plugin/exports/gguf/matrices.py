"""A model's tensors as matrices that can be read a few rows at a time, whether they are dense or packed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...compat.ties import tied_names
from ...formats.contents import Unfit
from ...formats.gguf.block_types import BlockType
from ...formats.gguf.encoders import type_of
from ...kernels import ops
from ...kernels.stacks import row_range
from ...nn.convert import DENSE_KINDS, is_transposed
from ...nn.experts import QuantExperts, each_matrix
from ...nn.layer import QuantLayer
from ...nn.packed_module import ANCHOR
from ...structure.stacks import find_stacks, stack_name
from ...tensor.weight import TENSOR_NAMES, QuantWeight, in_input_order
from ..checks import check_layer


@dataclass(frozen=True, eq=False)
class Matrix:
    """A layer's `[out, in]` weight, one expert of a stack, or any other tensor with a row for its first axis."""

    name: str  # of the model's tensor
    height: int
    width: int
    read: Callable[[Tensor], Tensor | QuantWeight]  # takes the numbers of some rows; the result is on the CPU
    form: QuantWeight | None = None  # a few packed rows or a blank, unless it stays dense
    input_order: Tensor | None = None  # as a `QuantWeight` has it; `read` leaves the columns in their stored order

    @cached_property
    def type(self) -> BlockType | None:
        """The type that holds it in a file, or None if it is dense."""
        if self.form is None:
            return None
        check_layer("gguf", self.name.removesuffix(".weight"), self.form, "linear")
        return type_of(self.form)

    def values(self, rows: Tensor) -> Tensor:
        found = self.read(rows)
        return in_input_order(found.dequantize(), self.input_order) if isinstance(found, QuantWeight) else found

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except Unfit as fault:
            raise ValueError(f"Cannot export to 'gguf' without loss: {self.name} {fault}.") from None


def list_matrices(model: PreTrainedModel, blanks: Mapping[str, QuantWeight]) -> dict[str, list[Matrix]]:
    """Returns each tensor by its name in the dense model, with a matrix for each expert. Tied names share one list.

    `blanks` has the weights that are still to be packed, by the name of their layer or stack.
    """
    found: dict[str, list[Matrix]] = {}
    shared: dict[object, list[Matrix]] = {}
    stacks = find_stacks(model)
    ties = tied_names(model) if blanks else {}  # on the meta device, tied tensors may still be apart
    for holder, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantLayer):
            name = stack_name(holder) if isinstance(module, QuantExperts) else f"{holder}.weight"
            found[name] = shared.get(id(module.quant)) or shared.setdefault(id(module.quant), _packed(name, module))
        left_out = {
            *module._non_persistent_buffers_set,
            *((*TENSOR_NAMES, ANCHOR) if isinstance(module, QuantLayer) else ()),
        }
        for leaf, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or leaf in left_out:
                continue
            name = f"{holder}.{leaf}".lstrip(".")
            names = ties.get(name, [name])
            blank = next((blanks[each] for full in names if (each := full.removesuffix(".weight")) in blanks), None)
            if name in stacks:
                parts = each_matrix(tensor.detach(), stacks[name])
            else:
                parts = (_as_matrix(tensor.detach(), module),)
            matrices = [Matrix(name, len(part), part.shape[1], partial(_read_dense, part), blank) for part in parts]
            found[name] = shared.setdefault(names[0] if len(names) > 1 else id(tensor), matrices)
    return found


def _as_matrix(tensor: Tensor, holder: nn.Module) -> Tensor:
    if tensor.dim() == 2 and isinstance(holder, DENSE_KINDS) and is_transposed(holder):
        return tensor.T
    return tensor.reshape(len(tensor) if tensor.dim() else 1, -1)


def dense_matrix(name: str, values: Tensor) -> Matrix:
    return Matrix(name, len(values), values.shape[1], partial(_read_dense, values))


def _read_dense(values: Tensor, rows: Tensor) -> Tensor:
    return values[rows.to(values.device)].cpu()


def _packed(name: str, layer: QuantLayer) -> list[Matrix]:
    state, order = layer.quant, None if layer.order is None else layer.order.cpu()
    if layer.resident().input_scale is not None or layer.resident().shares_scales:
        check_layer("gguf", name.removesuffix(".weight"), layer.stored(), "linear")  # which refuses both
    form = _read_packed(layer, 0, torch.arange(1))
    if not isinstance(layer, QuantExperts):
        return [Matrix(name, state.out_features, state.in_features, partial(_read_packed, layer, 0), form, order)]
    layout = layer.layout
    readers = [partial(_read_packed, layer, expert * layout.height) for expert in range(layout.experts)]
    orders = [None] * layout.experts if order is None else list(order)
    return [
        Matrix(name, layout.rows, layout.in_features, read, form, own)
        for read, own in zip(readers, orders, strict=True)
    ]


def _read_packed(layer: QuantLayer, first_row: int, rows: Tensor) -> QuantWeight:
    """Unpacks only the tiles from the lowest of `rows` to the highest."""
    rows = rows + first_row
    start = int(rows.min()) // 8 * 8
    return ops.to_stored(row_range(layer.resident(), start, int(rows.max()) + 1)).to("cpu").rows(rows - start)
