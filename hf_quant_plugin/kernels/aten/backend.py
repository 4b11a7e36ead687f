"""Runs the ops on torch's packed products. Plain torch does what they cannot, in a few large steps for each layer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...log import warn_once
from ...tensor.codebooks import CODEBOOKS
from ...tensor.weight import ROW_TENSORS, QuantWeight
from .. import reference
from ..interface import SLOW_PATH, Backend, is_capturing
from ..resident import Layout, ResidentWeight, from_stream, to_stream
from ..stacks import by_expert, one_expert
from .check import find_fault
from .layouts import stream_rows, with_layout
from .products import PRODUCTS, Product, products_for
from .tables import cached_tables, keep_tables

_NO_PRODUCT = "torch has packed products only for 4 and 8 evenly spaced bits, in groups that are multiples of 32"


def _choose(
    w: ResidentWeight, device_type: str, dtype: torch.dtype | None = None, may_repack: bool = False
) -> Product | str:
    """Returns the best product that has passed its check, or else the reason that there is none."""
    reason = _NO_PRODUCT
    for product in products_for(w, device_type):
        checked_in = product.dtype_for(dtype)
        if fault := find_fault(product, w.qweight.device, checked_in, w.in_features, w.bits, w.group_size):
            reason = f"torch's {product.name} product cannot be used: {fault}"
        elif may_repack or product.layout is w.layout:
            return product
        else:
            reason = "the layer is offloaded, or was moved without .to()"
    return reason


def _to_resident(device_type: str, weight: QuantWeight) -> ResidentWeight:
    w = to_stream(weight)
    product = _choose(w, device_type, may_repack=True)
    return w if isinstance(product, str) else with_layout(w, product.layout)


def _name(device_type: str, device: torch.device, w: ResidentWeight | None) -> str:
    if w is None or w.qweight.is_meta:
        return "torch"
    product = _choose(w, device_type)
    return f"torch ({product})" if isinstance(product, str) else f"torch-{product.name}"


def _look_up(w: ResidentWeight, index: Tensor) -> Tensor:
    if w.layout is Layout.STREAM:
        return reference.rows(w, index)
    tensors = {name: tensor[index] for name, tensor in w.tensors().items() if name in ROW_TENSORS and name != "qweight"}
    part = w.with_tensors({**tensors, "qweight": stream_rows(w, index)})
    return from_stream(part).dequantize().mul_(w.gain)


def _rows(w: ResidentWeight, index: Tensor) -> Tensor:
    """A negative index is sent past the end, where the device refuses it, as it does for `nn.Embedding`."""
    return _look_up(w, index.where(index >= 0, w.out_features))


def _packed_product(x: Tensor, w: ResidentWeight, device_type: str, may_round: bool) -> Tensor | None:
    """Returns `x @ w.T` for `x` of `[rows, in]`, or None where the weight is to be dequantized."""
    if is_capturing(x) and not (cached_tables(w, x.dtype) or cached_tables(w, torch.bfloat16)):
        warn_once(f"a layer is first used while a CUDA graph is captured; {SLOW_PATH} Run it once before capturing.")
        return None
    product = _choose(w, device_type, x.dtype)
    if isinstance(product, str):
        warn_once(f"{product}; {SLOW_PATH}")
        return None
    if not 0 < len(x) <= product.most_rows:
        return None
    dtype = product.dtype_for(x.dtype)
    if dtype != x.dtype and (not may_round or x.dtype == torch.float64):
        warn_once(f"torch's {product.name} product would round these exact {x.dtype} inputs; {SLOW_PATH}")
        return None
    if (tables := cached_tables(w, dtype)) is None:
        keep_tables(w, dtype, tables := product.make_tables(w, dtype))
    return product.multiply(x.to(dtype), w.qweight, tables).to(x.dtype)


def _linear(device_type: str, x: Tensor, w: ResidentWeight, bias: Tensor | None, int8: bool) -> Tensor:
    y = _packed_product(x.reshape(-1, w.in_features), w, device_type, may_round=int8)
    if y is None:
        return reference.linear(x, w, bias, _look_up)
    y = y.view(*x.shape[:-1], w.out_features)
    return y if bias is None else y.add_(bias)


def _expert_linear(device_type: str, x: Tensor, w: ResidentWeight, index: Tensor, height: int, int8: bool) -> Tensor:
    def product(part: Tensor, expert: int) -> Tensor:
        return _linear(device_type, part, one_expert(w, expert, height), None, int8)

    return by_expert(x, index, w.out_features // height, product)


def make_backend(device_type: str, is_on_device: Callable[[Tensor], bool]) -> Backend:
    return Backend(
        device_type=device_type,
        is_on_device=is_on_device,
        codebooks=CODEBOOKS,
        name=partial(_name, device_type),
        linear=partial(_linear, device_type),
        input_grad=partial(reference.input_grad, lookup=_look_up),
        rows=_rows,
        expert_linear=partial(_expert_linear, device_type),
        takes_shared_scales=True,
        layouts=tuple(product.layout for product in PRODUCTS[device_type]),
        to_resident=partial(_to_resident, device_type),
    )


CUDA = make_backend("cuda", lambda tensor: tensor.is_cuda)
MPS = make_backend("mps", lambda tensor: tensor.is_mps)
XPU = make_backend("xpu", lambda tensor: tensor.is_xpu)
