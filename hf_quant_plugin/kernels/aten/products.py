"""The table of torch's packed products: what each takes, and how it is called."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..resident import Layout, ResidentWeight
from .tables import Tables, grid_of, int4_group_size, is_evenly_spaced, nibble_grid

# An offset below this share of a step is only the rounding of fp32.
_NO_OFFSET = 1e-4


@dataclass(frozen=True)
class Product:
    name: str
    layout: Layout
    fits: Callable[[ResidentWeight], bool]  # takes a weight with evenly spaced levels, in any layout
    make_tables: Callable[[ResidentWeight, torch.dtype], Tables]
    call: Callable[[Tensor, Tensor, Tables], Tensor]  # takes `[rows, inputs]`, the codes and the tables
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32)
    # With more rows, dequantizing is taken to be faster. These limits come from counting bytes, not from timings.
    most_rows: int = sys.maxsize
    runs_on: Callable[[torch.device], bool] = lambda device: True

    def dtype_for(self, dtype: torch.dtype | None) -> torch.dtype:
        """Returns the dtype that it computes in, for inputs of `dtype`."""
        return dtype if dtype in self.dtypes else self.dtypes[0]

    def multiply(self, x: Tensor, codes: Tensor, tables: Tables) -> Tensor:
        """Returns `[rows, out]` for `x` of `[rows, in]`, which has the dtype of the tables."""
        factor = tables.input_factor
        if factor is not None:
            x = x * factor if factor.dim() == 1 else (x[..., None] * factor).flatten(1)
        y = self.call(x.contiguous(), codes, tables)
        if tables.mean_weights is None:
            return y
        return torch.addmm(y, x.unflatten(1, (len(tables.mean_weights), -1)).mean(-1), tables.mean_weights)


def _cast(values: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if values is None else values.to(dtype)


def _mean_weights(offset: Tensor, scale: Tensor, group_size: int, dtype: torch.dtype) -> Tensor | None:
    """Means are used, and not sums, as those could overflow fp16."""
    is_needed = (offset.abs() > _NO_OFFSET * scale.abs()).any()
    return (offset * group_size).T.to(dtype).contiguous() if is_needed else None


# `_weight_int4pack_mm`, in which a code stands for `(code - 8) * scale + zero`.


def _fits_int4(w: ResidentWeight) -> bool:
    return w.bits in (4, 8) and w.out_features % 8 == 0 and int4_group_size(w) is not None


def _int4_tables(w: ResidentWeight, dtype: torch.dtype) -> Tables:
    scale, offset, factor = nibble_grid(w)
    return Tables(_cast(factor, dtype), torch.stack([scale.T, (offset + 8 * scale).T], -1).to(dtype).contiguous())


def _call_int4(x: Tensor, codes: Tensor, tables: Tables) -> Tensor:
    groups, outputs, _ = tables.scales.shape
    blocks = codes.shape[-1] if codes.dim() == 5 else 1  # Metal wants this shape too, but reads a checkpoint's layout
    return torch._weight_int4pack_mm(x, codes.view(outputs // 8, -1, 32, blocks), x.shape[1] // groups, tables.scales)


def _has_bf16_tensor_cores(device: torch.device) -> bool:
    """On older cards the kernel fails an assertion, which ends the CUDA context. AMD's build has another layout."""
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


# The form for Intel's GPUs, in which it stands for `(code - zero) * scale`, with whole zero points.


def _xpu_tables(w: ResidentWeight, dtype: torch.dtype) -> Tables:
    scale, offset, factor = nibble_grid(w)
    zeros = (-offset / scale).nan_to_num(0.0).round().clamp(0, 15)
    left_over = _mean_weights(offset + zeros * scale, scale, w.in_features * w.bits // 4 // scale.shape[1], dtype)
    return Tables(_cast(factor, dtype), scale.T.to(dtype).contiguous(), zeros.T.to(torch.int8).contiguous(), left_over)


def _call_xpu(x: Tensor, codes: Tensor, tables: Tables) -> Tensor:
    assert tables.zeros is not None
    group_size = x.shape[1] // len(tables.scales)
    return torch._weight_int4pack_mm_with_scales_and_zeros(x, codes, group_size, tables.scales, tables.zeros)


# `_weight_int8pack_mm`, which has signed codes and one scale for each row.


def _fits_int8(w: ResidentWeight) -> bool:
    return w.bits == 8 and w.group_size >= w.in_features and w.in_features % 32 == 0 and w.out_features % 32 == 0


def _int8_tables(w: ResidentWeight, dtype: torch.dtype) -> Tables:
    scale, offset, factor = grid_of(w)
    left_over = _mean_weights(offset + 128 * scale, scale, w.in_features, dtype)
    return Tables(_cast(factor, dtype), scale.flatten().to(dtype), mean_weights=left_over)


def _call_int8(x: Tensor, codes: Tensor, tables: Tables) -> Tensor:
    return torch._weight_int8pack_mm(x, codes, tables.scales).to(x.dtype)  # CUDA's returns fp32


_INT4 = Product("int4", Layout.STREAM, _fits_int4, _int4_tables, _call_int4)
_INT8 = Product("int8", Layout.SIGNED, _fits_int8, _int8_tables, _call_int8)

# By the type of device. A weight gets the first that takes it.
PRODUCTS = {
    "mps": (_INT8, replace(_INT4, most_rows=32)),
    "xpu": (_INT8, replace(_INT4, make_tables=_xpu_tables, call=_call_xpu)),
    "cuda": (
        replace(
            _INT4, layout=Layout.FRAGMENTS, dtypes=(torch.bfloat16,), most_rows=256, runs_on=_has_bf16_tensor_cores
        ),
        replace(_INT8, most_rows=8),
    ),
}


def products_for(w: ResidentWeight, device_type: str) -> list[Product]:
    """Returns the products that take the weight's scheme and shape, the best first."""
    if not is_evenly_spaced(w.codebook) or w.shares_scales:
        return []
    return [product for product in PRODUCTS[device_type] if product.fits(w)]
