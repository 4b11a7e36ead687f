"""Calls into the C kernel for parts of a model that run by themselves. csrc/fused.h says what each computes."""

import torch
from torch import Tensor

from .. import cpu
from .steps import Experts, Norm

DTYPES = tuple(cpu.DTYPE_CODES)


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    y = torch.empty_like(x := x.contiguous())
    cpu._C.normed(cpu.isa, torch.get_num_threads(), x, x.numel() // norm.width, norm, y)
    return y


def dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x.new_empty((*x.shape[:-1], len(weight)))
    sizes = (x.shape[:-1].numel(), *weight.shape)
    cpu._C.dense(cpu.isa, torch.get_num_threads(), x.float().contiguous(), weight, bias, y, *sizes)
    return y


def mixture(x: Tensor, index: Tensor, routing_weights: Tensor, experts: Experts) -> Tensor:
    """Adds up the MLPs of each token's experts. `index` and `routing_weights` are `[tokens, chosen]`."""
    y = x.new_empty((len(x), experts.down.height), dtype=torch.float32)
    tensors = (index.contiguous(), routing_weights.float().contiguous(), x.float().contiguous(), y)
    cpu._C.mixture(cpu.isa, torch.get_num_threads(), experts, *index.shape, *tensors)
    return y.to(x.dtype)
