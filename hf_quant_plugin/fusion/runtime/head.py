"""Runs a dense 16-bit head on the CPU, where torch's own product is several times slower than memory allows."""

from functools import cache

import torch
from torch import Tensor, nn

from ...kernels import cpu
from ...kernels.cpu import fused
from ...tensor.groups import row_slabs
from ..modules import runs_stock_linear
from .obstacles import find_fault_for_kernel

_MOST_NATIVE_ROWS = 16
_SLAB_ELEMENTS = 1 << 21


@cache
def _torch_is_fast(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for the dtype, with which torch is fast on many rows."""
    if "avx2" in cpu.ISAS:
        return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def multiply_dense_head(x: Tensor, head: nn.Linear) -> Tensor | None:
    """Returns `head(x)`, or None if torch should compute it."""
    if type(x) is not Tensor or x.dtype not in (torch.float16, torch.bfloat16) or not x.is_cpu:
        return None
    weight, bias = head.weight, head.bias
    if x.layout != torch.strided or x.is_nested or not _is_readable(weight, x.dtype) or not runs_stock_linear():
        return None
    if x.shape[-1:] != weight.shape[1:] or not weight.numel():
        return None
    if bias is not None and not (_is_readable(bias, x.dtype) and bias.shape == weight.shape[:1]):
        return None
    if x.shape[:-1].numel() <= _MOST_NATIVE_ROWS:
        return fused.dense(x, weight, bias)
    return None if _torch_is_fast(x.dtype) else _multiply_in_fp32_slabs(x, weight, bias)


def _is_readable(tensor: Tensor, dtype: torch.dtype) -> bool:
    return (
        type(tensor) is nn.Parameter and tensor.dtype == dtype and tensor.is_cpu and not find_fault_for_kernel(tensor)
    )


def _multiply_in_fp32_slabs(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    inputs, y = x.float(), x.new_empty((*x.shape[:-1], len(weight)))
    for slab in row_slabs(len(weight), weight.shape[1], _SLAB_ELEMENTS):
        y[..., slab] = nn.functional.linear(inputs, weight[slab].float(), None if bias is None else bias[slab].float())
    return y
