"""Forward-mode differentiation and `torch.func`, which torch's custom ops do not support."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

Product = Callable[[Tensor], Tensor]


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is in progress."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def refuse_transformed(tensor: Tensor, what: str, fix: str) -> None:
    """Raises if `torch.func` has wrapped a tensor that a kernel has to read as it is."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise NotImplementedError(f"torch.func transforms (vmap, grad, jvp and the rest) do not support {what}. {fix}")


class _Context(Protocol):
    product: Product
    transposed: Product


class LinearMap(torch.autograd.Function):
    """Applies `product`, which is linear in its input. So each derivative is `product` again, or its transpose."""

    @staticmethod
    def forward(x: Tensor, product: Product, transposed: Product) -> Tensor:
        return product(x.detach())

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Tensor, Product, Product], output: Tensor) -> None:
        _, ctx.product, ctx.transposed = inputs

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None, None]:
        return LinearMap.apply(grad, ctx.transposed, ctx.product), None, None

    @staticmethod
    def jvp(ctx: _Context, tangent: Tensor, *_: None) -> Tensor:
        return LinearMap.apply(tangent, ctx.product, ctx.transposed)

    @staticmethod
    def vmap(_: object, axes: tuple[int, ...], x: Tensor, product: Product, transposed: Product) -> tuple[Tensor, int]:
        return LinearMap.apply(x.movedim(axes[0], 0), product, transposed), 0
