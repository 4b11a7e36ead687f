"""The plain-torch path, for any device. It never rounds activations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..tensor.weight import QuantWeight, row_slabs
from .resident import ResidentWeight, as_bytes, as_floats

# The most dense values that exist at once.
SLAB_ELEMENTS = 1 << 21

RowLookup = Callable[[ResidentWeight, Tensor], Tensor]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def to_resident(weight: QuantWeight) -> ResidentWeight:
    input_scale = None if weight.input_scale is None else as_bytes(weight.input_scale)
    sizes = (weight.out_features, weight.in_features, weight.bits, weight.group_size)
    zero_point = weight.zero_point
    if zero_point is not None and zero_point.is_floating_point():
        zero_point = as_bytes(zero_point)
    return ResidentWeight(weight.qweight, as_bytes(weight.scale), zero_point, input_scale, *sizes)


def to_stored(w: ResidentWeight) -> QuantWeight:
    input_scale = None if w.input_scale is None else as_floats(w.input_scale)
    return QuantWeight(w.qweight, as_floats(w.scale), w.zeros(), input_scale, w.in_features, w.bits, w.group_size)


def rows(w: ResidentWeight, index: Tensor) -> Tensor:
    """fp32 `[len(index), in]`."""
    return to_stored(w).rows(index).dequantize().mul_(w.gain)


def dense_slab(lookup: RowLookup, w: ResidentWeight, slab: slice) -> Tensor:
    return lookup(w, torch.arange(slab.start, slab.stop, device=w.qweight.device))


def slabs(w: ResidentWeight) -> list[slice]:
    return list(row_slabs(w.out_features, w.in_features, SLAB_ELEMENTS))


def linear(x: Tensor, w: ResidentWeight, bias: Tensor | None, lookup: RowLookup = rows) -> Tensor:
    """`x @ w.T + bias`, summed in fp32 one slab of the weight at a time."""
    inputs = x.to(torch.promote_types(x.dtype, torch.float32))
    y = x.new_empty((*x.shape[:-1], w.out_features))
    with torch.autocast(x.device.type, enabled=False):
        for slab in slabs(w):
            part = inputs @ dense_slab(lookup, w, slab).to(inputs.dtype).T
            y[..., slab] = part if bias is None else part.add_(bias[slab])
    return y


def input_grad(grad: Tensor, w: ResidentWeight, lookup: RowLookup = rows) -> Tensor:
    """`grad @ w`, in the same way."""
    flat = grad.reshape(-1, w.out_features).to(torch.promote_types(grad.dtype, torch.float32))
    total = flat.new_zeros((flat.shape[0], w.in_features))
    for slab in slabs(w):
        total.addmm_(flat[:, slab], dense_slab(lookup, w, slab).to(flat.dtype))
    return total.to(grad.dtype).view(*grad.shape[:-1], w.in_features)


def expert_linear(x: Tensor, w: ResidentWeight, expert_index: Tensor, height: int) -> Tensor:
    """`x[i]` times the `height` rows of expert `expert_index[i]`. No shape depends on the indices' values."""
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
