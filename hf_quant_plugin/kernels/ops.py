"""Each op, declared once: it picks a kernel, and has the rules that autograd and torch.compile need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..log import warn_once
from ..tensor.weight import QuantWeight
from . import cpu, reference
from .resident import ResidentWeight
from .triton import backend as gpu

_WEIGHT = (
    "Tensor qweight, Tensor scale, Tensor? zero_point, Tensor? input_scale, "
    "int out_features, int in_features, int bits, int group_size, float gain"
)


def kernel_name(device: torch.device | str | int, w: ResidentWeight | None = None) -> str:
    """What runs a layer on `device`. Given its weight, the answer is for that layer alone."""
    device = torch.device(device)
    if w is not None and w.shares_scales:
        return "torch"
    if device.type == "cuda":
        return gpu.kernel_name(torch.cuda.current_device() if device.index is None else device.index, w)
    return f"cpu-{cpu.ISAS[cpu.isa]}" if device.type == "cpu" and cpu.ISAS else "torch"


def to_resident(weight: QuantWeight) -> ResidentWeight:
    """Repacks for the kernel of the device that the weight is on."""
    return (cpu if weight.qweight.is_cpu and cpu.ISAS and not weight.shares_scales else reference).to_resident(weight)


def to_stored(w: ResidentWeight) -> QuantWeight:
    """The checkpoint's layout, without the gain."""
    if w.is_tiled and not (w.qweight.is_cpu or w.qweight.is_meta):
        on_cpu: dict[str, Any] = {name: tensor.cpu() for name, tensor in w.tensors().items() if tensor is not None}
        return cpu.to_stored(w._replace(**on_cpu)).to(w.qweight.device)
    return (cpu if w.is_tiled else reference).to_stored(w)


def _for_its_device(w: ResidentWeight) -> ResidentWeight:
    """Code that moves a layer's tensors one by one, behind its back, takes the CPU's tiles to another device."""
    if w.qweight.is_cpu or not w.is_tiled:
        return w
    warn_once(
        "a layer was moved without .to(), so it is repacked on every call, which is slow. "
        "Use model.to(), or give device_map to from_pretrained."
    )
    return reference.to_resident(to_stored(w))._replace(gain=w.gain)


def _warn_of_no_kernel(w: ResidentWeight) -> None:
    if w.shares_scales:
        warn_once("no kernel runs groups that lie across outputs (HQQ's axis=0); using plain torch, which is slow.")
    else:
        warn_once(f"there is no kernel for {w.qweight.device.type} devices; using plain torch, which is slow.")


def _for_cpu_kernel(w: ResidentWeight) -> ResidentWeight | None:
    """The weight in tiles, or None where the plain-torch path has to run it."""
    if w.is_tiled:
        return w
    if w.shares_scales or not w.qweight.is_cpu:
        _warn_of_no_kernel(w)
        return None
    if not cpu.ISAS:
        warn_once(
            f"the C kernel did not load ({cpu.UNAVAILABLE}); using plain torch, which is slow. "
            "Install a C compiler, then reinstall hf_quant_plugin."
        )
        return None
    # Offloading puts a checkpoint's tensors into the layer for the length of one call.
    return cpu.to_resident(reference.to_stored(w))._replace(gain=w.gain)


def _linear(x: Tensor, w: ResidentWeight, bias: Tensor | None, int8: bool) -> Tensor:
    if x.is_cpu and w.is_tiled:
        return cpu.linear(x, w, bias, int8)
    if gpu.takes(w := _for_its_device(w)):
        return gpu.products(x, (w,), (bias,))[0]
    tiled = _for_cpu_kernel(w)
    return reference.linear(x, w, bias) if tiled is None else cpu.linear(x, tiled, bias, int8)


@torch.library.custom_op(
    "hf_quant_plugin::linear", mutates_args=(), schema=f"(Tensor x, Tensor? bias, bool int8, {_WEIGHT}) -> Tensor"
)
def _linear_op(x: Tensor, bias: Tensor | None, int8: bool, *weight: Any) -> Tensor:
    return _linear(x, ResidentWeight(*weight), bias, int8)


@torch.library.custom_op("hf_quant_plugin::input_grad", mutates_args=(), schema=f"(Tensor grad, {_WEIGHT}) -> Tensor")
def _input_grad_op(grad: Tensor, *weight: Any) -> Tensor:
    w = _for_its_device(ResidentWeight(*weight))
    if gpu.takes(w):
        return gpu.input_grad(grad, w)
    tiled = _for_cpu_kernel(w)
    return reference.input_grad(grad, w) if tiled is None else reference.input_grad(grad, tiled, cpu.rows)


@torch.library.custom_op("hf_quant_plugin::rows", mutates_args=(), schema=f"(Tensor index, {_WEIGHT}) -> Tensor")
def _rows_op(index: Tensor, *weight: Any) -> Tensor:
    w = _for_its_device(ResidentWeight(*weight))
    if index.is_cpu and len(index):
        lowest, highest = (int(bound) for bound in index.aminmax())
        if lowest < 0 or highest >= w.out_features:
            raise IndexError(f"Index {lowest if lowest < 0 else highest} is outside a table of {w.out_features} rows.")
    return (cpu if w.is_tiled else gpu if gpu.takes(w) else reference).rows(w, index)


@torch.library.custom_op("hf_quant_plugin::gpu_products", mutates_args=())
def _gpu_products_op(
    x: Tensor, tensors: Sequence[Tensor | None], sizes: Sequence[int], gains: Sequence[float], activation: str | None
) -> list[Tensor]:
    """Each layer gives its four tensors and its bias, its four sizes, and its gain."""
    weights = [
        ResidentWeight._make((*tensors[5 * i : 5 * i + 4], *sizes[4 * i : 4 * i + 4], gain))
        for i, gain in enumerate(gains)
    ]
    return gpu.products(x, weights, tensors[4::5], activation)


@_gpu_products_op.register_fake
def _gpu_products_shapes(x: Tensor, tensors: Any, sizes: Any, gains: Any, activation: str | None) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], height)) for height in (sizes[:1] if activation else sizes[::4])]


@_linear_op.register_fake
def _linear_shape(x: Tensor, bias: Tensor | None, int8: bool, *weight: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], ResidentWeight(*weight).out_features))


@_input_grad_op.register_fake
def _input_grad_shape(grad: Tensor, *weight: Any) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], ResidentWeight(*weight).in_features))


@_rows_op.register_fake
def _rows_shape(index: Tensor, *weight: Any) -> Tensor:
    return index.new_empty((index.shape[0], ResidentWeight(*weight).in_features), dtype=torch.float32)


def _keep_packed_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[3:7])
    ctx.sizes = inputs[7:]


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight = (*ctx.saved_tensors, *ctx.sizes)
    x_grad = _input_grad_op(grad, *weight) if ctx.needs_input_grad[0] else None
    bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
    return x_grad, bias_grad, None, *(None for _ in weight)


_linear_op.register_autograd(_linear_backward, setup_context=_keep_packed_weight)


def linear(x: Tensor, w: ResidentWeight, bias: Tensor | None, int8: bool) -> Tensor:
    """`x @ w.T + bias`, in the dtype of `x`. `int8` lets the CPU kernel round `x`, unless it needs a gradient."""
    if x.shape[-1] != w.in_features or not x.is_floating_point():
        raise ValueError(f"The input is {x.dtype} {list(x.shape)}; this layer takes floats [..., {w.in_features}].")
    device = "cpu" if x.is_cpu else x.device.type
    if not x.is_meta and torch.is_autocast_enabled(device):
        x = x.to(torch.get_autocast_dtype(device))
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _linear_op(x, bias, False, *w)
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta or torch._C._get_tracing_state():
        return _linear_op(x, bias, int8, *w)
    return _linear(x, w, bias, int8)  # the dispatcher would cost more than a small product


def _in_one_launch(
    x: Tensor, weights: Sequence[ResidentWeight], biases: Sequence[Tensor | None], activation: str | None
) -> list[Tensor] | None:
    """None where `linear` has to take the layers in turn: off a GPU, for gradients, or to name a wrong input."""
    if not gpu.is_on_gpu(x) or not x.is_floating_point() or not weights:
        return None
    if not all(gpu.takes(w) and w.in_features == x.shape[-1] for w in weights):
        return None
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (x, *biases)):
        return None
    if torch.is_autocast_enabled(device := x.device.type):
        x = x.to(torch.get_autocast_dtype(device))
    if not (torch.compiler.is_compiling() or type(x) is not Tensor or torch._C._get_tracing_state()):
        return gpu.products(x, weights, biases, activation)
    tensors = [tensor for w, bias in zip(weights, biases, strict=True) for tensor in (*w[:4], bias)]
    sizes = [size for w in weights for size in w[4:8]]
    return _gpu_products_op(x, tensors, sizes, [w.gain for w in weights], activation)


def linear_many(
    x: Tensor, weights: Sequence[ResidentWeight], biases: Sequence[Tensor | None], int8: bool
) -> list[Tensor]:
    """`linear` for each of several layers that share an input. On a GPU they take one launch."""
    if (ys := _in_one_launch(x, weights, biases, None)) is not None:
        return ys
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
    """`activation(linear(x, gate)) * linear(x, up)`."""
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"The activation is {activation!r}; use one of {list(reference.ACTIVATIONS)}.")
    if gate.out_features != up.out_features:
        raise ValueError(f"The gate has {gate.out_features} outputs, and the layer that it gates {up.out_features}.")
    if (ys := _in_one_launch(x, (gate, up), (gate_bias, up_bias), activation)) is not None:
        return ys[0]
    return reference.ACTIVATIONS[activation](linear(x, gate, gate_bias, int8)) * linear(x, up, up_bias, int8)


def gpu_expert_linear(x: Tensor, w: ResidentWeight, expert_index: Tensor, rows: int) -> Tensor:
    """`y[i] = x[i] @ w[e * rows : (e + 1) * rows].T` for `e = expert_index[i]`, with no host sync.

    An index that names no expert gives zeros. This is the body of an op: it has no backward rule of its own.
    """
    if x.shape != (*expert_index.shape, w.in_features) or x.dim() != 2 or w.out_features % rows:
        raise ValueError(
            f"The input is {list(x.shape)} and the index {list(expert_index.shape)}; experts of {rows} outputs in a "
            f"{w.out_features} x {w.in_features} weight take [n, {w.in_features}] and [n]."
        )
    if gpu.takes(w := _for_its_device(w)):
        return gpu.expert_linear(x, w, expert_index.to(x.device), rows)
    _warn_of_no_kernel(w)
    return reference.expert_linear(x, w, expert_index, rows)


def rows(w: ResidentWeight, index: Tensor) -> Tensor:
    """fp32 `[*index.shape, in]`."""
    if index.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"Indices must be int32 or int64, not {index.dtype}.")
    return _rows_op(index.reshape(-1), *w).view(*index.shape, w.in_features)


def dequantize(w: ResidentWeight, dtype: torch.dtype) -> Tensor:
    """`[out, in]`."""
    if gpu.takes(w) and not torch.compiler.is_compiling() and type(w.qweight) in (Tensor, torch.nn.Parameter):
        return gpu.dequantize(w, dtype)
    dense = w.qweight.new_empty((w.out_features, w.in_features), dtype=dtype)
    for slab in reference.slabs(w):
        dense[slab] = reference.dense_slab(rows, w, slab)
    return dense
