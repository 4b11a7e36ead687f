"""Converts a weight to and from the CPU kernel's tiles of eight rows, which csrc/kernel.h describes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...tensor.codebooks import require_codebook
from ...tensor.packing import packed_words
from ...tensor.scheme import TRELLIS
from ...tensor.weight import INPUT_TENSORS, QuantWeight
from .. import cpu
from ..huge_pages import empty_words
from ..resident import Layout, ResidentWeight, as_bytes, from_stream, to_stream


def _tile_groups(values: Tensor) -> Tensor:
    """`[out, groups]` -> `[tiles, groups, 8]`, with floats as bytes."""
    if len(values) % 8:
        values = pad(values, (0, 0, 0, -len(values) % 8))
    tiled = values.reshape(-1, 8, values.shape[1]).transpose(1, 2).contiguous()
    return as_bytes(tiled) if tiled.is_floating_point() else tiled


def _untile_groups(values: Tensor, out_features: int) -> Tensor:
    return values.transpose(1, 2).reshape(-1, values.shape[1])[:out_features].contiguous()


def _repack(w: ResidentWeight, stream: Tensor, tiles: Tensor, to_tiles: bool) -> None:
    form = (w.out_features, w.in_features, w.bits, w.codebook == TRELLIS)
    cpu._C.repack(torch.get_num_threads(), stream, tiles, *form, to_tiles)


def to_tiles(weight: QuantWeight) -> ResidentWeight:
    require_codebook(weight.codebook, cpu.CODEBOOKS, "The CPU kernel")
    w = to_stream(weight)
    tiles = empty_words((-(-w.out_features // 8), -(-w.in_features // 32), w.bits, 8))
    _repack(w, w.qweight.contiguous(), tiles, to_tiles=True)
    tensors = {name: _tile_groups(tensor) for name, tensor in weight.row_tensors().items() if name != "qweight"}
    # A copy lets go of the checkpoint's mapping, and is aligned.
    tensors |= {name: tensor.clone() for name, tensor in w.tensors().items() if name in INPUT_TENSORS}
    return w.with_tensors({"qweight": tiles, **tensors})._replace(layout=Layout.TILES)


def from_tiles(w: ResidentWeight) -> QuantWeight:
    """The inverse of `to_tiles`, on whichever device other code has moved the tiles to."""
    if not (w.qweight.is_cpu or w.qweight.is_meta):
        on_cpu = w.with_tensors({name: tensor.cpu() for name, tensor in w.tensors().items()})
        return from_tiles(on_cpu).to(w.qweight.device)
    stream = w.qweight.new_empty((w.out_features, packed_words(w.in_features, w.bits)))
    if not stream.is_meta:
        _repack(w, stream, w.qweight, to_tiles=False)
    by_group = {name: tensor for name, tensor in w.typed_tensors().items() if name not in ("qweight", *INPUT_TENSORS)}
    tensors = {name: _untile_groups(tensor, w.out_features) for name, tensor in by_group.items()}
    return from_stream(w.with_tensors({"qweight": stream, **tensors})._replace(layout=Layout.STREAM))
