"""Reads tiles of a packed weight. `layer` is a `variants.Layer`, and `READING` a `variants.Reading`.

A tile is one step of the inputs, for the outputs `first + outputs`. `first` is int64, so offsets
are safe at any size. What lies outside `live` or past the last input is not read, and counts as zero.
"""

# Triton reads annotations as the types of a kernel's arguments, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def load_windows(layer, first, outputs, live, step, READING: tl.constexpr):
    """uint32 `[outputs, windows]`, each with a window's codes in its low bits."""
    WIDTH: tl.constexpr = READING.bits * READING.window
    WORDS: tl.constexpr = (READING.inputs * READING.bits + 31) // 32
    COUNT: tl.constexpr = READING.step // READING.window
    window = step * COUNT + tl.arange(0, COUNT)
    stream = layer.qweight + first * WORDS
    if WIDTH == 8 or WIDTH == 16 or WIDTH == 32:
        KIND: tl.constexpr = tl.uint8 if WIDTH == 8 else (tl.uint16 if WIDTH == 16 else tl.uint32)
        LENGTH: tl.constexpr = WORDS * 32 // WIDTH
        mask = live[:, None]
        if READING.inputs % READING.step != 0:
            mask = mask & (window < LENGTH)[None, :]
        row = stream.to(tl.pointer_type(KIND)) + outputs[:, None] * LENGTH
        # Wider loads would give a thread more inputs than it has registers for.
        at = tl.max_contiguous(step * COUNT + tl.arange(0, COUNT), 4) if WIDTH < 32 else window
        windows = tl.load(row + at[None, :], mask, other=0).to(tl.uint32)
    else:
        word = (window * WIDTH >> 5)[None, :]
        words = stream.to(tl.pointer_type(tl.uint32)) + outputs[:, None] * WORDS + word
        low = tl.load(words, live[:, None] & (word < WORDS), other=0).to(tl.uint64)
        high = tl.load(words + 1, live[:, None] & (word + 1 < WORDS), other=0).to(tl.uint64)
        windows = ((high << 32 | low) >> (window * WIDTH & 31).to(tl.uint64)[None, :]).to(tl.uint32)
    return windows


@triton.jit
def load_grid(layer, first, outputs, live, step, READING: tl.constexpr):
    """The scale and the zero point of each chunk: fp32 `[outputs, chunks]`."""
    BITS: tl.constexpr = READING.bits
    GROUPS: tl.constexpr = (READING.inputs + READING.group_size - 1) // READING.group_size
    COUNT: tl.constexpr = READING.step // READING.chunk
    if GROUPS == 1:
        group = tl.zeros([COUNT], tl.int32)
    else:
        group = (step * COUNT + tl.arange(0, COUNT)) // (READING.group_size // READING.chunk)
    mask = live[:, None]
    if READING.inputs % READING.step != 0:
        mask = mask & (group < GROUPS)[None, :]
    at = outputs[:, None] * GROUPS + group[None, :]
    scale = tl.load(layer.scale + first * GROUPS + at, mask, other=0).to(tl.float32)
    if not READING.has_zero_point:
        zero = tl.full(scale.shape, 0.5 if BITS == 1 else 2.0 ** (BITS - 1), tl.float32)
    else:
        zero = tl.load(layer.zero_point + first * GROUPS + at, mask, other=0).to(tl.float32)
        if layer.zero_point.dtype.element_ty == tl.uint8:
            zero *= 2.0 ** (BITS - 8)
    return scale, zero


@triton.jit
def load_by_input(values, k, READING: tl.constexpr):
    mask = k < READING.inputs if READING.inputs % READING.step != 0 else None
    return tl.load(values + k, mask, other=None if mask is None else 0).to(tl.float32)


@triton.jit
def tiny_code(windows, INDEX: tl.constexpr, BITS: tl.constexpr, POWER: tl.constexpr):
    """Code `INDEX` of each window, as two floats whose product is `code * 2 ** (POWER - 149)`.

    An integer below 2^24, read as an fp32, is that integer times 2^-149. So masking a code where it lies is
    all the unpacking that it needs: no shift and no conversion, which GPUs run at half speed or less.
    """
    DROP: tl.constexpr = 0 if (INDEX + 1) * BITS <= 24 else 8
    AT: tl.constexpr = INDEX * BITS - DROP
    code = (windows >> DROP) & (((1 << BITS) - 1) << AT)
    return code.to(tl.float32, bitcast=True), tl.full([], 2.0 ** (POWER - AT), tl.float32)


@triton.jit
def _levels(windows, scale, zero, INDEX: tl.constexpr, STRIDE: tl.constexpr, READING: tl.constexpr):
    """Every `STRIDE`th code from `INDEX` on, dequantized. `zero` comes divided by 2^23, and `scale` multiplied."""
    if READING.window == STRIDE:
        code, unit = tiny_code(windows, INDEX, READING.bits, 126)
        levels = (code * unit - zero) * scale
    else:
        even = _levels(windows, scale, zero, INDEX, 2 * STRIDE, READING)
        levels = tl.interleave(even, _levels(windows, scale, zero, INDEX + STRIDE, 2 * STRIDE, READING))
    return levels


@triton.jit
def _repeat(values, TIMES: tl.constexpr):
    ROWS: tl.constexpr = values.shape[0]
    COUNT: tl.constexpr = values.shape[1]
    return tl.reshape(tl.broadcast_to(values[:, :, None], [ROWS, COUNT, TIMES]), [ROWS, COUNT * TIMES])


@triton.jit
def dequantize(layer, first, outputs, live, step, READING: tl.constexpr):
    """fp32 `[outputs, inputs]`, without the gain. Past the last input it is finite, but not zero."""
    windows = load_windows(layer, first, outputs, live, step, READING)
    scale, zero = load_grid(layer, first, outputs, live, step, READING)
    TIMES: tl.constexpr = READING.chunk // READING.window
    dense = _levels(windows, _repeat(scale * 2.0**23, TIMES), _repeat(zero * 2.0**-23, TIMES), 0, 1, READING)
    if READING.has_input_scale:
        dense *= load_by_input(layer.input_scale, step * READING.step + tl.arange(0, READING.step), READING)[None, :]
    return dense
