"""Cuts a matrix into groups of inputs, or into slabs of rows."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn.functional import pad


def per_input(values: Tensor, group_size: int, in_features: int) -> Tensor:
    """Repeats each group's value for its inputs: `[out, groups]` -> `[out, in]`."""
    return values[..., None].expand(-1, -1, group_size).flatten(1)[:, :in_features]


def in_groups(values: Tensor, group_size: int) -> Tensor:
    """`[out, in]` -> `[out, groups, group_size]`, with zeros filling a short last group."""
    short = -values.shape[1] % group_size
    return (pad(values, (0, short)) if short else values).unflatten(1, (-1, group_size))


def sum_groups(values: Tensor, group_size: int) -> Tensor:
    """Adds up each group: `[out, in]` -> `[out, groups]`."""
    return in_groups(values, group_size).sum(-1)


def row_slabs(rows: int, columns: int, elements: int) -> Iterator[slice]:
    """Yields runs of rows of about `elements` values each. Working slab by slab bounds the size of temporaries."""
    step = max(8, elements // columns // 8 * 8)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
