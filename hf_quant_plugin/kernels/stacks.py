"""What the back ends share for a stack of experts.

A stack is one weight of `[experts * height, in]`, and each row of the input meets one expert's part of it.
Its `input_scale` and `column_scale` are `[experts, in]`. A trellis starts afresh with each expert.
"""

from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor

from ..tensor.weight import INPUT_TENSORS, ROW_TENSORS
from .resident import Layout, ResidentWeight, as_floats

_LARGEST_FP16_INPUT = 2**15


def _cut_rows(w: ResidentWeight, start: int, stop: int) -> dict[str, Tensor]:
    """Returns views of some rows of the tensors that have rows. `start` must be a multiple of 8."""
    rows, tiles = slice(start, stop), slice(start // 8, -(-stop // 8))
    in_tiles = {Layout.TILES: ROW_TENSORS, Layout.FRAGMENTS: ("qweight",)}.get(w.layout, ())
    tensors = w.tensors().items()
    return {name: tensor[tiles if name in in_tiles else rows] for name, tensor in tensors if name in ROW_TENSORS}


def one_expert(w: ResidentWeight, expert: int, height: int) -> ResidentWeight:
    """Returns a view of one expert's weight, in the stack's layout."""
    tensors = _cut_rows(w, expert * height, (expert + 1) * height)
    tensors |= {name: tensor[expert] for name, tensor in w.tensors().items() if name in INPUT_TENSORS}
    return w.with_tensors(tensors)._replace(out_features=height)


def row_range(w: ResidentWeight, start: int, stop: int) -> ResidentWeight:
    """Returns a view of some rows of a weight. `start` must be a multiple of 8."""
    return w.with_tensors(_cut_rows(w, start, stop))._replace(out_features=stop - start)


def checked_choices(index: Tensor, experts: int) -> list[int]:
    """Returns `index` as a list, and raises if it names an expert that is not there."""
    chosen = index.tolist()
    if (lowest := min(chosen)) < 0 or max(chosen) >= experts:
        raise IndexError(f"Expert {lowest if lowest < 0 else max(chosen)} was chosen, and there are {experts}.")
    return chosen


def by_expert(x: Tensor, index: Tensor, experts: int, product: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Calls `product` once for each expert in `index`, on the rows of `x` that chose it."""
    chosen = checked_choices(index, experts)
    runs = [(expert, len(list(run))) for expert, run in groupby(chosen)]
    if len(runs) > len(set(chosen)):
        index, order = index.sort(stable=True)
        return by_expert(x[order], index, experts, product)[order.argsort()]
    parts = x.split([size for _, size in runs])
    return torch.cat([product(part, expert) for part, (expert, _) in zip(parts, runs, strict=True)])


def with_input_scales(
    product: Callable[[Tensor, ResidentWeight, Tensor, int], Tensor],
    x: Tensor,
    w: ResidentWeight,
    index: Tensor,
    height: int,
) -> Tensor:
    """Applies each row's input scale to `x`, for a `product` that takes a stack with none."""
    index = index.to(x.device)
    if w.input_scale is None:
        return product(x, w, index, height)
    scaled = x * as_floats(w.input_scale)[index]
    return product_in_range(lambda x: product(x, w._replace(input_scale=None), index, height), scaled, x.dtype)


def product_in_range(product: Callable[[Tensor], Tensor], scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """Calls a linear `product` on inputs that were scaled in fp32, once they are cast to `dtype` again."""
    if dtype != torch.float16:
        return product(scaled.to(dtype))
    # The scale may take x past the range of fp16, so such rows are shrunk first and grown afterwards.
    excess = scaled.abs().amax(-1, keepdim=True).div_(_LARGEST_FP16_INPUT).clamp_(min=1)
    return product((scaled / excess).half()).mul_(excess)
