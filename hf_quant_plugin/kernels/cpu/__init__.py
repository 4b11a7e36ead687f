"""The C kernel: its layout, and calls into it. csrc/kernel.h describes the tiles."""

import ctypes
import importlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...tensor.packing import packed_words
from ...tensor.weight import QuantWeight
from .. import reference
from ..huge_pages import empty_words
from ..resident import ResidentWeight, as_bytes, as_floats

_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
# With exact activations and more rows than this, torch's matmul on dequantized slabs is faster.
_MAX_EXACT_ROWS = 32


def _load() -> Any:
    extension = importlib.import_module("._cpu", __package__)
    # Running on torch's own pool, through its stable C interface, adds no threads to the process.
    folder = Path(torch.__file__).parent / "lib"
    names = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
    library = ctypes.CDLL(next((str(folder / name) for name in names if (folder / name).exists()), names[0]))
    extension.use_pool(ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value)
    extension.use_dtypes(tuple(_DTYPES))
    return extension


try:
    _C, UNAVAILABLE = _load(), None
except (ImportError, OSError, AttributeError) as error:
    _C, UNAVAILABLE = None, str(error)

ISAS: tuple[str, ...] = _C.ISAS if _C else ()  # what this CPU runs, best first
isa = 0  # the one in use


def _tile_groups(values: Tensor) -> Tensor:
    """`[out, groups]` -> `[tiles, groups, 8]`."""
    if len(values) % 8:
        values = pad(values, (0, 0, 0, -len(values) % 8))
    return values.reshape(-1, 8, values.shape[1]).transpose(1, 2).contiguous()


def _untile_groups(values: Tensor, out_features: int) -> Tensor:
    return values.transpose(1, 2).reshape(-1, values.shape[1])[:out_features].contiguous()


def to_resident(weight: QuantWeight) -> ResidentWeight:
    w = reference.to_resident(weight)
    tiles = empty_words((-(-w.out_features // 8), -(-w.in_features // 32), w.bits, 8))
    _C.repack(torch.get_num_threads(), w.qweight.contiguous(), tiles, w.out_features, w.in_features, w.bits, True)
    zero_point = None if weight.zero_point is None else _tile_groups(weight.zero_point)
    return w._replace(
        qweight=tiles,
        scale=as_bytes(_tile_groups(weight.scale)),
        zero_point=as_bytes(zero_point) if zero_point is not None and zero_point.is_floating_point() else zero_point,
        # A copy lets go of the checkpoint's mapping, and is aligned.
        input_scale=None if w.input_scale is None else w.input_scale.clone(),
    )


def to_stored(w: ResidentWeight) -> QuantWeight:
    stream = w.qweight.new_empty((w.out_features, packed_words(w.in_features, w.bits)))
    if not stream.is_meta:
        _C.repack(torch.get_num_threads(), stream, w.qweight, w.out_features, w.in_features, w.bits, False)
    scale = _untile_groups(as_floats(w.scale), w.out_features)
    if (zero_point := w.zero_point) is not None:
        zero_point = _untile_groups(as_floats(zero_point) if zero_point.dim() == 4 else zero_point, w.out_features)
    return reference.to_stored(w._replace(qweight=stream, scale=scale, zero_point=zero_point))


def rows(w: ResidentWeight, index: Tensor) -> Tensor:
    dense = index.new_empty((len(index), w.in_features), dtype=torch.float32)
    _C.rows(isa, torch.get_num_threads(), *w, index.long().contiguous(), dense, len(index))
    return dense


def linear(x: Tensor, w: ResidentWeight, bias: Tensor | None, int8: bool) -> Tensor:
    count, dtype = x.numel() // w.in_features, _DTYPES.get(x.dtype)
    if dtype is None or (not int8 and count > _MAX_EXACT_ROWS):
        return reference.linear(x, w, bias, rows)
    y = x.new_empty((*x.shape[:-1], w.out_features))
    if bias is not None:
        bias = bias.to(x.dtype).contiguous()
    _C.linear(isa, torch.get_num_threads(), *w, x.contiguous(), bias, y, count, dtype, int8)
    return y
