"""Turns a dense layer into a quantized one and back, in place.

Only the layer's class and its weight change, so its hooks, its attributes and a subclass's own
`forward` all stay.
"""

from functools import cache
from typing import cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..tensor.weight import TENSOR_NAMES, QuantWeight
from .experts import restore_stacks
from .layer import QuantLayer
from .packed_module import ANCHOR
from .state import QuantState


class QuantLinear(QuantLayer, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return self.multiply(input, self.bias)


class QuantConv1D(QuantLayer, Conv1D):
    transposed = True
    __repr__ = nn.Module.__repr__

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.bias)


class QuantEmbedding(QuantLayer, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return self.look_up(input)


_KINDS: dict[type, type] = {nn.Linear: QuantLinear, Conv1D: QuantConv1D, nn.Embedding: QuantEmbedding}
DENSE_KINDS = tuple(_KINDS)
LINEAR_KINDS = (nn.Linear, Conv1D)
# What a quantized layer adds to a dense one. A subclass that uses one of these names stays dense.
_RESERVED_NAMES = frozenset({*TENSOR_NAMES, "quant", *dir(QuantLayer)} - {*dir(nn.Module), "weight", "__annotations__"})


@cache
def _quantized_class(dense: type) -> type:
    if dense in _KINDS:
        return _KINDS[dense]
    kind = next(quantized for base, quantized in _KINDS.items() if issubclass(dense, base))

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return _blank_layer, (dense,), self.__getstate__()  # pickle cannot find this class by name

    # With the subclass first, its `super().forward` reaches the kernel.
    return type(f"Quant{dense.__name__}", (dense, kind), {"__reduce_ex__": reduce})


def _blank_layer(dense: type) -> object:
    return object.__new__(_quantized_class(dense))


def can_pack(module: nn.Module) -> bool:
    """Whether a module is a linear layer or an embedding, with a plain matrix of its own."""
    weight = module._parameters.get("weight")
    return (
        isinstance(module, DENSE_KINDS)
        and type(weight) is nn.Parameter
        and weight.dim() == 2
        and weight.is_floating_point()
        and getattr(module, "max_norm", None) is None
        and not any(hasattr(module, name) for name in _RESERVED_NAMES)
    )


def is_transposed(module: nn.Module) -> bool:
    return isinstance(module, Conv1D)


def matrix_shape(module: nn.Module) -> tuple[int, int]:
    """Returns `[out, in]` of a layer's weight."""
    rows, columns = cast(Tensor, module.weight).shape
    return (columns, rows) if is_transposed(module) else (rows, columns)


def quantize_layer(module: nn.Module, weight: QuantWeight) -> QuantLayer:
    """Gives `module` the tensors of `weight`, in a checkpoint's layout, in place of its dense one."""
    dtype = cast(Tensor, module.weight).dtype
    if "weight" in module._parameters:
        del module._parameters["weight"]
        dense_class: type = type(module)
        module.__class__ = _quantized_class(dense_class)
    layer = cast(QuantLayer, module)
    layer.quant = QuantState.of(weight, dtype)
    layer.hold(weight.tensors())
    return layer


def anchor_dtype(model: nn.Module, dtype: torch.dtype) -> None:
    """Keeps a model's dtype right. transformers takes its first float parameter's, and other code its very first's.

    With the embeddings packed, the first parameter holds codes. There may be no float one, or only one kept in fp32,
    or an offloaded scale. An empty parameter, which is never saved, then stands first.
    """
    first_layer = next((module for module in model.modules() if isinstance(module, QuantLayer)), None)
    if first_layer is None:
        return
    starts_with_codes = next(model.parameters()) is first_layer.resident().qweight
    if starts_with_codes or next((p.dtype for p in model.parameters() if p.is_floating_point()), None) != dtype:
        first_layer.anchor(dtype)


def dequantize_layers(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Turns every packed layer back into a dense one. Tied layers stay tied."""
    layers = [module for module in model.modules() if isinstance(module, QuantLayer)]
    if any(layer.resident().qweight.is_meta for layer in layers):
        raise RuntimeError("Part of this model is offloaded. Load it without offloading to dequantize it.")
    restore_stacks(model, dtype)
    weights: dict[int, nn.Parameter] = {}
    layers = [layer for layer in layers if isinstance(layer, DENSE_KINDS)]
    for layer in layers:
        if id(layer.quant) not in weights:
            weights[id(layer.quant)] = nn.Parameter(layer.dense(dtype))
        weight = weights[id(layer.quant)]
        del layer.quant
        dense_class: type = next(base for base in type(layer).__bases__ if not issubclass(base, QuantLayer))
        layer.__class__ = dense_class
        others = {name: value for name, value in layer._parameters.items() if name not in (*TENSOR_NAMES, ANCHOR)}
        layer._parameters = {"weight": weight, **others}
