"""The plain-torch back end, for any device and any codebook. It never rounds activations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..tensor.codebooks import CODEBOOKS
from ..tensor.groups import row_slabs
from ..tensor.scheme import TRELLIS
from .interface import Backend
from .resident import ResidentWeight, from_stream
from .stacks import by_expert, one_expert, with_input_scales

# The most dense values that exist at once. On a CPU they stay in cache. Other devices want few, large launches.
_CPU_SLAB, _DEVICE_SLAB = 1 << 21, 1 << 25

RowLookup = Callable[[ResidentWeight, Tensor], Tensor]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def rows(w: ResidentWeight, index: Tensor) -> Tensor:
    """Dequantizes some rows, as fp32 `[len(index), in]`."""
    return from_stream(w).dequantize(index).mul_(w.gain)


def dense_slab(lookup: RowLookup, w: ResidentWeight, slab: slice) -> Tensor:
    return lookup(w, torch.arange(slab.start, slab.stop, device=w.qweight.device))


def is_accelerated(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def slabs(w: ResidentWeight, rows: int | None = None) -> list[slice]:
    """Cuts the weight's rows, or that many rows of its width, into runs that are dequantized at once."""
    elements = _DEVICE_SLAB if is_accelerated(w.qweight) else _CPU_SLAB
    return list(row_slabs(w.out_features if rows is None else rows, w.in_features, elements))


def _product_dtype(x: Tensor) -> torch.dtype:
    """A GPU multiplies 16-bit floats far faster than fp32, and a CPU far slower."""
    return x.dtype if is_accelerated(x) else torch.promote_types(x.dtype, torch.float32)


def linear(x: Tensor, w: ResidentWeight, bias: Tensor | None, lookup: RowLookup = rows) -> Tensor:
    """Returns `x @ w.T + bias`, one slab of the weight at a time."""
    inputs = x.to(_product_dtype(x))
    y = x.new_empty((*x.shape[:-1], w.out_features))
    with torch.autocast(x.device.type, enabled=False):
        for slab in slabs(w):
            part = inputs @ dense_slab(lookup, w, slab).to(inputs.dtype).T
            y[..., slab] = part if bias is None else part.add_(bias[slab])
    return y


def input_grad(grad: Tensor, w: ResidentWeight, lookup: RowLookup = rows) -> Tensor:
    """Returns `grad @ w`, one slab of the weight at a time. The slabs are added in fp32."""
    flat = grad.reshape(-1, w.out_features).to(_product_dtype(grad))
    total = flat.new_zeros((flat.shape[0], w.in_features), dtype=torch.promote_types(grad.dtype, torch.float32))
    for slab in slabs(w):
        dense = dense_slab(lookup, w, slab).to(flat.dtype)
        if flat.dtype == total.dtype:
            total.addmm_(flat[:, slab], dense)
        else:
            total += flat[:, slab] @ dense
    return total.to(grad.dtype).view(*grad.shape[:-1], w.in_features)


def expert_linear(x: Tensor, w: ResidentWeight, expert_index: Tensor, height: int) -> Tensor:
    """Multiplies `x[i]` by expert `expert_index[i]`, with no wait for the device.

    The stack has no input scale. An index that names no expert gives zeros.
    """
    experts = w.out_features // height
    inputs = x.to(torch.promote_types(x.dtype, torch.float32))
    y = x.new_zeros((len(x), height))
    # One pass for each token or for each expert, whichever are fewer.
    if len(x) < experts:
        passes = [(slice(i, i + 1), expert) for i, expert in enumerate(expert_index.long().clamp(0, experts - 1))]
    else:
        passes = [(slice(None), expert) for expert in torch.arange(experts, device=x.device)]
    with torch.autocast(x.device.type, enabled=False):
        for tokens, expert in passes:
            chosen = (expert_index[tokens] == expert)[:, None]
            for slab in slabs(w, height):
                dense = rows(w, expert * height + torch.arange(slab.start, slab.stop, device=x.device))
                y[tokens, slab] = torch.where(chosen, inputs[tokens] @ dense.to(inputs.dtype).T, y[tokens, slab])
    return y


def _stack_linear(x: Tensor, w: ResidentWeight, index: Tensor, height: int, int8: bool) -> Tensor:
    if not x.is_cpu and w.codebook != TRELLIS:
        return with_input_scales(expert_linear, x, w, index, height)
    return by_expert(x, index, w.out_features // height, lambda part, e: linear(part, one_expert(w, e, height), None))


BACKEND = Backend(
    device_type=None,
    is_on_device=lambda tensor: True,
    codebooks=CODEBOOKS,
    name=lambda device, w: "torch",
    linear=lambda x, w, bias, int8: linear(x, w, bias),
    input_grad=input_grad,
    rows=rows,
    expert_linear=_stack_linear,
    takes_shared_scales=True,
)
