"""Reads tiles of a packed weight. `layer` is a `variants.Layer`, and `READING` a `variants.Reading`.

A tile is one step of the inputs, for the outputs `first + outputs`. `first` is int64, so offsets
are safe at any size. What lies outside `live` or past the last input is not read, and counts as zero.
"""

# Triton reads annotations as the types of a kernel's arguments, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _load_codes(layer, first, outputs, live, step, READING: tl.constexpr):
    """Returns uint32 `[outputs, windows]`, each with a window's codes in its low bits."""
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
def _load_earlier(layer, first, outputs, live, step, LAG: tl.constexpr, READING: tl.constexpr):
    """Returns the windows that lie `LAG` rows back, or zeros before the first row of a matrix."""
    return _load_codes(layer, first - LAG, outputs, live & ((first + outputs) % layer.height >= LAG), step, READING)


@triton.jit
def load_windows(layer, first, outputs, live, step, READING: tl.constexpr):
    """Returns the codes of each window.

    Trellis codes come as uint64. The two low bits of each index stand where its path bit stood, one in each half.
    """
    windows = _load_codes(layer, first, outputs, live, step, READING)
    if READING.decoding.levels == "trellis":
        PATH: tl.constexpr = ((1 << READING.bits * READING.window) - 1) // ((1 << READING.bits) - 1)
        high = _load_earlier(layer, first, outputs, live, step, 1, READING)
        high ^= _load_earlier(layer, first, outputs, live, step, 6, READING)
        low = _load_earlier(layer, first, outputs, live, step, 2, READING)
        low ^= _load_earlier(layer, first, outputs, live, step, 4, READING)
        windows = low.to(tl.uint64) << 32 | (windows ^ (high & PATH)).to(tl.uint64)
    return windows


@triton.jit
def _e4m3(codes):
    """Moved into an fp16, the bits of an FP8 code stand for its value / 256."""
    halves = (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).to(tl.uint16)
    return halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _e2m1(codes):
    """Decodes FP4. Moved into an fp16, a code's bits stand for its value / 2^14."""
    halves = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.uint16)
    return halves.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _load_by_group(values, first, outputs, column, mask, COLUMNS: tl.constexpr):
    return tl.load(values + first * COLUMNS + outputs[:, None] * COLUMNS + column[None, :], mask, other=0)


@triton.jit
def _decode_scales(layer, stored, first, outputs, group, mask, READING: tl.constexpr):
    """Returns the scale and the offset of a weight with a codebook, as tensor/codebooks/scaled.py does."""
    GROUPS: tl.constexpr = (READING.inputs + READING.group_size - 1) // READING.group_size
    SUPERS: tl.constexpr = READING.decoding.supers
    offset = tl.zeros(stored.shape, tl.float32)
    if READING.decoding.scale == "nibbles":
        scale, offset = (stored & 15).to(tl.float32), (stored >> 4).to(tl.float32)
    else:
        if READING.decoding.scale == "table":
            scale = tl.load(layer.codebook.scale_levels + stored.to(tl.int32))
        elif READING.decoding.scale == "e4m3":
            scale = _e4m3(stored.to(tl.uint32))
        else:
            scale = stored.to(tl.float32)
        if READING.decoding.has_offset:
            offset = _load_by_group(layer.codebook.group_offset, first, outputs, group, mask, GROUPS).to(tl.float32)
    if SUPERS > 0:
        run = group // (GROUPS // SUPERS)
        scale *= _load_by_group(layer.codebook.super_scale, first, outputs, run, mask, SUPERS).to(tl.float32)
        if READING.decoding.has_offset:
            offset *= _load_by_group(layer.codebook.super_offset, first, outputs, run, mask, SUPERS).to(tl.float32)
    if READING.decoding.has_shift:
        scale += _load_by_group(layer.codebook.scale_shift, first, outputs, group * 0, mask, 1)
    return scale, offset


@triton.jit
def load_grid(layer, first, outputs, live, step, READING: tl.constexpr):
    """Returns the scale, the zero point and the offset of each chunk, as fp32 `[outputs, chunks]`."""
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
    stored = tl.load(layer.scale + first * GROUPS + at, mask, other=0)
    scale, offset = _decode_scales(layer, stored, first, outputs, group, mask, READING)
    if READING.decoding.levels != "uniform":
        zero = tl.full(scale.shape, READING.decoding.zero, tl.float32)
    elif not READING.has_zero_point:
        zero = tl.full(scale.shape, 0.5 if BITS == 1 else 2.0 ** (BITS - 1), tl.float32)
    else:
        zero = tl.load(layer.zero_point + first * GROUPS + at, mask, other=0).to(tl.float32)
        if layer.zero_point.dtype.element_ty == tl.uint8:
            zero *= 2.0 ** (BITS - 8)
    return scale, zero, offset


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
def look_up(layer, windows, INDEX: tl.constexpr, READING: tl.constexpr):
    """Returns the level of code `INDEX` of each window, for a codebook that has a table."""
    codes = (windows.to(tl.uint32) >> (INDEX * READING.bits)) & ((1 << READING.bits) - 1)
    if READING.decoding.levels == "trellis":
        codes = codes << 1 | (((windows >> 32).to(tl.uint32) >> (INDEX * READING.bits)) & 1)
    if READING.decoding.levels == "e4m3":
        values = _e4m3(codes)
    elif READING.decoding.levels == "e2m1":
        values = _e2m1(codes)
    else:
        values = tl.load(layer.codebook.levels + codes.to(tl.int32))
    return values


@triton.jit
def _values(layer, windows, scale, zero, offset, INDEX: tl.constexpr, STRIDE: tl.constexpr, READING: tl.constexpr):
    """Dequantizes every `STRIDE`th code from `INDEX` on."""
    if READING.window != STRIDE:
        even = _values(layer, windows, scale, zero, offset, INDEX, 2 * STRIDE, READING)
        values = tl.interleave(even, _values(layer, windows, scale, zero, offset, INDEX + STRIDE, 2 * STRIDE, READING))
    else:
        if READING.decoding.has_table:
            values = look_up(layer, windows, INDEX, READING) * scale
        else:  # `zero` comes divided by 2^23, and `scale` multiplied by it
            code, unit = tiny_code(windows, INDEX, READING.bits, 126)
            values = (code * unit - zero) * scale
        if READING.decoding.has_offset:
            values += offset
    return values


@triton.jit
def _repeat(values, TIMES: tl.constexpr):
    ROWS: tl.constexpr = values.shape[0]
    COUNT: tl.constexpr = values.shape[1]
    return tl.reshape(tl.broadcast_to(values[:, :, None], [ROWS, COUNT, TIMES]), [ROWS, COUNT * TIMES])


@triton.jit
def dequantize(layer, first, outputs, live, step, READING: tl.constexpr):
    """Returns fp32 `[outputs, inputs]`, without the gain. Past the last input it is finite, but not zero."""
    windows = load_windows(layer, first, outputs, live, step, READING)
    scale, zero, offset = load_grid(layer, first, outputs, live, step, READING)
    TIMES: tl.constexpr = READING.chunk // READING.window
    if not READING.decoding.has_table:
        scale, zero = scale * 2.0**23, zero * 2.0**-23
    dense = _values(layer, windows, _repeat(scale, TIMES), _repeat(zero, TIMES), _repeat(offset, TIMES), 0, 1, READING)
    if READING.has_input_scale:
        dense *= load_by_input(layer.input_scale, step * READING.step + tl.arange(0, READING.step), READING)[None, :]
    return dense
