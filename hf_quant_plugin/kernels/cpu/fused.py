"""Calls into the C kernel for the parts of a block. csrc/fused.h says what each computes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import cpu

ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "relu", "relu2")
ROTARY_STYLES = ("halves", "pairs", "pairs from the first half")
DTYPES = tuple(cpu.DTYPE_CODES)
_NO_MASK = (None, False, 1, 1, 1)

# Each layer's own parameter dict and QuantState attributes, so that later changes to either are seen.
Layers = tuple[tuple[dict[str, Any], dict[str, Any]], ...]


class Norm(NamedTuple):
    parameters: dict[str, Any]
    weight: str | None
    bias: str | None
    width: int
    eps: float
    offset: float
    centre: bool


class Branch(NamedTuple):
    first: Layers
    activation: int
    last: Layers
    before: Norm | None = None
    after: Norm | None = None
    factor: float = 1.0


class Heads(NamedTuple):
    before: Norm | None
    layers: Layers
    query_norm: Norm | None
    key_norm: Norm | None
    heads: int
    key_heads: int
    width: int
    rotary: int
    turned: int


def layers(module: Any, names: Iterable[str]) -> Layers:
    return tuple((layer._parameters, vars(layer.quant)) for layer in map(module.get_submodule, names))


def branch(x: Tensor, spec: Branch, residual: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    if residual is None:
        y = x.new_empty((*x.shape[:-1], spec.last[0][1]["out_features"]), dtype=dtype)
    else:
        y = torch.empty_like(residual := residual.contiguous())
    rows = y.numel() // spec.last[0][1]["out_features"]
    cpu._C.branch(cpu.isa, torch.get_num_threads(), x.contiguous(), rows, spec, residual, y)
    return y


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    y = torch.empty_like(x := x.contiguous())
    cpu._C.normed(cpu.isa, torch.get_num_threads(), x, x.numel() // norm.width, norm, y)
    return y


def heads(x: Tensor, spec: Heads, cos: Any, sin: Any, key: Tensor, value: Tensor) -> Tensor:
    """Fills `key` and `value`, and gives the queries in fp32."""
    batch, tokens, _ = x.shape
    query = x.new_empty((batch, spec.heads, tokens, spec.width), dtype=torch.float32)
    tables = (1, None, None) if cos is None else (cos.shape[0], cos.contiguous(), sin.contiguous())
    cpu._C.heads(cpu.isa, torch.get_num_threads(), x.contiguous(), batch, tokens, spec, *tables, query, key, value)
    return query


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    cap: float,
    is_causal: bool,
    if_no_key: float = 0.0,
) -> Tensor:
    """Returns fp32 `[batch, tokens, heads * width]`. A query that sees no key gets `if_no_key`, which is 0 or NaN."""
    batch, count, tokens, width = query.shape
    y = query.new_empty((batch, tokens, count * width))
    masking = (
        _NO_MASK if mask is None else (mask.contiguous(), mask.dtype == torch.bool, *mask.shape[:2], mask.shape[3])
    )
    tensors, sizes = (query, key.contiguous(), value.contiguous(), y), (batch, count, tokens, width, *key.shape[1:3])
    cpu._C.attend(cpu.isa, torch.get_num_threads(), *tensors, *sizes, scale, cap, is_causal, *masking, if_no_key)
    return y


def dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = x.new_empty((*x.shape[:-1], len(weight)))
    sizes = (x.shape[:-1].numel(), *weight.shape)
    cpu._C.dense(cpu.isa, torch.get_num_threads(), x.float().contiguous(), weight, bias, y, *sizes)
    return y
