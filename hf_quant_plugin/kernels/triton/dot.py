"""Tiles of rows on tensor cores. The weight is rounded to the input's dtype, as `.weight` is, and summed in fp32.

A split product writes each part's sums to a workspace, and a second kernel adds them in a fixed order. Atomic
additions would need a cleared buffer, which is a launch too, and would give other bits from run to run.
"""

# Triton reads annotations as the types of a kernel's arguments, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from .binary import Binary
from .codebooks import Pointer
from .epilogue import gated, with_gain_and_bias
from .unpack import dequantize
from .variants import MAX_SPLITS, Launch, Layer, ToPointer, Variant, ceil_div, readings, splits

_FINISH_BLOCK = 256


@triton.jit
def _expert_tile(tile, bounds, experts, BLOCK_M: tl.constexpr):
    """The expert that a tile of rows belongs to, and the tile's start and end among the sorted rows.

    Expert `e` has the tiles from `bounds[e] // BLOCK_M + e` on. That is always enough, and leaves some empty.
    """
    begun = tl.zeros([128], tl.int32)
    for start in range(0, experts, 128):
        each = start + tl.arange(0, 128)
        bound = tl.load(bounds + each, each < experts, other=0)
        begun += ((each < experts) & (bound // BLOCK_M + each <= tile)).to(tl.int32)
    expert = tl.maximum(tl.sum(begun) - 1, 0)
    start = tl.load(bounds + expert)
    skipped = tile - start // BLOCK_M - expert
    return expert, start + skipped * BLOCK_M, tl.where(skipped < 0, 0, tl.load(bounds + expert + 1))


@triton.jit
def dot_kernel(
    x,
    layers,
    ys,
    rows,
    row_tiles,
    steps,
    workspace,
    width,
    order,
    bounds,
    experts,
    READINGS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    K: tl.constexpr = READINGS[0].inputs
    BLOCK_K: tl.constexpr = READINGS[0].step
    tile = tl.program_id(0) // row_tiles
    part = tl.program_id(1)
    if order is None:
        expert, start, end = 0, tl.program_id(0) % row_tiles * BLOCK_M, rows
    else:
        expert, start, end = _expert_tile(tl.program_id(0) % row_tiles, bounds, experts, BLOCK_M)
    row = start + tl.arange(0, BLOCK_M)
    has_row = (row < end)[:, None]
    if order is not None:
        row = tl.load(order + row, row < end, other=0)
    row = row.to(tl.int64)[:, None]
    outputs = tl.arange(0, BLOCK_N)
    column = 0  # where this layer's outputs start in the workspace
    for i in tl.static_range(len(layers)):
        height = layers[i].height
        if (start < end) & (tile >= 0) & (tile < tl.cdiv(height, BLOCK_N)):
            first = height.to(tl.int64) * expert + tile * BLOCK_N
            output = tile * BLOCK_N + outputs
            live = output < height
            sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
            for step in range(part * steps, tl.minimum((part + 1) * steps, (K + BLOCK_K - 1) // BLOCK_K)):
                k = (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
                inputs = tl.load(x + row * K + k, has_row & (k < K) if K % BLOCK_K != 0 else has_row, other=0)
                dense = dequantize(layers[i], first, outputs, live, step, READINGS[i])
                sums = tl.dot(inputs, tl.trans(dense.to(inputs.dtype)), sums)
            if workspace is None:
                y = with_gain_and_bias(sums, layers[i], output[None, :], READINGS[i])
                tl.store(ys[i] + row * height + output[None, :], y, has_row & live[None, :])
            else:
                at = (part * rows + row) * width + column + output[None, :]
                tl.store(workspace + at, sums, has_row & live[None, :])
        tile -= tl.cdiv(height, BLOCK_N)
        column += height


@triton.jit
def _add_parts(sums, layer, output, parts, stride, READING: tl.constexpr, PARTS: tl.constexpr):
    total = tl.zeros(output.shape, tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(sums + part * stride + output, output < tl.where(part < parts, layer.height, 0), other=0)
    return with_gain_and_bias(total, layer, output, READING)


@triton.jit
def finish_kernel(
    workspace,
    layers,
    ys,
    parts,
    width,
    READINGS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    tile = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    stride = tl.num_programs(1).to(tl.int64) * width
    sums = workspace + row * width
    for i in tl.static_range(len(ys)):
        height = layers[i].height
        if (tile >= 0) & (tile < tl.cdiv(height, BLOCK)):
            output = tile * BLOCK + tl.arange(0, BLOCK)
            y = _add_parts(sums, layers[i], output, parts, stride, READINGS[i], PARTS)
            if ACTIVATION is not None:
                y = gated(
                    y, _add_parts(sums + height, layers[1], output, parts, stride, READINGS[1], PARTS), ACTIVATION
                )
            tl.store(ys[i] + row * height + output, y, output < height)
        tile -= tl.cdiv(height, BLOCK)
        sums += height


class Dot:
    def __init__(self, variant: Variant, processors: int) -> None:
        self.variant, self.processors, tiles = variant, processors, variant.tiles
        self.steps = ceil_div(variant.forms[0].in_features, tiles.inputs)
        constants = (readings(variant), tiles.rows, tiles.outputs)
        self.kernel = Binary(dot_kernel, constants, tiles.warps, tiles.stages)
        self.finish = Binary(finish_kernel, (readings(variant), MAX_SPLITS, _FINISH_BLOCK, variant.activation), warps=4)

    def prepare(self, heights: tuple[int, ...], rows: int, pointer: ToPointer, experts: int = 0) -> Launch:
        variant, kernel, finish = self.variant, self.kernel, self.finish
        row_tiles, width = ceil_div(rows, variant.tiles.rows) + experts, sum(heights)
        steps = ceil_div(self.steps, splits(variant, heights, rows, self.processors) if variant.split else 1)
        parts = ceil_div(self.steps, steps)
        grid = (row_tiles * sum(ceil_div(height, variant.tiles.outputs) for height in heights), parts, 1)
        outputs = heights[:1] if variant.activation else heights
        finish_grid = (sum(ceil_div(height, _FINISH_BLOCK) for height in outputs), rows, 1)

        def launch(x: Tensor, layers: tuple[Layer, ...], ys: list[Tensor], index: Tensor | None = None) -> None:
            routing: tuple[Pointer | None, ...] = (None, None)
            if index is not None:
                ranked, order = index.sort()
                bounds = torch.searchsorted(ranked, torch.arange(experts + 1, device=x.device))
                routing = (pointer(order), pointer(bounds))
                ys[0].zero_()  # for rows that name no expert
            sums = x.new_empty(parts * rows * width, dtype=torch.float32) if variant.split else None
            workspace, results = None if sums is None else pointer(sums), tuple(map(pointer, ys))
            kernel(grid, pointer(x), layers, results, rows, row_tiles, steps, workspace, width, *routing, experts)
            if variant.split:
                finish(finish_grid, workspace, layers, results, parts, width)

        return launch
