"""Runs the ops on the C kernel."""

import torch
from torch import Tensor

from ...log import warn_once
from .. import cpu, reference
from ..interface import SLOW_PATH, Backend
from ..resident import Layout, ResidentWeight, from_stream
from ..stacks import by_expert, checked_choices, one_expert
from .tiles import to_tiles

# With exact activations and more rows than this, torch's matmul on dequantized slabs is faster.
_MOST_EXACT_ROWS = 32
# Up to this many rows, sorting them by expert costs more than reading an expert twice now and then.
_MOST_UNSORTED = 16


def _unavailable() -> str | None:
    if cpu.FAILED_ISAS and cpu.ISAS:
        warn_once(
            f"the {cpu.FAILED_ISAS[0]} kernel gives wrong results on this machine, so the slower {cpu.ISAS[0]} kernel "
            "runs. Reinstall hf_quant_plugin with another C compiler, and report this with the name of your CPU."
        )
    if cpu.ISAS:
        return None
    return (
        f"the C kernel did not load ({cpu.UNAVAILABLE}); {SLOW_PATH} "
        "Install a C compiler, then reinstall hf_quant_plugin."
    )


def _in_tiles(w: ResidentWeight) -> ResidentWeight:
    """Repacks the checkpoint's tensors, which offloading puts into a layer for the length of one call."""
    return w if w.is_tiled else to_tiles(from_stream(w))._replace(gain=w.gain)


def rows(w: ResidentWeight, index: Tensor) -> Tensor:
    if not w.is_tiled:  # repacking a whole table for a few of its rows would not pay
        return reference.rows(w, index)
    dense = index.new_empty((len(index), w.in_features), dtype=torch.float32)
    cpu._C.rows(cpu.isa, torch.get_num_threads(), w, index.long().contiguous(), dense, len(index))
    return dense


def linear(x: Tensor, w: ResidentWeight, bias: Tensor | None, int8: bool) -> Tensor:
    w = _in_tiles(w)
    count, dtype = x.numel() // w.in_features, cpu.DTYPE_CODES.get(x.dtype)
    if dtype is None or (not int8 and count > _MOST_EXACT_ROWS):
        return reference.linear(x, w, bias, rows)
    y = x.new_empty((*x.shape[:-1], w.out_features))
    if bias is not None:
        bias = bias.to(x.dtype).contiguous()
    cpu._C.linear(cpu.isa, torch.get_num_threads(), w, x.contiguous(), bias, y, count, dtype, int8)
    return y


def input_grad(grad: Tensor, w: ResidentWeight) -> Tensor:
    return reference.input_grad(grad, _in_tiles(w), rows)


def expert_linear(x: Tensor, w: ResidentWeight, index: Tensor, height: int, int8: bool) -> Tensor:
    experts = w.out_features // height
    if not (w.is_tiled and x.dtype in cpu.DTYPE_CODES and (int8 or len(x) <= _MOST_UNSORTED)):
        # Of an offloaded stack, this repacks only the chosen experts.
        return by_expert(x, index, experts, lambda part, e: linear(part, one_expert(w, e, height), None, int8))
    count, order = len(checked_choices(index, experts)), None
    if count > _MOST_UNSORTED:
        index, order = index.sort(stable=True)
        x = x[order]
    y = x.new_empty((count, height))
    call = (index.long().contiguous(), x.contiguous(), y, count, cpu.DTYPE_CODES[x.dtype], int8)
    cpu._C.experts(cpu.isa, torch.get_num_threads(), w, height, *call)
    return y if order is None else torch.empty_like(y).index_copy_(0, order, y)


BACKEND = Backend(
    device_type="cpu",
    is_on_device=lambda tensor: tensor.is_cpu,
    codebooks=cpu.CODEBOOKS,
    name=lambda device, w: f"cpu-{cpu.ISAS[cpu.isa]}",
    linear=linear,
    input_grad=input_grad,
    rows=rows,
    expert_linear=expert_linear,
    unavailable=_unavailable,
    layouts=(Layout.TILES,),
    to_resident=to_tiles,
)
