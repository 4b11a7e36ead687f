"""Works on the rows of packed weights: a few at a time to bound memory, or moving them between weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..tensor.groups import row_slabs
from ..tensor.packing import pack, packed_words
from ..tensor.weight import QuantWeight

_SLAB_ELEMENTS = 1 << 22


def slabs(rows: int, columns: int) -> list[slice]:
    """Cuts a matrix into runs of rows that are small enough to unpack."""
    return list(row_slabs(rows, columns, _SLAB_ELEMENTS))


def pack_in_slabs(codes_of: Callable[[slice], Tensor], rows: int, columns: int, bits: int) -> Tensor:
    """Packs a matrix of codes, asking `codes_of` for a few rows at a time."""
    packed = torch.empty((rows, packed_words(columns, bits)), dtype=torch.int32)
    for slab in slabs(rows, columns):
        packed[slab] = pack(codes_of(slab), bits)
    return packed


def unify_zero_points(weights: Sequence[QuantWeight]) -> list[QuantWeight]:
    """Returns the same weights with zero points of one dtype, so that they can be joined."""
    dtypes = {None if weight.zero_point is None else weight.zero_point.dtype for weight in weights}
    if len(dtypes) == 1:
        return list(weights)
    return [replace(weight, zero_point=weight.zero()) for weight in weights]


def _both_absent_or_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)


def _can_join(first: QuantWeight, second: QuantWeight) -> bool:
    return (
        not second.shares_scales
        and (first.scheme, first.in_features) == (second.scheme, second.in_features)
        and _both_absent_or_equal(first.input_order, second.input_order)
        and _both_absent_or_equal(first.input_scale, second.input_scale)
    )


def gather_rows(name: str, get_part: Callable[[int], QuantWeight], heights: Sequence[int], rows: Tensor) -> QuantWeight:
    """Builds the weight called `name` from rows of several parts.

    Part `n` has `heights[n]` rows, and `rows` numbers them through all the parts in order. Only the parts that are
    needed are asked for.
    """
    ends = torch.tensor(heights).cumsum(0)
    used, part_of_row = torch.bucketize(rows, ends, right=True).unique(return_inverse=True)
    parts = unify_zero_points([get_part(number) for number in used.tolist()])
    # Number the rows again without the unused parts. A row keeps its distance from the end of its own part.
    new_ends = torch.tensor([part.out_features for part in parts]).cumsum(0)
    rows = rows - ends[used][part_of_row] + new_ends[part_of_row]

    first = parts[0]
    if len(parts) == 1 and torch.equal(rows, torch.arange(first.out_features)):
        return first
    if not all(_can_join(first, part) for part in parts):
        raise ValueError(
            f"{name} is made from layers that differ in bits, group size or act-order, or that are grouped across "
            "their outputs, so they cannot be joined or cut. transformers 4 keeps such layers apart."
        )
    joined = {leaf: torch.cat([part.tensors()[leaf] for part in parts]) for leaf in first.row_tensors()}
    return first.with_tensors(joined).rows(rows)
