"""Writes out rows of the weight: for embeddings, and for the products that torch does faster on a dense slab."""

# Triton reads annotations as the types of a kernel's arguments, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from .binary import Binary
from .unpack import dequantize
from .variants import Launch, Layer, ToPointer, Variant, ceil_div, readings


@triton.jit
def dense_kernel(layer, dense, start, count, index, READING: tl.constexpr, BLOCK_N: tl.constexpr):
    K: tl.constexpr = READING.inputs
    BLOCK_K: tl.constexpr = READING.step
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    step = tl.program_id(0) % STEPS
    place = (tl.program_id(0) // STEPS).to(tl.int64) * BLOCK_N
    outputs = tl.arange(0, BLOCK_N)
    wanted = place + outputs < count
    if index is None:
        values = dequantize(layer, start + place, outputs, wanted, step, READING)
    else:
        named = tl.load(index + place + outputs, wanted, other=0)
        live = wanted & (named >= 0) & (named < layer.height)
        values = dequantize(layer, tl.zeros([], tl.int64), named, live, step, READING)
    k = (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    tl.store(dense + place * K + outputs[:, None] * K + k, values * layer.gain, wanted[:, None] & (k < K))


class Dense:
    def __init__(self, variant: Variant, processors: int) -> None:
        self.tiles = tiles = variant.tiles
        self.steps = ceil_div(variant.forms[0].in_features, tiles.inputs)
        self.kernel = Binary(dense_kernel, (*readings(variant), tiles.outputs), tiles.warps)

    def prepare(self, heights: tuple[int, ...], rows: int, pointer: ToPointer, experts: int = 0) -> Launch:
        grid = (ceil_div(rows, self.tiles.outputs) * self.steps, 1, 1)

        def launch(layer: Layer, dense: Tensor, start: int, index: Tensor | None) -> None:
            """Fills `dense` with the rows from `start` on, or with those that `index` names."""
            self.kernel(grid, layer, pointer(dense), start, rows, None if index is None else pointer(index))

        return launch
