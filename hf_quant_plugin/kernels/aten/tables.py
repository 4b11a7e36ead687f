"""A weight's scales in the forms that torch's products take, and a cache of them.

Those products want scales in the input's dtype. The layer keeps its own, so that it saves the same bytes anywhere.
"""

import math
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ...tensor.codebooks import CODEBOOKS
from ...tensor.codebooks.scaled import ScaledCodebook
from ...tensor.codebooks.uniform import zero_points
from ...tensor.scheme import UNIFORM
from ..resident import ResidentWeight

_INT4_GROUP_SIZES = (256, 128, 64, 32)


class Grid(NamedTuple):
    """A code stands for `(code * scale + offset) * input_factor`. All are fp32."""

    scale: Tensor  # [out, groups]
    offset: Tensor  # [out, groups]
    input_factor: Tensor | None  # [in], or [in, 2] for the two halves of an 8-bit code


class Tables(NamedTuple):
    """What one product is given beside the input and the codes."""

    input_factor: Tensor | None
    scales: Tensor
    zeros: Tensor | None = None
    mean_weights: Tensor | None = None  # [groups, out]: multiplies each group's mean input, for offsets that it lacks


def is_evenly_spaced(codebook: str) -> bool:
    found = CODEBOOKS[codebook]
    return codebook == UNIFORM or (isinstance(found, ScaledCodebook) and found.formula.levels is None)


def grid_of(w: ResidentWeight) -> Grid:
    """Returns the grid of a weight with evenly spaced levels. Its gain is in the scales."""
    tensors, codebook = w.typed_tensors(), CODEBOOKS[w.codebook]
    if isinstance(codebook, ScaledCodebook):
        formula = codebook.formula
        scale = formula.scales(tensors)
        offset = -formula.zero * scale + (formula.offsets(tensors) if formula.has_offset else 0)
    else:
        scale = tensors["scale"].float()
        offset = -zero_points(tensors, w.bits) * scale
    if (input_scale := tensors.get("input_scale")) is None:
        return Grid(scale * w.gain, offset * w.gain, None)
    # With no factor above 1, no input can overflow fp16.
    largest = input_scale.abs().max().clamp(min=torch.finfo(torch.float32).tiny)
    return Grid(scale * (largest * w.gain), offset * (largest * w.gain), input_scale / largest)


def int4_group_size(w: ResidentWeight) -> int | None:
    """Returns the largest group of nibbles that the int4 products take, and that crosses none of the weight's."""
    nibbles = math.gcd(w.group_size, w.in_features) * w.bits // 4
    return next((size for size in _INT4_GROUP_SIZES if nibbles % size == 0), None)


def nibble_grid(w: ResidentWeight) -> Grid:
    """Returns the grid of the weight's nibbles, in groups of `int4_group_size`.

    An 8-bit code is `low + 16 * high`. So it is two 4-bit codes with 16 times its scale, which meet `x / 16` and `x`.
    """
    scale, offset, factor = grid_of(w)
    size = int4_group_size(w)
    assert size is not None
    if w.bits == 8:
        factor = scale.new_ones(w.in_features) if factor is None else factor
        scale, offset, factor = 16 * scale, offset * (16 / 17), torch.stack([factor / 16, factor], -1)
    groups = torch.arange(0, w.in_features, size * 4 // w.bits, device=scale.device) // w.group_size
    return Grid(scale[:, groups], offset[:, groups], factor)


# By the memory of a weight's scales, with which the entries go. A stack has one for each expert, by its offset.
_cache: weakref.WeakKeyDictionary[object, dict[int, tuple[Hashable, Tables]]] = weakref.WeakKeyDictionary()


def _stamp(w: ResidentWeight, dtype: torch.dtype) -> Hashable:
    """Changes when a tensor is replaced or written to. An address would not do, as a new tensor may get the old one."""
    sources = [each for each in (w.scale, w.zero_point, w.input_scale, *w.extra.values()) if each is not None]
    states = [(weakref.ref(each.untyped_storage()), 0 if each.is_inference() else each._version) for each in sources]
    return (dtype, w.gain, w.out_features, w.layout, *states)


def cached_tables(w: ResidentWeight, dtype: torch.dtype) -> Tables | None:
    stamp, tables = _cache.get(w.scale.untyped_storage(), {}).get(int(w.scale.storage_offset()), (None, None))
    return tables if stamp == _stamp(w, dtype) else None


def keep_tables(w: ResidentWeight, dtype: torch.dtype, tables: Tables) -> None:
    _cache.setdefault(w.scale.untyped_storage(), {})[int(w.scale.storage_offset())] = (_stamp(w, dtype), tables)
