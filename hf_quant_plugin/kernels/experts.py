"""The product with a stack of experts: one weight of `[experts * height, in]`, of which each row of the input
meets one part. Its `input_scale` is `[experts, in]`."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from . import cpu, ops
from .resident import ResidentWeight, as_floats

_CALL = f"Tensor index, int height, {ops._WEIGHT}"
# Up to this many rows, sorting them by expert costs more than reading an expert twice now and then.
MOST_UNSORTED = 16


def one_expert(w: ResidentWeight, expert: int, height: int) -> ResidentWeight:
    """A view, in either layout."""
    size = height // 8 if w.is_tiled else height
    part = slice(expert * size, (expert + 1) * size)
    zero_point = None if w.zero_point is None else w.zero_point[part]
    input_scale = None if w.input_scale is None else w.input_scale[expert]
    return ResidentWeight(w.qweight[part], w.scale[part], zero_point, input_scale, height, *w[5:])


def _chosen(index: Tensor, experts: int) -> list[int]:
    chosen = index.tolist()
    if (lowest := min(chosen)) < 0 or max(chosen) >= experts:
        raise IndexError(f"Expert {lowest if lowest < 0 else max(chosen)} was chosen, and there are {experts}.")
    return chosen


def by_expert(x: Tensor, index: Tensor, experts: int, product: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Calls `product` once for each expert in `index`, on the rows of `x` that chose it."""
    chosen = _chosen(index, experts)
    runs = [(expert, len(list(run))) for expert, run in groupby(chosen)]
    if len(runs) > len(set(chosen)):
        index, order = index.sort(stable=True)
        return by_expert(x[order], index, experts, product)[order.argsort()]
    parts = x.split([size for _, size in runs])
    return torch.cat([product(part, expert) for part, (expert, _) in zip(parts, runs, strict=True)])


def _in_one_call(x: Tensor, index: Tensor, height: int, w: ResidentWeight, int8: bool) -> Tensor:
    count, order = len(_chosen(index, w.out_features // height)), None
    if count > MOST_UNSORTED:
        index, order = index.sort(stable=True)
        x = x[order]
    y = x.new_empty((count, height))
    call = (index.long().contiguous(), x.contiguous(), y, count, cpu._DTYPES[x.dtype], int8)
    cpu._C.experts(*_stack(w, height), *call)
    return y if order is None else torch.empty_like(y).index_copy_(0, order, y)


def _stack(w: ResidentWeight, height: int) -> tuple[Any, ...]:
    return cpu.isa, torch.get_num_threads(), *w[:3], None, *w[4:], height, w.input_scale


def mixture(
    x: Tensor,
    index: Tensor,
    shares: Tensor,
    first: ResidentWeight,
    last: ResidentWeight,
    experts: int,
    activation: int,
    int8: bool,
) -> Tensor:
    """On the CPU, token by token: the MLPs of the experts in `index`, added up with `shares`. Both are `[n, k]`."""
    y = x.new_empty((len(x), last.out_features // experts))
    stacks = *_stack(first, first.out_features // experts), *_stack(last, y.shape[1])
    cpu._C.mixture(*stacks, activation, int8, *index.shape, index.contiguous(), shares.contiguous(), x.contiguous(), y)
    return y


def _linear(x: Tensor, index: Tensor, height: int, w: ResidentWeight, int8: bool) -> Tensor:
    if not len(x):
        return x.new_empty((0, height))
    if w.is_tiled and x.dtype in cpu._DTYPES and (int8 or len(x) <= MOST_UNSORTED):
        return _in_one_call(x, index, height, w, int8)
    if x.is_cpu:  # an offloaded weight is repacked, and so only the chosen experts of it
        return by_expert(
            x, index, w.out_features // height, lambda part, e: ops._linear(part, one_expert(w, e, height), None, int8)
        )
    if w.input_scale is None:
        return ops.gpu_expert_linear(x, w, index, height)
    scaled, w = x * as_floats(w.input_scale)[index], w._replace(input_scale=None)
    if x.dtype != torch.float16:
        return ops.gpu_expert_linear(scaled.to(x.dtype), w, index, height)
    excess = scaled.abs().amax(-1, keepdim=True).div_(2**15).clamp_(min=1)  # the scale may take x past fp16
    return ops.gpu_expert_linear((scaled / excess).half(), w, index, height).mul_(excess)


@torch.library.custom_op(
    "hf_quant_plugin::expert_linear", mutates_args=(), schema=f"(Tensor x, bool int8, {_CALL}) -> Tensor"
)
def _linear_op(x: Tensor, int8: bool, index: Tensor, height: int, *weight: Any) -> Tensor:
    return _linear(x, index, height, ResidentWeight(*weight), int8)


@torch.library.custom_op(
    "hf_quant_plugin::expert_input_grad", mutates_args=(), schema=f"(Tensor grad, {_CALL}) -> Tensor"
)
def _input_grad_op(grad: Tensor, index: Tensor, height: int, *weight: Any) -> Tensor:
    w = ResidentWeight(*weight)
    if not len(grad):
        return grad.new_empty((0, w.in_features))
    return by_expert(
        grad, index, w.out_features // height, lambda part, e: ops._input_grad_op(part, *one_expert(w, e, height))
    )


@_linear_op.register_fake
def _linear_shape(x: Tensor, int8: bool, index: Tensor, height: int, *weight: Any) -> Tensor:
    return x.new_empty((x.shape[0], height))


@_input_grad_op.register_fake
def _input_grad_shape(grad: Tensor, index: Tensor, height: int, *weight: Any) -> Tensor:
    return grad.new_empty((grad.shape[0], ResidentWeight(*weight).in_features))


def _keep_packed_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[2], *inputs[4:8])
    ctx.height, ctx.sizes = inputs[3], inputs[8:]


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    index, *tensors = ctx.saved_tensors
    call = (index, ctx.height, *tensors, *ctx.sizes)
    return _input_grad_op(grad, *call), None, *(None for _ in call)


_linear_op.register_autograd(_linear_backward, setup_context=_keep_packed_weight)


def expert_linear(x: Tensor, w: ResidentWeight, index: Tensor, height: int, int8: bool) -> Tensor:
    """`[n, height]`: row `i` is `x[i]` times the matrix of expert `index[i]`. No other expert is read."""
    if x.shape != (*index.shape, w.in_features) or not x.is_floating_point():
        raise ValueError(
            f"The input is {x.dtype} {list(x.shape)}; these experts take floats {[*index.shape, w.in_features]}."
        )
    device = "cpu" if x.is_cpu else x.device.type
    if not x.is_meta and torch.is_autocast_enabled(device):
        x = x.to(torch.get_autocast_dtype(device))
    if torch.is_grad_enabled() and x.requires_grad:
        return _linear_op(x, False, index, height, *w)
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta or torch._C._get_tracing_state():
        return _linear_op(x, int8, index, height, *w)
    return _linear(x, index, height, w, int8)
