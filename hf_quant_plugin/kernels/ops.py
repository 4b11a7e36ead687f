"""The operations on a packed weight, each declared once, with the rules that autograd and torch.compile need."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..log import warn_once
from ..tensor.weight import KERNEL_TENSORS, QuantWeight
from . import reference
from .aten.layouts import without_layout
from .backends import backend_for, backend_for_product
from .cpu import tiles
from .differentiation import LinearMap, is_transforming, refuse_transformed
from .interface import BoundProducts
from .resident import OP_SCHEMA, Layout, ResidentWeight, from_op_arguments, from_stream, to_stream


def to_resident(weight: QuantWeight) -> ResidentWeight:
    """Repacks a weight for the back end of the device that it is on."""
    return backend_for(weight).to_resident(weight)


def to_stored(w: ResidentWeight) -> QuantWeight:
    """Returns a weight in the checkpoint's layout, without its gain."""
    return tiles.from_tiles(w) if w.is_tiled else from_stream(without_layout(w))


def in_device_layout(w: ResidentWeight) -> ResidentWeight:
    """Undoes one device's layout where other code has moved a layer's tensors, one by one, to another device."""
    if w.layout is Layout.STREAM or (w.is_tiled and w.qweight.is_cpu) or w.layout in backend_for(w).layouts:
        return w
    warn_once(
        "a layer was moved without .to(), so it is repacked on every call, which is slow. "
        "Use model.to(), or give device_map to from_pretrained."
    )
    return to_stream(to_stored(w))._replace(gain=w.gain)


def autocast_input(x: Tensor) -> Tensor:
    """Casts an input as `torch.autocast` would for a dense layer."""
    device = "cpu" if x.is_cpu else x.device.type
    return x.to(torch.get_autocast_dtype(device)) if not x.is_meta and torch.is_autocast_enabled(device) else x


def is_traced(x: Tensor) -> bool:
    """Whether a call has to go through torch's dispatcher. Others skip it, as it costs more than a small product."""
    return torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta or bool(torch._C._get_tracing_state())


# What the backward pass keeps: the packed weight, and never a dense one.


class GradContext(Protocol):
    """The parts of autograd's context that these rules use."""

    saved_tensors: tuple[Tensor | None, ...]
    needs_input_grad: tuple[bool, ...]
    constants: Sequence[object]

    def save_for_backward(self, *tensors: object) -> None: ...


def save_arguments(ctx: GradContext, arguments: Sequence[object], tensor_count: int = len(KERNEL_TENSORS)) -> None:
    """Keeps an op's arguments, of which the tensors come first."""
    ctx.save_for_backward(*arguments[:tensor_count])
    ctx.constants = arguments[tensor_count:]


def saved_arguments(ctx: GradContext) -> tuple[object, ...]:
    return (*ctx.saved_tensors, *ctx.constants)


# The product with one weight.


def linear(x: Tensor, w: ResidentWeight, bias: Tensor | None, int8: bool) -> Tensor:
    """Returns `x @ w.T + bias` in the dtype of `x`. `int8` lets a kernel round `x`, unless it is differentiated."""
    if x.shape[-1] != w.in_features or not x.is_floating_point():
        raise ValueError(f"The input is {x.dtype} {list(x.shape)}; this layer takes floats [..., {w.in_features}].")
    x = autocast_input(x)
    if not torch.compiler.is_compiling() and is_transforming():
        return _transformed_linear(x, w, bias)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _linear_op(x, bias, False, *w.op_arguments())
    if is_traced(x):
        return _linear_op(x, bias, int8, *w.op_arguments())
    return _run_linear(x, w, bias, int8)


def _transformed_linear(x: Tensor, w: ResidentWeight, bias: Tensor | None) -> Tensor:
    refuse_transformed(w.qweight, "packed weights as arguments", "Pass only the parameters that are trained.")
    weight = w.op_arguments()
    y = LinearMap.apply(x, lambda x: _linear_op(x, None, False, *weight), lambda grad: input_grad_op(grad, *weight))
    return y if bias is None else y + bias.to(y.dtype)


def _run_linear(x: Tensor, w: ResidentWeight, bias: Tensor | None, int8: bool) -> Tensor:
    w = in_device_layout(w)
    return backend_for_product(w).linear(x, w, bias, int8)


@torch.library.custom_op(
    "hf_quant_plugin::linear", mutates_args=(), schema=f"(Tensor x, Tensor? bias, bool int8, {OP_SCHEMA}) -> Tensor"
)
def _linear_op(x: Tensor, bias: Tensor | None, int8: bool, *weight: object) -> Tensor:
    return _run_linear(x, from_op_arguments(weight), bias, int8)


@torch.library.custom_op("hf_quant_plugin::input_grad", mutates_args=(), schema=f"(Tensor grad, {OP_SCHEMA}) -> Tensor")
def input_grad_op(grad: Tensor, *weight: object) -> Tensor:
    """Returns `grad @ w`."""
    w = in_device_layout(from_op_arguments(weight))
    return backend_for_product(w).input_grad(grad, w)


@_linear_op.register_fake
def _linear_shape(x: Tensor, bias: Tensor | None, int8: bool, *weight: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], from_op_arguments(weight).out_features))


@input_grad_op.register_fake
def _input_grad_shape(grad: Tensor, *weight: object) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], from_op_arguments(weight).in_features))


def _linear_context(ctx: GradContext, inputs: Sequence[object], output: Tensor) -> None:
    _x, _bias, _int8, *weight = inputs
    save_arguments(ctx, weight)


def _linear_backward(ctx: GradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight = saved_arguments(ctx)
    x_needs_grad, bias_needs_grad, *_ = ctx.needs_input_grad
    x_grad = input_grad_op(grad, *weight) if x_needs_grad else None
    bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if bias_needs_grad else None
    return x_grad, bias_grad, None, *(None for _ in weight)


def _input_grad_context(ctx: GradContext, inputs: Sequence[object], output: Tensor) -> None:
    _grad, *weight = inputs
    save_arguments(ctx, weight)


def _input_grad_backward(ctx: GradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight = saved_arguments(ctx)
    return _linear_op(grad, None, False, *weight), *(None for _ in weight)


_linear_op.register_autograd(_linear_backward, setup_context=_linear_context)
input_grad_op.register_autograd(_input_grad_backward, setup_context=_input_grad_context)


# Products with several weights that share an input.


def linear_many(
    x: Tensor, weights: Sequence[ResidentWeight], biases: Sequence[Tensor | None], int8: bool
) -> list[Tensor]:
    """Returns `linear` for each of several layers that share an input. On a GPU they take one launch."""
    if _fit_one_launch(x, weights, biases):
        return _products(x, weights, biases, None)
    return [linear(x, w, bias, int8) for w, bias in zip(weights, biases, strict=True)]


def gated_linear(
    x: Tensor,
    gate: ResidentWeight,
    up: ResidentWeight,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
    int8: bool,
) -> Tensor:
    """Returns `activation(linear(x, gate)) * linear(x, up)`."""
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"The activation is {activation!r}; use one of {list(reference.ACTIVATIONS)}.")
    if gate.out_features != up.out_features:
        raise ValueError(f"The gate has {gate.out_features} outputs, and the layer that it gates {up.out_features}.")
    if _fit_one_launch(x, (gate, up), (gate_bias, up_bias)):
        (y,) = _products(x, (gate, up), (gate_bias, up_bias), activation)
        return y
    return reference.ACTIVATIONS[activation](linear(x, gate, gate_bias, int8)) * linear(x, up, up_bias, int8)


def merges_launches(w: ResidentWeight) -> bool:
    return backend_for(w).products is not None


def bind_products(
    x: Tensor, weights: Sequence[ResidentWeight], biases: Sequence[Tensor | None], activation: str | None
) -> BoundProducts | None:
    """Returns a function that runs the products in one launch, or None if no back end does. Autograd does not see it.

    It takes inputs with the shape, dtype and device of `x`. It holds the addresses of the weights and biases, and so
    must not be called once any of those has been moved or freed.
    """
    bind = backend_for(weights[0]).bind_products
    return bind(x, weights, biases, activation) if bind and _fit_one_launch(x, weights, biases) else None


def _fit_one_launch(x: Tensor, weights: Sequence[ResidentWeight], biases: Sequence[Tensor | None]) -> bool:
    """Whether one back end takes them all at once. If not, `linear` takes them in turn, and names any fault."""
    if not weights or not x.is_floating_point():
        return False
    backend = backend_for(weights[0])
    if backend.products is None or not backend.is_on_device(x):
        return False
    if not all(backend_for(w) is backend and w.layout is Layout.STREAM for w in weights):
        return False
    if any(w.in_features != x.shape[-1] for w in weights):
        return False
    if not torch.compiler.is_compiling() and is_transforming():
        return False
    return not (torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (x, *biases)))


def _products(
    x: Tensor, weights: Sequence[ResidentWeight], biases: Sequence[Tensor | None], activation: str | None
) -> list[Tensor]:
    x = autocast_input(x)
    if not is_traced(x):
        return _run_products(x, weights, biases, activation)
    tensors = [tensor for w in weights for tensor in w.op_tensors()]
    sizes = [size for w in weights for size in (w.out_features, w.in_features, w.bits, w.group_size)]
    codebooks = ",".join([w.codebook for w in weights])  # an op takes no list of strings
    return _products_op(x, tensors, sizes, [w.gain for w in weights], codebooks, list(biases), activation)


def _run_products(
    x: Tensor, weights: Sequence[ResidentWeight], biases: Sequence[Tensor | None], activation: str | None
) -> list[Tensor]:
    products = backend_for(weights[0]).products
    assert products is not None
    return products(x, weights, biases, activation)


def _unflatten_weights(
    tensors: Sequence[Tensor | None], sizes: Sequence[int], gains: Sequence[float], codebooks: str
) -> list[ResidentWeight]:
    """Each weight has an equal share of each list."""

    def share(values: Sequence[Any], number: int) -> Sequence[Any]:
        count = len(values) // len(gains)
        return values[number * count : (number + 1) * count]

    return [
        from_op_arguments([*share(tensors, number), *share(sizes, number), gains[number], codebook])
        for number, codebook in enumerate(codebooks.split(","))
    ]


@torch.library.custom_op("hf_quant_plugin::products", mutates_args=())
def _products_op(
    x: Tensor,
    tensors: Sequence[Tensor | None],
    sizes: Sequence[int],
    gains: Sequence[float],
    codebooks: str,
    biases: Sequence[Tensor | None],
    activation: str | None,
) -> list[Tensor]:
    return _run_products(x, _unflatten_weights(tensors, sizes, gains, codebooks), biases, activation)


@_products_op.register_fake
def _products_shapes(
    x: Tensor,
    tensors: Sequence[Tensor | None],
    sizes: Sequence[int],
    gains: Sequence[float],
    codebooks: str,
    biases: Sequence[Tensor | None],
    activation: str | None,
) -> list[Tensor]:
    weights = _unflatten_weights(tensors, sizes, gains, codebooks)
    return [x.new_empty((*x.shape[:-1], w.out_features)) for w in (weights[:1] if activation else weights)]


# Dense values.


def rows(w: ResidentWeight, index: Tensor) -> Tensor:
    """Looks up rows, as an embedding does: fp32 `[*index.shape, in]`."""
    if index.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"Indices must be int32 or int64, not {index.dtype}.")
    flat = index.reshape(-1)
    dense = _rows_op(flat, *w.op_arguments()) if is_traced(index) or is_transforming() else _run_rows(w, flat)
    return dense.view(*index.shape, w.in_features)


@torch.library.custom_op("hf_quant_plugin::rows", mutates_args=(), schema=f"(Tensor index, {OP_SCHEMA}) -> Tensor")
def _rows_op(index: Tensor, *weight: object) -> Tensor:
    return _run_rows(from_op_arguments(weight), index)


def _run_rows(w: ResidentWeight, index: Tensor) -> Tensor:
    w = in_device_layout(w)
    if index.is_cpu and len(index):
        lowest, highest = (int(bound) for bound in index.aminmax())
        if lowest < 0 or highest >= w.out_features:
            raise IndexError(f"Index {lowest if lowest < 0 else highest} is outside a table of {w.out_features} rows.")
    return backend_for(w).rows(w, index)


@_rows_op.register_fake
def _rows_shape(index: Tensor, *weight: object) -> Tensor:
    return index.new_empty((index.shape[0], from_op_arguments(weight).in_features), dtype=torch.float32)


def dequantize(w: ResidentWeight, dtype: torch.dtype) -> Tensor:
    """Returns the dense `[out, in]` matrix."""
    is_real = not torch.compiler.is_compiling() and type(w.qweight) in (Tensor, torch.nn.Parameter)
    if is_real and w.layout is Layout.STREAM and (own := backend_for(w).dequantize):
        return own(w, dtype)
    dense = w.qweight.new_empty((w.out_features, w.in_features), dtype=dtype)
    for slab in reference.slabs(w):
        dense[slab] = reference.dense_slab(rows, w, slab)
    return dense
