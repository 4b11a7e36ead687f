"""A packed stack of experts, and how it takes the place of a 3-D parameter."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..compat.experts import use_batched_products, use_own_products
from ..kernels import ops
from ..kernels.experts import expert_linear
from ..kernels.stacks import one_expert
from ..structure.stacks import StackLayout, packed_name
from ..tensor.weight import INPUT_TENSORS, QuantWeight, in_input_order
from .layer import QuantLayer
from .stack_view import Experts, StackView
from .state import QuantState

_replicas: "WeakKeyDictionary[QuantExperts, WeakSet[QuantExperts]]" = WeakKeyDictionary()


class QuantExperts(QuantLayer):
    """Holds `[experts * height, in]` as one weight, whose `input_scale` and `input_order` are `[experts, in]`."""

    is_editable = False

    def __init__(self, layout: StackLayout, weight: QuantWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self.layout, self.bias = layout, None
        self.quant = QuantState.of(weight, dtype)
        self.hold(weight.tensors())

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        """Multiplies each row of `x` by the expert that `index` names for it: `[n, in]` -> `[n, rows]`."""
        if not torch.compiler.is_compiling() and (replica := self._replica_on(x)):
            return replica(x, index)
        rows, height = self.layout.rows, self.layout.height
        if (order := self.order) is not None:
            x = x.gather(1, order[index].long())
        y = expert_linear(x, self.resident(), index, height, self.quant.int8_activations and not self.training)
        return y if rows == height else y[:, :rows].contiguous()

    def _replicate_for_data_parallel(self) -> "QuantExperts":
        replica = super()._replicate_for_data_parallel()
        _replicas.setdefault(self, WeakSet()).add(replica)
        return replica

    def _replica_on(self, x: Tensor) -> "QuantExperts | None":
        """DataParallel gives every replica of the holder the same view, which leads to this layer."""
        if not _replicas or self.resident().qweight.device == x.device:
            return None
        return next((each for each in _replicas.get(self, ()) if each.resident().qweight.device == x.device), None)

    @property
    def dtype(self) -> torch.dtype:
        return self.quant.dtype

    @property
    def is_loading(self) -> bool:
        return self.quant.loading

    def expert(self, number: int) -> QuantWeight:
        """Returns one expert's `[rows, in]`, in a checkpoint's layout."""
        weight = ops.to_stored(one_expert(self.resident(), number, self.layout.height)).rows(slice(self.layout.rows))
        return replace(weight, input_order=self._order_of(number))

    def _order_of(self, number: int) -> Tensor | None:
        return None if (order := self.order) is None else order[number]

    def matrices(self, index: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Dequantizes the experts in `index`, or all of them, as `[*index.shape, rows, in]`."""
        w, (experts, rows, columns, _) = self.resident(), self.layout
        if w.qweight.is_meta:
            raise RuntimeError("These packed experts are offloaded, so their values cannot be read. Name them in skip.")
        index = torch.arange(experts) if index is None else index
        dense = w.qweight.new_empty((index.numel(), rows, columns), dtype=dtype or self.dtype)
        for matrix, number in zip(dense, index.flatten().tolist(), strict=True):
            values = ops.dequantize(one_expert(w, range(experts)[number], self.layout.height), dense.dtype)
            matrix.copy_(in_input_order(values[:rows], self._order_of(number)))
        return dense.view(*index.shape, rows, columns)

    def dense(self, dtype: torch.dtype | None = None) -> Tensor:
        return pad(self.matrices(dtype=dtype), (0, 0, 0, self.layout.height - self.layout.rows)).flatten(0, 1)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(x, self.dense(x.dtype), bias)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.is_loading:
            destination[prefix + "layout"] = torch.tensor(self.layout, dtype=torch.int32, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        found = state_dict.pop(prefix + "layout", None)
        if found is not None and not found.is_meta and found.tolist() != list(self.layout):
            args[-1].append(f"{prefix}layout is {found.tolist()}; these experts have {[*map(int, self.layout)]}.")
            return
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        q, (experts, rows, columns, _) = self.quant, self.layout
        return f"{experts} x {rows} x {columns}, bits={q.bits}, group_size={q.group_size}"


def stack_weights(weights: Sequence[QuantWeight]) -> QuantWeight:
    """Joins one weight for each expert into the weight of their stack."""
    first = weights[0]
    if len({(w.scheme, w.out_features, w.in_features) for w in weights}) > 1:
        raise ValueError("The experts of one stack must have the same shape, bits, group size and symmetry.")
    if any(w.shares_scales for w in weights):
        raise ValueError("Experts whose groups run along their outputs cannot be stacked.")
    short = -first.out_features % 8
    fields = {
        name: torch.cat([pad(w.tensors()[name], (0, 0, 0, short)) for w in weights]) for name in first.row_tensors()
    }
    straight = torch.arange(first.in_features, dtype=torch.int32, device=first.qweight.device)
    for name, absent in (("input_scale", torch.ones_like(straight, dtype=torch.float32)), ("input_order", straight)):
        values = [getattr(w, name) for w in weights]
        if any(each is not None for each in values):
            fields[name] = torch.stack([absent if each is None else each for each in values])
    fields |= {name: torch.stack([w.extra[name] for w in weights]) for name in first.extra if name in INPUT_TENSORS}
    return first.with_tensors(fields)


def each_matrix(stack: Tensor, layout: StackLayout) -> tuple[Tensor, ...]:
    """Returns a view of each expert in a dense stack, as `[rows, in]`."""
    return (stack.mT if layout.transposed else stack).unbind()


def replace_stack(model: nn.Module, name: str, layer: Experts) -> None:
    """Puts `layer` beside the stack called `name`, and a view of it in the stack's place."""
    path, _, leaf = name.rpartition(".")
    holder = model.get_submodule(path)
    holder._parameters.pop(leaf, None)
    assert isinstance(layer, nn.Module)
    holder.add_module(packed_name(leaf), layer.train(holder.training))
    vars(holder)[leaf] = StackView(layer, layer.layout.transposed)
    use_batched_products(holder)


def pack_stack(model: nn.Module, name: str, layout: StackLayout, weight: QuantWeight) -> QuantExperts:
    """Replaces the stack called `name` with a layer that holds `weight`."""
    path, _, leaf = name.rpartition(".")
    layer = QuantExperts(layout, weight, getattr(model.get_submodule(path), leaf).dtype)
    replace_stack(model, name, layer)
    return layer


def stack_views(model: nn.Module) -> Iterator[tuple[nn.Module, str, StackView]]:
    """Yields each view, with its holder and its name there."""
    for holder in list(model.modules()):
        yield from [(holder, leaf, view) for leaf, view in vars(holder).items() if isinstance(view, StackView)]


def restore_stacks(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Turns every packed stack back into a dense parameter."""
    for holder, leaf, view in stack_views(model):
        dense = view.layer.matrices(dtype=dtype)
        del vars(holder)[leaf], holder._modules[packed_name(leaf)]
        holder._parameters[leaf] = nn.Parameter(dense.mT.contiguous() if view.transposed else dense)
        use_own_products(holder)
