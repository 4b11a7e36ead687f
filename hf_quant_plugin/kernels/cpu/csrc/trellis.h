/* The kernel for trellis codes, as part of routines.h. tensor/codebooks/trellis.py defines them.
 *
 * Decoding gives each weight's level as a centred byte. From there on, the weight is multiplied as a symmetric
 * uniform one with a single group would be. The including file also defines:
 *
 *   bytes_xor, bytes_mask   the second is a bitwise and with one byte
 *   bytes_shift             to the left, or to the right if negative; bits may cross between bytes
 *   bytes_rows_back         gives row r of a tile the word of row r - lag, from the tile before where r < lag
 *   bytes_choose            takes b where a given bit of a third vector is set, and otherwise a */

/* Expands `call(bits)` with a constant. */
#define FOR_TRELLIS_BITS(bits, call) \
    switch (bits) {                  \
    case 1: call(1); break;          \
    case 2: call(2); break;          \
    case 3: call(3); break;          \
    case 4: call(4); break;          \
    default: call(5); break;         \
    }

/* Interleaves two vectors in fields of `width` bits. `low` gets the even fields of both, and `high` the odd ones. */
HQ_INLINE void interleave_fields(bytes *low, bytes *high, int width) {
    const bytes moved = bytes_mask(bytes_xor(bytes_shift(*low, -width), *high), width == 1 ? 0x55 : 0x33);
    *high = bytes_xor(*high, moved), *low = bytes_xor(*low, bytes_shift(moved, width));
}

/* The low four bits of a block's indices: `nibbles[s]` holds steps s and s + 4. `before` has the path bits of the
 * same block in the tile before. */
HQ_INLINE void trellis_nibbles(const uint8_t *block, const uint8_t *before, int bits, bytes *nibbles) {
    const bytes path = bytes_load(block), earlier = bytes_load(before);
    nibbles[0] = bytes_xor(bytes_rows_back(path, earlier, 2), bytes_rows_back(path, earlier, 4));
    nibbles[1] = bytes_xor(bytes_xor(path, bytes_rows_back(path, earlier, 1)), bytes_rows_back(path, earlier, 6));
    interleave_fields(nibbles, nibbles + 1, 1);
    nibbles[2] = bits == 1 ? nibbles[0] : bytes_load(block + 32);
    nibbles[3] = bits == 1 ? nibbles[1] : bits == 2 ? bytes_shift(nibbles[2], -1) : bytes_load(block + 64);
    interleave_fields(nibbles, nibbles + 2, 2);
    interleave_fields(nibbles + 1, nibbles + 3, 2);
}

HQ_INLINE bytes trellis_step(const uint8_t *block, const bytes *nibbles, const bytes *tables, int bits, int step) {
    const bytes index = bytes_field(nibbles[step % 4], step / 4 * 4, 0, 4), first = bytes_look_up(index, tables[0]);
    if (bits <= 3) return first;
    const bytes plane = bytes_load(block + 96), low = bytes_choose(first, bytes_look_up(index, tables[1]), plane, step);
    if (bits == 4) return low;
    const bytes high = bytes_choose(bytes_look_up(index, tables[2]), bytes_look_up(index, tables[3]), plane, step);
    return bytes_choose(low, high, bytes_load(block + 128), step);
}

/* Walks along the blocks of a tile. */
typedef struct {
    const uint8_t *block, *before;
    int64_t before_stride;
    bytes tables[4];
} trellis_reader;

HQ_INLINE trellis_reader start_reading(const hq_weight *w, int64_t tile, int64_t block, int bits) {
    static const uint32_t no_path[8] = {0};
    const int64_t blocks = hq_ceil_div(w->in, 32);
    trellis_reader reader;
    reader.block = w->codes + (tile * blocks + block) * 32 * bits;
    reader.before = tile ? reader.block - blocks * 32 * bits : (const uint8_t *)no_path;
    reader.before_stride = tile ? 32 * bits : 0;
    for (int i = 0; i < 4; i++) reader.tables[i] = bytes_load(w->trellis->byte_levels[i]);
    return reader;
}

HQ_INLINE void next_block(trellis_reader *reader, int bits) { reader->block += 32 * bits, reader->before += reader->before_stride; }

/* One tile times one row of int8 x, decoding in registers. */
HQ_INLINE void direct_trellis_as(const matmul *job, int64_t tile, int64_t row, int bits) {
    const int sum_bits = bits <= 4 ? 7 : 8;
    const char *at = job->prepared + row * job->row_bytes;
    trellis_reader reader = start_reading(job->w, tile, 0, bits);
    floats sums = floats_all(0.0f);
    for (int64_t i = 0; i < job->segment_count; i++, at += job->slot_bytes) {
        const slot *x = (const slot *)at;
        const int8_t *four = (const int8_t *)(x + 1);
        dots dot = dots_start(x->seed);
        for (int32_t steps = job->segments[i].steps; steps > 0; steps -= 8, four += 32, next_block(&reader, bits)) {
            bytes nibbles[4];
            prefetch_ahead(reader.block, PREFETCH_BYTES, bits);
            trellis_nibbles(reader.block, reader.before, bits, nibbles);
            HQ_UNROLL
            for (int step = 0; step < 8; step++)
                dot = dots_add(dot, trellis_step(reader.block, nibbles, reader.tables, bits, step), four + 4 * step, sum_bits);
        }
        sums = floats_fma(dots_finish(dot, sum_bits), floats_all(x->scale), sums);
    }
    write_tile(job, row, tile, floats_mul(sums, group_scale(job->w, tile)));
}

static void direct_trellis(const matmul *job, int64_t tile, int64_t row) {
#define CALL(bits) direct_trellis_as(job, tile, row, bits)
    FOR_TRELLIS_BITS(job->w->bits, CALL)
#undef CALL
}

HQ_INLINE void decode_blocks_as(const hq_weight *w, int64_t tile, int64_t first, int64_t count, bytes *steps, int bits) {
    trellis_reader reader = start_reading(w, tile, first, bits);
    for (int64_t b = 0; b < count; b++, next_block(&reader, bits)) {
        bytes nibbles[4];
        prefetch_ahead(reader.block, 2 * hq_ceil_div(w->in, 32) * 32 * bits, bits);
        trellis_nibbles(reader.block, reader.before, bits, nibbles);
        HQ_UNROLL
        for (int step = 0; step < 8; step++) steps[2 * (8 * b + step)] = trellis_step(reader.block, nibbles, reader.tables, bits, step);
    }
}

/* Decodes `count` blocks of a tile into every other vector of `steps`, which is how a panel holds them. */
static void decode_blocks(const hq_weight *w, int64_t tile, int64_t first, int64_t count, bytes *steps) {
#define CALL(bits) decode_blocks_as(w, tile, first, count, steps, bits)
    FOR_TRELLIS_BITS(w->bits, CALL)
#undef CALL
}

static void fill_trellis_panel(const matmul *job, const int64_t *tiles, panel *p) {
    const segment *first = job->segments + p->first_segment, *last = first + p->segments - 1;
    const int64_t first_block = first->begin / 32;
    p->first_step = 8 * first_block;
    for (int t = 0; t < 2; t++) {
        decode_blocks(job->w, tiles[t], first_block, hq_ceil_div(last->end, 32) - first_block, (bytes *)p->codes + t);
        for (int64_t i = 0; i < p->segments; i++) {
            p->scale[i][t] = group_scale(job->w, tiles[t]);
            p->zero[i][t] = floats_all((float)(1 << (job->code_bits - 1)));
            p->offset[i][t] = floats_all(0.0f);
        }
    }
}

static void trellis_row(const hq_weight *w, int64_t row, float *dense) {
    const float zero = (float)(1 << (w->trellis->byte_bits - 1));
    float scales[8];
    floats_store(scales, group_scale(w, row / 8));
    const float scale = scales[row % 8] * w->gain;
    for (int64_t begin = 0; begin < w->in; begin += HQ_ROTATION) {
        const int64_t count = hq_min(HQ_ROTATION, w->in - begin), blocks = hq_ceil_div(count, 32);
        bytes steps[2 * HQ_ROTATION / 4];
        uint8_t levels[HQ_ROTATION];
        float *values = dense + begin;
        decode_blocks(w, row / 8, begin / 32, blocks, steps);
        for (int64_t step = 0; step < 8 * blocks; step++) memcpy(levels + 4 * step, (uint8_t *)(steps + 2 * step) + 4 * (row % 8), 4);
        for (int64_t k = 0; k < count; k++) values[k] = ((float)levels[k] - zero) * w->column_scale[begin + k];
        rotate(values, count);
        for (int64_t k = 0; k < count; k++) values[k] *= w->input_scale[begin + k] * scale;
    }
}
