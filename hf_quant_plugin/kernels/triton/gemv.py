"""One row of input at a time, in fp32 throughout. A program takes all the inputs of a few outputs."""

# Triton reads annotations as the types of a kernel's arguments, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from .binary import Binary
from .epilogue import gated, with_gain_and_bias
from .unpack import load_by_input, load_grid, load_windows, look_up, tiny_code
from .variants import Launch, Layer, ToPointer, Variant, ceil_div, readings


@triton.jit
def _add_products(sums, layer, windows, x, INDEX: tl.constexpr, STRIDE: tl.constexpr, READING: tl.constexpr):
    """Adds `level * x` for every `STRIDE`th code from `INDEX` on. `x` is `[windows, those codes]`.

    Without a table, the level is `code * 2^-85`.
    """
    COUNT: tl.constexpr = x.shape[0]
    if x.shape[1] > 1:
        even, odd = tl.split(tl.reshape(x, [COUNT, x.shape[1] // 2, 2]))
        sums = _add_products(sums, layer, windows, even, INDEX, 2 * STRIDE, READING)
        sums = _add_products(sums, layer, windows, odd, INDEX + STRIDE, 2 * STRIDE, READING)
    elif READING.decoding.has_table:
        sums += look_up(layer, windows, INDEX, READING) * tl.reshape(x, [COUNT])[None, :]
    else:
        code, unit = tiny_code(windows, INDEX, READING.bits, 64)
        sums += code * (tl.reshape(x, [COUNT]) * unit)[None, :]
    return sums


@triton.jit
def _outputs(x, layer, first, output, live, READING: tl.constexpr):
    """Each chunk adds `scale * (sum(code * x) - zero * sum(x))`, so no weight is ever formed."""
    BLOCK_N: tl.constexpr = live.shape[0]
    CODES: tl.constexpr = READING.window
    WINDOWS: tl.constexpr = READING.step // CODES
    CHUNKS: tl.constexpr = READING.step // READING.chunk
    outputs = tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_N, CHUNKS], tl.float32)
    for step in range((READING.inputs + READING.step - 1) // READING.step):
        windows = load_windows(layer, first, outputs, live, step, READING)
        scale, zero, offset = load_grid(layer, first, outputs, live, step, READING)
        k = step * READING.step + tl.arange(0, WINDOWS)[:, None] * CODES + tl.arange(0, CODES)[None, :]
        inputs = load_by_input(x, k, READING)
        if READING.has_input_scale:
            inputs *= load_by_input(layer.input_scale, k, READING)
        sums = _add_products(tl.zeros([BLOCK_N, WINDOWS], tl.float32), layer, windows, inputs, 0, 1, READING)
        sums = tl.sum(tl.reshape(sums, [BLOCK_N, CHUNKS, WINDOWS // CHUNKS]), 2)
        input_sums = tl.sum(tl.reshape(inputs, [CHUNKS, READING.chunk]), 1)
        if READING.decoding.has_table:
            total += scale * sums
        else:
            total += scale * (sums * 2.0**85 - zero * input_sums[None, :])
        if READING.decoding.has_offset:
            total += offset * input_sums[None, :]
    return with_gain_and_bias(tl.sum(total, 1), layer, output, READING)


@triton.jit
def gemv_kernel(
    x,
    layers,
    ys,
    rows,
    expert_index,
    experts,
    READINGS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    # Neighbouring programs take the same weights for other rows, and so find them in the cache.
    row = (tl.program_id(0) % rows).to(tl.int64)
    tile = tl.program_id(0) // rows
    x += row * READINGS[0].inputs
    for i in tl.static_range(len(ys)):
        height = layers[i].height
        if (tile >= 0) & (tile < tl.cdiv(height, BLOCK_N)):
            first = (tile * BLOCK_N).to(tl.int64)
            output = tile * BLOCK_N + tl.arange(0, BLOCK_N)
            live = output < height
            if expert_index is not None:
                expert = tl.load(expert_index + row)
                live = output < tl.where((expert >= 0) & (expert < experts), height, 0)
                first += expert * height
            y = _outputs(x, layers[i], first, output, live, READINGS[i])
            if ACTIVATION is not None:
                y = gated(y, _outputs(x, layers[1], first, output, live, READINGS[1]), ACTIVATION)
            if expert_index is not None:
                y = tl.where(live, y, 0.0)
            tl.store(ys[i] + row * height + output, y, output < height)
        tile -= tl.cdiv(height, BLOCK_N)


class Gemv:
    def __init__(self, variant: Variant, processors: int) -> None:
        self.variant, tiles = variant, variant.tiles
        constants = (readings(variant), tiles.outputs, variant.activation)
        self.kernel = Binary(gemv_kernel, constants, tiles.warps)

    def prepare(self, heights: tuple[int, ...], rows: int, pointer: ToPointer, experts: int = 0) -> Launch:
        outputs = heights[:1] if self.variant.activation else heights
        grid = (rows * sum(ceil_div(height, self.variant.tiles.outputs) for height in outputs), 1, 1)
        kernel = self.kernel

        def launch(x: Tensor, layers: tuple[Layer, ...], ys: list[Tensor], index: Tensor | None = None) -> None:
            expert_index = None if index is None else pointer(index)
            kernel(grid, pointer(x), layers, tuple(map(pointer, ys)), rows, expert_index, experts)

        return launch
