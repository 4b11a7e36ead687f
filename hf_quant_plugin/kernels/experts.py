"""The product with a stack of experts, declared once, with its rules for autograd and torch.compile."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..tensor.weight import KERNEL_TENSORS
from . import ops
from .backends import backend_for_product
from .differentiation import LinearMap, is_transforming, refuse_transformed
from .resident import OP_SCHEMA, ResidentWeight, from_op_arguments
from .stacks import by_expert, one_expert


def expert_linear(x: Tensor, w: ResidentWeight, index: Tensor, height: int, int8: bool) -> Tensor:
    """Returns `[n, height]`, whose row `i` is `x[i]` times the matrix of expert `index[i]`. No other expert is read."""
    if x.shape != (*index.shape, w.in_features) or not x.is_floating_point():
        raise ValueError(
            f"The input is {x.dtype} {list(x.shape)}; these experts take floats {[*index.shape, w.in_features]}."
        )
    if index.dim() != 1 or w.out_features % height:
        raise ValueError(
            f"The index is {list(index.shape)}; experts of {height} outputs in a "
            f"{w.out_features} x {w.in_features} weight take one index for each row."
        )
    x = ops.autocast_input(x)
    if not torch.compiler.is_compiling() and is_transforming():
        return _transformed_linear(x, w, index, height)
    if torch.is_grad_enabled() and x.requires_grad:
        return _linear_op(x, False, height, index, *w.op_arguments())
    if ops.is_traced(x):
        return _linear_op(x, int8, height, index, *w.op_arguments())
    return _run_linear(x, w, index, height, int8)


def _transformed_linear(x: Tensor, w: ResidentWeight, index: Tensor, height: int) -> Tensor:
    for tensor in (x, index, w.qweight):
        refuse_transformed(tensor, "packed experts", "Use torch.autograd, or load the experts dense with skip.")
    stack = (height, index, *w.op_arguments())
    return LinearMap.apply(x, lambda x: _linear_op(x, False, *stack), lambda grad: _input_grad_op(grad, *stack))


def _run_linear(x: Tensor, w: ResidentWeight, index: Tensor, height: int, int8: bool) -> Tensor:
    if not len(x):
        return x.new_empty((0, height))
    w = ops.in_device_layout(w)
    return backend_for_product(w).expert_linear(x, w, index, height, int8)


_STACK_SCHEMA = f"int height, Tensor index, {OP_SCHEMA}"


@torch.library.custom_op(
    "hf_quant_plugin::expert_linear", mutates_args=(), schema=f"(Tensor x, bool int8, {_STACK_SCHEMA}) -> Tensor"
)
def _linear_op(x: Tensor, int8: bool, height: int, index: Tensor, *weight: object) -> Tensor:
    return _run_linear(x, from_op_arguments(weight), index, height, int8)


@torch.library.custom_op(
    "hf_quant_plugin::expert_input_grad", mutates_args=(), schema=f"(Tensor grad, {_STACK_SCHEMA}) -> Tensor"
)
def _input_grad_op(grad: Tensor, height: int, index: Tensor, *weight: object) -> Tensor:
    w = from_op_arguments(weight)
    if not len(grad):
        return grad.new_empty((0, w.in_features))

    def product(part: Tensor, expert: int) -> Tensor:
        return ops.input_grad_op(part, *one_expert(w, expert, height).op_arguments())

    return by_expert(grad, index, w.out_features // height, product)


@_linear_op.register_fake
def _linear_shape(x: Tensor, int8: bool, height: int, index: Tensor, *weight: object) -> Tensor:
    return x.new_empty((x.shape[0], height))


@_input_grad_op.register_fake
def _input_grad_shape(grad: Tensor, height: int, index: Tensor, *weight: object) -> Tensor:
    return grad.new_empty((grad.shape[0], from_op_arguments(weight).in_features))


def _save_stack(ctx: ops.GradContext, stack: Sequence[object]) -> None:
    height, *index_and_weight = stack
    ops.save_arguments(ctx, [*index_and_weight, height], tensor_count=1 + len(KERNEL_TENSORS))


def _saved_stack(ctx: ops.GradContext) -> tuple[object, ...]:
    *index_and_weight, height = ops.saved_arguments(ctx)
    return height, *index_and_weight


def _linear_context(ctx: ops.GradContext, inputs: Sequence[object], output: Tensor) -> None:
    _x, _int8, *stack = inputs
    _save_stack(ctx, stack)


def _linear_backward(ctx: ops.GradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    stack = _saved_stack(ctx)
    return _input_grad_op(grad, *stack), None, *(None for _ in stack)


def _input_grad_context(ctx: ops.GradContext, inputs: Sequence[object], output: Tensor) -> None:
    _grad, *stack = inputs
    _save_stack(ctx, stack)


def _input_grad_backward(ctx: ops.GradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    stack = _saved_stack(ctx)
    return _linear_op(grad, False, *stack), *(None for _ in stack)


_linear_op.register_autograd(_linear_backward, setup_context=_linear_context)
_input_grad_op.register_autograd(_input_grad_backward, setup_context=_input_grad_context)
