"""The steps around the kernels for trellis codes. A kernel sees the levels and the rows' scales, and no rotation."""

from collections.abc import Callable

from torch import Tensor

from ...tensor.rotation import rotate
from ..resident import ResidentWeight, as_floats
from ..stacks import product_in_range


def _input_tensors(w: ResidentWeight, index: Tensor | None) -> tuple[Tensor, Tensor]:
    assert w.input_scale is not None
    before, after = as_floats(w.input_scale), as_floats(w.extra["column_scale"])
    return (before, after) if index is None else (before[index], after[index])


def rotated_product(
    product: Callable[[Tensor], Tensor], x: Tensor, w: ResidentWeight, expert_index: Tensor | None = None
) -> Tensor:
    """Calls `product` on `x` as the stored columns see it."""
    before, after = _input_tensors(w, expert_index)
    return product_in_range(product, rotate(x * before).mul_(after), x.dtype)


def undo_rotation(values: Tensor, w: ResidentWeight) -> Tensor:
    """Turns fp32 rows of stored columns into rows of the weight."""
    before, after = _input_tensors(w, None)
    return rotate(values.mul_(after)).mul_(before)
