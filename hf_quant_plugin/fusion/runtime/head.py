"""Runs a dense 16-bit head on the CPU, where torch's own product is several times slower than memory allows."""

from functools import cache

import torch
from torch import Tensor, nn

from ...kernels import cpu
from ...kernels.cpu import fused
from ...tensor.weight import row_slabs

_MOST_NATIVE_ROWS = 16
_SLAB_ELEMENTS = 1 << 21


@cache
def _torch_is_fast(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for the dtype, with which torch is fast on many rows."""
    if cpu.ISAS[0] == "avx2":
        return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def multiply_dense_head(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Returns `x @ weight.T + bias`, or None if torch should compute it."""
    is_plain = type(x) is Tensor and type(weight) is nn.Parameter and x.is_cpu and weight.is_cpu
    if not is_plain or x.dtype != weight.dtype or x.dtype not in (torch.float16, torch.bfloat16):
        return None
    if x.shape[-1:] != weight.shape[1:] or not weight.is_contiguous():
        return None
    if x.shape[:-1].numel() <= _MOST_NATIVE_ROWS:
        return fused.dense(x, weight, bias)
    return None if _torch_is_fast(x.dtype) else _multiply_in_fp32_slabs(x, weight, bias)


def _multiply_in_fp32_slabs(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    inputs, y = x.float(), x.new_empty((*x.shape[:-1], len(weight)))
    for slab in row_slabs(len(weight), weight.shape[1], _SLAB_ELEMENTS):
        y[..., slab] = nn.functional.linear(inputs, weight[slab].float(), None if bias is None else bias[slab].float())
    return y
