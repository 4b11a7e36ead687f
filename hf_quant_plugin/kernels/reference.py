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

# The most dense values that exist at once.
SLAB_ELEMENTS = 1 << 21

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


def slabs(w: ResidentWeight) -> list[slice]:
    return list(row_slabs(w.out_features, w.in_features, SLAB_ELEMENTS))


def linear(x: Tensor, w: ResidentWeight, bias: Tensor | None, lookup: RowLookup = rows) -> Tensor:
    """Returns `x @ w.T + bias`, summed in fp32 one slab of the weight at a time."""
    inputs = x.to(torch.promote_types(x.dtype, torch.float32))
    y = x.new_empty((*x.shape[:-1], w.out_features))
    with torch.autocast(x.device.type, enabled=False):
        for slab in slabs(w):
            part = inputs @ dense_slab(lookup, w, slab).to(inputs.dtype).T
            y[..., slab] = part if bias is None else part.add_(bias[slab])
    return y


def input_grad(grad: Tensor, w: ResidentWeight, lookup: RowLookup = rows) -> Tensor:
    """Returns `grad @ w`, summed in fp32 one slab of the weight at a time."""
    flat = grad.reshape(-1, w.out_features).to(torch.promote_types(grad.dtype, torch.float32))
    total = flat.new_zeros((flat.shape[0], w.in_features))
    for slab in slabs(w):
        total.addmm_(flat[:, slab], dense_slab(lookup, w, slab).to(flat.dtype))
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
            for slab in row_slabs(height, w.in_features, SLAB_ELEMENTS):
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
