"""What a model's own code finds in place of a stack of experts.

Indexing and transposing only take note, and a product goes to the layer. The model's code is unchanged, so
its gates, biases and routing are too. Any other use gets the dense values, and a write raises.
"""

from collections.abc import Iterator
from functools import partialmethod
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from ..log import warn_once
from ..structure.stacks import StackLayout
from .model_code import model_is_running

_MATMUL = (torch.bmm, torch.matmul, torch.mm, Tensor.bmm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_OPERATORS = "add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv pow neg abs eq ne lt le gt ge"
_READ_ONLY = "Packed experts cannot be written to. Call model.dequantize() first, or name them in skip."


class Experts(Protocol):
    """The layer behind a view."""

    layout: StackLayout

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def is_loading(self) -> bool: ...

    def __call__(self, x: Tensor, index: Tensor) -> Tensor:
        """Multiplies each row of `x` by the expert that `index` names for it."""

    def matrices(self, index: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the dense values of some experts, or of all."""

    def parameters(self) -> Iterator[Tensor]: ...


class StackView:
    """All the experts of `layer`, or those in `index`: each as `[in, out]` if `transposed`, else `[out, in]`."""

    requires_grad = False
    _is_hf_initialized = True  # so that transformers does not initialise it again

    def __init__(self, layer: Experts, transposed: bool, index: Tensor | None = None) -> None:
        self.layer, self.transposed, self.index = layer, transposed, index

    @property
    def shape(self) -> torch.Size:
        experts, rows, columns, _ = self.layer.layout
        chosen = (experts,) if self.index is None else self.index.shape
        return torch.Size((*chosen, columns, rows) if self.transposed else (*chosen, rows, columns))

    @property
    def dtype(self) -> torch.dtype:
        return self.layer.dtype

    @property
    def device(self) -> torch.device:
        return next(self.layer.parameters()).device

    @property
    def ndim(self) -> int:
        return 3 if self.index is None else 2 + self.index.dim()

    @property
    def mT(self) -> "StackView":
        return StackView(self.layer, not self.transposed, self.index)

    @property
    def T(self) -> "StackView | Tensor":
        return self.mT if self.ndim == 2 else self.dense().T

    def t(self) -> "StackView | Tensor":
        return self.transpose(0, 1)

    def transpose(self, dim0: int, dim1: int) -> "StackView | Tensor":
        is_last_two = sorted(dim if dim < 0 else dim - self.ndim for dim in (dim0, dim1)) == [-2, -1]
        return self.mT if is_last_two else self.dense().transpose(dim0, dim1)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "StackView | Tensor":
        if self.index is None and type(key) is int:
            key = torch.tensor(range(len(self))[key], device="cpu")
        if self.index is None and isinstance(key, Tensor) and key.dim() < 2 and key.dtype in (torch.int64, torch.int32):
            return StackView(self.layer, self.transposed, key)
        return self.dense()[key]

    def __setitem__(self, key: object, value: object) -> None:
        raise RuntimeError(_READ_ONLY)

    @property
    def data(self) -> "StackView":
        return self

    @data.setter
    def data(self, values: object) -> None:
        raise RuntimeError(_READ_ONLY)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"A stack of packed experts has no attribute {name!r}.")
        if name.endswith("_") and self.layer.is_loading:
            return lambda *args, **kwargs: self  # transformers 4 initialises modules after it loads them
        return getattr(self.dense(), name)

    def __repr__(self) -> str:
        return f"StackView({list(self.shape)}, {self.dtype})"

    def dense(self) -> Tensor:
        if model_is_running():
            warn_once(
                "this model's code reads the values of packed experts, which dequantizes them on every call. "
                "The result is right; name them in skip if it is slow."
            )
        with torch.inference_mode(False):  # an inference tensor does not count its writes
            values = self.layer.matrices(self.index)
            return (values.mT.contiguous() if self.transposed else values).as_subclass(_ReadOnly)

    def _multiply(self, x: Tensor) -> Tensor:
        """Returns `x @ matrix.T` for each matrix. `x` is `[..., in]` for one, and `[len(self), n, in]` for many."""
        rows, index = x.reshape(-1, x.shape[-1]), self.index
        if index is None:
            index = torch.arange(len(self), device=x.device)
        if index.dim() == 0:
            index = index.to(x.device).expand(rows.shape[0])
        elif x.shape[1] != 1:
            index = index.repeat_interleave(x.shape[1])
        if self.index is None and not x.requires_grad and not torch.compiler.is_compiling():
            # Some models hand every token to every expert, as zeros where it was not chosen.
            live = rows.any(-1).nonzero()[:, 0]
            y = self.layer(rows[live], index[live])
            y = y.new_zeros(len(rows), y.shape[1]).index_copy_(0, live, y)
        else:
            y = self.layer(rows, index)
        return y.view(*x.shape[:-1], y.shape[1])

    def _can_multiply(self, x: object) -> bool:
        return isinstance(x, Tensor) and (self.ndim == 2 or (x.dim() == 3 and x.shape[0] == self.shape[0]))

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        pair: Any = args[:2] if len(args) > 1 else (None, None)
        left, right = pair
        if func in _MATMUL and not kwargs:
            if isinstance(right, cls) and right.transposed and right._can_multiply(left):
                return right._multiply(left)
            if isinstance(left, cls) and not left.transposed and left._can_multiply(right) and right.dim() > 1:
                return left._multiply(right.mT).mT
        if func is functional.linear and isinstance(right, cls) and right.ndim == 2 and not right.transposed:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return right._multiply(left) if bias is None else right._multiply(left) + bias
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        return func(*args, **kwargs)

    def __matmul__(self, other: Tensor) -> Tensor:
        return torch.matmul(self, other)  # type: ignore[arg-type]

    def _operator(self, name: str, *args: object) -> object:
        return getattr(self.dense(), name)(*args)


for _name in _OPERATORS.split():
    setattr(StackView, f"__{_name}__", partialmethod(StackView._operator, f"__{_name}__"))


class _ReadOnly(Tensor):
    """A dense copy, or a view of one. A write to it would be lost, so it raises."""

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            copies = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
            versions = [copy._version for copy in copies]
            result = func(*args, **(kwargs or {}))
            if versions != [copy._version for copy in copies]:
                raise RuntimeError(_READ_ONLY)

            def guarded(tensor: Tensor) -> Tensor:
                return (
                    tensor.as_subclass(cls)
                    if any(tensor.untyped_storage() is c.untyped_storage() for c in copies)
                    else tensor
                )

            return tree_map_only(Tensor, guarded, result)
