"""`.weight` of a quantized layer: a tensor with no storage, whose reads and writes reach the codes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from ..log import warn_once
from . import editing
from .model_code import model_is_running
from .packed_module import PackedModule

aten = torch.ops.aten
_MULTIPLY = (aten.mul_.Tensor, aten.mul_.Scalar)
_DIVIDE = (aten.div_.Tensor, aten.div_.Scalar)
_MATMUL = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
# These want a real storage, and do not go through the dispatcher.
_NEED_STORAGE = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__reduce_ex__, Tensor.__deepcopy__)


class LazyWeight(Tensor):
    """The weight of `layer`, or a view of it: its sizes and strides index the dense weight."""

    layer: PackedModule
    derived: bool  # whether it was made from `layer.weight`, and is not that itself
    _is_param = True  # so that it is an instance of nn.Parameter, as `get_parameter` demands
    _is_hf_initialized = True  # so that transformers does not initialise it again

    @staticmethod
    @torch.compiler.disable
    def of(layer: PackedModule, view: Tensor | None = None) -> "LazyWeight":
        shape = layer.weight_shape
        size, strides, offset = (shape, (shape[1], 1), 0) if view is None else _geometry(view)
        with torch.inference_mode(False):  # or its views would depend on the mode that it was made in
            lazy = Tensor._make_wrapper_subclass(
                LazyWeight, size, strides, offset, dtype=layer.quant.dtype, device=layer.resident().qweight.device
            )
        lazy.layer, lazy.derived = layer, view is not None
        return lazy

    def _is_matrix(self, transposed: bool) -> bool:
        """Whether this is all of the weight, as `[in, out]` if `transposed` and as `[out, in]` if not."""
        rows, columns = self.layer.weight_shape[::-1] if self.layer.transposed else self.layer.weight_shape
        size, strides = (rows, columns), (1, rows) if self.layer.transposed else (columns, 1)
        return _geometry(self) == ((size[::-1], strides[::-1], 0) if transposed else (size, strides, 0))

    def is_whole(self) -> bool:
        return self._is_matrix(self.layer.transposed)

    def _view_of(self, dense: Tensor) -> Tensor:
        return dense.as_strided(*_geometry(self))

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if not self.is_whole():
            raise RuntimeError("Cannot rebind the data of a view of a quantized weight. Use copy_().")
        if not (isinstance(values, LazyWeight) and values.layer.quant is self.layer.quant and values.is_whole()):
            editing.write(self.layer, values)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode and not self.derived:  # nn.Parameter(weight.T), as in DoRA, asks it of a view in passing
            raise RuntimeError("A quantized weight cannot be trained. Add a PEFT adapter, or call model.dequantize().")
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({self.clone()!r})"

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _NEED_STORAGE:
                result = func(args[0].clone(), *args[1:], **kwargs)
                if func in (Tensor.numpy, Tensor.__array__):
                    result.flags.writeable = False  # a write to this copy would be lost
                return result
            # Code that spells out the layer's own operation still runs on the kernel.
            if len(args) > 1 and isinstance(weight := args[1], cls) and not isinstance(x := args[0], cls):
                if func is functional.linear and weight._is_matrix(transposed=False):
                    return weight.layer.multiply(x, args[2] if len(args) > 2 else kwargs.get("bias"))
                if func in _MATMUL and not kwargs and weight._is_matrix(transposed=True):
                    return weight.layer.multiply(x, None)
                if func is functional.embedding and not kwargs.get("max_norm") and weight._is_matrix(transposed=False):
                    return weight.layer.look_up(x)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, ops such as `to` and `reshape` arrive before it is settled whether they copy.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func is aten.view.dtype or torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"{func} cannot be applied to a quantized weight. Use weight.clone() for a dense copy.")
        first = args[0] if args else None
        if func.is_view and isinstance(first, cls):
            blank = torch.empty(first.layer.weight_shape, dtype=first.dtype, device="meta")
            views = func(first._view_of(blank), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: cls.of(first.layer, view), views)
        if func in _MULTIPLY + _DIVIDE and isinstance(first, cls) and first.is_whole():
            factor = args[1].item() if isinstance(args[1], Tensor) and args[1].numel() == 1 else args[1]
            if not isinstance(factor, Tensor) and 0 < abs(factor) < float("inf"):
                editing.rescale(first.layer, float(factor) if func in _MULTIPLY else 1 / factor)
                return first
        return _on_dense_copies(func, args, kwargs)


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _on_dense_copies(func: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Runs an op on the dense values, then hands any weight that it wrote back to its layer."""
    dense: dict[PackedModule, Tensor] = {}
    lazy_of: dict[int, LazyWeight] = {}

    def materialise(lazy: LazyWeight) -> Tensor:
        if lazy.layer not in dense:
            dense[lazy.layer] = lazy.layer.dense(lazy.dtype)
        view = lazy._view_of(dense[lazy.layer])
        lazy_of[id(view)] = lazy
        return view

    dense_args, dense_kwargs = tree_map_only(LazyWeight, materialise, (args, kwargs))
    result = func(*dense_args, **dense_kwargs)

    written = {
        leaf.layer
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
        for leaf in tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))
        if isinstance(leaf, LazyWeight)
    }
    for layer in written:
        editing.write(layer, dense[layer])
    if not written and model_is_running():
        warn_once(
            "this model's code, or an adapter such as DoRA, reads the values of a quantized weight, which dequantizes "
            "that layer on every call. The result is right; name the layer in skip if it is slow."
        )
    return tree_map_only(Tensor, lambda tensor: lazy_of.get(id(tensor), tensor), result)
