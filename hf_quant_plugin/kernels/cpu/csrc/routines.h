/* The kernel itself, compiled once for each instruction set. The including file defines:
 *
 *   bytes    one step of a tile: bytes_load, bytes_or, bytes_field (moves a bit field
 *            within each byte), bytes_input (one input's eight codes, as floats)
 *   dots     eight integer sums: dots_seed, dots_start, dots_add, dots_finish. The result is the
 *            sum of (code - 2^(bits - 1)) * activation.
 *   floats   eight floats: floats_load, floats_store, floats_all, floats_mul, floats_add,
 *            floats_sub, floats_fma, floats_from_u8, floats_from_f16, floats_to_f16
 *   prefetch, and what codebooks.h and trellis.h list */

#include "values.h"

/* Defined as 1 where `dots` sums every width alike, which saves compiling a routine for each. */
#ifndef ONE_WAY_TO_SUM
#define ONE_WAY_TO_SUM 0
#endif

/* Segments unpacked at once: their codes for two tiles stay in the L1 cache. */
#define PANEL_SEGMENTS 16
#define PANEL_STEPS (PANEL_SEGMENTS * SEGMENT_INPUTS / 4 + 16)
/* Up to this many rows, unpacking again for each row beats going through a panel. */
#define DIRECT_ROWS 3
#define PREFETCHED_GROUPS 16

#ifdef WIDE_PANELS
#define HQ_CACHE_ALIGNED _Alignas(64)
#else
#define HQ_CACHE_ALIGNED
#endif

HQ_INLINE void store_outputs(void *y, int64_t at, floats outputs, hq_dtype dtype) {
    float values[8];
    if (dtype == HQ_F32) {
        floats_store((float *)y + at, outputs);
    } else if (dtype == HQ_F16) {
        floats_to_f16((uint16_t *)y + at, outputs);
    } else {
        floats_store(values, outputs);
        for (int i = 0; i < 8; i++) ((uint16_t *)y)[at + i] = to_bf16(values[i]);
    }
}

/* Applies the gain and the bias to a tile's sums for some rows of x, which lie `stride` apart, and stores them. */
static void write_rows(const matmul *job, int64_t first_row, int64_t rows, int64_t tile, const floats *sums, int64_t stride) {
    const hq_call call = job->call;
    const int64_t count = hq_min(8, job->w->out - 8 * tile), size = hq_dtype_size(call.dtype);
    float values[8] = {0};
    if (call.bias && count == 8)
        read_values(call.bias, 8 * tile, call.bias_dtype, 8, values);
    else if (call.bias)
        read_values(call.bias, 8 * tile, call.bias_dtype, count, values);
    const floats bias = floats_load(values), gain = floats_all(job->w->gain);
    for (int64_t row = first_row; row < first_row + rows; row++, sums += stride) {
        const int64_t at = row * call.y_width + 8 * tile;
        if (count == 8) {
            store_outputs(call.y, at, floats_fma(*sums, gain, bias), call.dtype);
            continue;
        }
        union { float full[8]; uint16_t half[8]; } outputs;
        store_outputs(&outputs, 0, floats_fma(*sums, gain, bias), call.dtype);
        memcpy((char *)call.y + at * size, &outputs, (size_t)(count * size));
    }
}

HQ_INLINE void write_tile(const matmul *job, int64_t row, int64_t tile, floats sums) { write_rows(job, row, 1, tile, &sums, 0); }

/* With trellis codes, `begin` is the start of a Hadamard block, as each of their segments is one. */
HQ_INLINE void read_inputs(const matmul *job, int64_t row, int64_t begin, int64_t count, float *values) {
    const float *input_scale = job->w->input_scale, *column_scale = job->w->column_scale;
    read_values(job->call.x, row * job->w->in + begin, job->call.dtype, count, values);
    int64_t scaled = 0;
    for (; input_scale && scaled + 8 <= count; scaled += 8)
        floats_store(values + scaled, floats_mul(floats_load(values + scaled), floats_load(input_scale + begin + scaled)));
    for (; input_scale && scaled < count; scaled++) values[scaled] *= input_scale[begin + scaled];
    if (!column_scale) return;
    rotate(values, count);
    for (int64_t i = 0; i < count; i++) values[i] *= column_scale[begin + i];
}

HQ_INLINE void round_segment(const matmul *job, int64_t row, const segment *s, int64_t count, slot *into) {
    float values[SEGMENT_INPUTS];
    int8_t *rounded = (int8_t *)(into + 1);
    read_inputs(job, row, s->begin, count, values);

    /* Magnitudes compare as integers, which lets a NaN win and reach the output through the scale. */
    int32_t top = 0;
    for (int64_t i = 0; i < count; i++) {
        const int32_t magnitude = (int32_t)(float_bits(values[i]) & 0x7fffffff);
        top = magnitude > top ? magnitude : top;
    }
    const float largest = bits_float((uint32_t)top), inverse = largest > 1e-35f ? 127.0f / largest : 0.0f;

    /* Adding 1.5 * 2^23 rounds to the nearest integer, and leaves it in the low bits. */
    int8_t nearest[SEGMENT_INPUTS];
    for (int64_t i = 0; i < count; i++) nearest[i] = (int8_t)float_bits(values[i] * inverse + 12582912.0f);
    if (count != 4 * s->steps) memset(rounded, 0, 4 * (size_t)s->steps);
    memcpy(rounded + s->begin % 4, nearest, (size_t)count);

    int32_t low = 0, high = 0;
    for (int i = 0; i < s->steps; i++) {
        uint32_t word;
        memcpy(&word, rounded + 4 * i, 4);
        word ^= 0x80808080u;
        low += (int32_t)((word & 255) + (word >> 8 & 255)) - 256;
        high += (int32_t)((word >> 16 & 255) + (word >> 24)) - 256;
    }
    into->scale = largest / 127.0f;
    into->sum = into->scale * (float)(low + high);
    into->seed = dots_seed(low, high, job->code_bits, job->sum_bits);
}

/* The same for a whole segment, where the instruction set has `round_whole_segment`. */
HQ_INLINE void round_whole(const matmul *job, int64_t row, const segment *s, slot *into) {
#ifdef ROUNDS_WHOLE_SEGMENTS
    if (s->begin % 4 == 0) {
        float values[SEGMENT_INPUTS];
        int32_t low, high;
        read_inputs(job, row, s->begin, SEGMENT_INPUTS, values);
        into->scale = round_whole_segment(values, (int8_t *)(into + 1), &low, &high) / 127.0f;
        into->sum = into->scale * (float)(low + high);
        into->seed = dots_seed(low, high, job->code_bits, job->sum_bits);
        return;
    }
#endif
    round_segment(job, row, s, SEGMENT_INPUTS, into);
}

static void prepare(const matmul *job, int64_t row) {
    char *into = job->prepared + row * job->row_bytes;
    if (!job->call.int8) {
        read_inputs(job, row, 0, job->w->in, (float *)into);
        return;
    }
    for (int64_t i = 0; i < job->segment_count; i++, into += job->slot_bytes) {
        const segment *s = job->segments + i;
        if (s->end - s->begin == SEGMENT_INPUTS)
            round_whole(job, row, s, (slot *)into);
        else
            round_segment(job, row, s, s->end - s->begin, (slot *)into);
    }
}

HQ_INLINE bytes plane_step(const uint8_t *block, int bits, int width, int step) {
    return bytes_field(bytes_load(block + 32 * plane_vector(bits, width, step)), plane_shift(width, step),
                       plane_start(bits, width), width);
}

HQ_INLINE bytes unpack_step(const uint8_t *block, int bits, int step) {
    if (bits == 8) return bytes_load(block + 32 * step);
    const int widest = bits & 4 ? 4 : bits & 2 ? 2 : 1;
    bytes codes = plane_step(block, bits, widest, step);
    if (widest > 2 && bits & 2) codes = bytes_or(codes, plane_step(block, bits, 2, step));
    if (widest > 1 && bits & 1) codes = bytes_or(codes, plane_step(block, bits, 1, step));
    return codes;
}

/* The address may lie past the weight, so it is an integer and not a pointer. */
HQ_INLINE void prefetch_ahead(const uint8_t *block, int64_t distance, int bits) {
    HQ_UNROLL
    for (int line = 0; line < 32 * bits; line += 64) prefetch((uintptr_t)block + (uintptr_t)(distance + line));
}

/* `at` counts groups from the start of the weight: tile * groups + group. */
HQ_INLINE floats group_floats(const void *values, hq_dtype dtype, int64_t at) {
    return dtype == HQ_F16 ? floats_from_f16((const uint16_t *)values + 8 * at)
                           : floats_load((const float *)values + 8 * at);
}

HQ_INLINE floats group_scale(const hq_weight *w, int64_t at) { return group_floats(w->scale, w->scale_dtype, at); }

HQ_INLINE floats group_zero(const hq_weight *w, int64_t at, int bits) {
    if (w->zero_point) return floats_mul(floats_from_u8(w->zero_point + 8 * at), floats_all((float)(1 << bits) / 256.0f));
    if (w->float_zero) return group_floats(w->float_zero, w->zero_dtype, at);
    return floats_all(bits == 1 ? 0.5f : (float)(1 << (bits - 1)));
}

/* What a code of 2^(bits - 1) stands for, in steps of the scale. */
HQ_INLINE floats centre_offset(floats zero, int bits) { return floats_sub(floats_all((float)(1 << (bits - 1))), zero); }

HQ_INLINE floats add_segment(floats sums, floats dot, const slot *x, floats scale, floats offset) {
    return floats_fma(floats_fma(dot, floats_all(x->scale), floats_mul(offset, floats_all(x->sum))), scale, sums);
}

HQ_INLINE floats add_offset_segment(floats sums, floats dot, const slot *x, floats scale, floats offset) {
    return floats_fma(floats_mul(dot, floats_all(x->scale)), scale, floats_fma(offset, floats_all(x->sum), sums));
}

HQ_INLINE dots dot_block(dots dot, const uint8_t *block, const int8_t *x, int bits) {
    prefetch_ahead(block, PREFETCH_BYTES, bits);
    HQ_UNROLL
    for (int step = 0; step < 8; step++) dot = dots_add(dot, unpack_step(block, bits, step), x + 4 * step, bits);
    return dot;
}

/* One tile times one row of x, unpacking in registers. Decoding spends its time here. */
HQ_INLINE void direct_as(const matmul *job, int64_t tile, int64_t row, int bits) {
    const hq_weight *w = job->w;
    const uint8_t *block = w->codes + tile * job->blocks * 32 * bits;
    const char *at = job->prepared + row * job->row_bytes;
    const int64_t scale_bytes = 8 * hq_dtype_size(w->scale_dtype);
    floats sums = floats_all(0.0f);
    for (int64_t i = 0; i < job->segment_count; i++, at += job->slot_bytes) {
        const slot *x = (const slot *)at;
        const int64_t group = tile * job->groups + job->segments[i].group;
        prefetch((uintptr_t)w->scale + (uintptr_t)((group + PREFETCHED_GROUPS) * scale_bytes));
        if (w->zero_point) prefetch((uintptr_t)w->zero_point + (uintptr_t)((group + PREFETCHED_GROUPS) * 8));
        dots dot = dot_block(dots_start(x->seed), block, (const int8_t *)(x + 1), bits);
        block += 32 * bits;
        if (job->segments[i].steps > 8) {
            dot = dot_block(dot, block, (const int8_t *)(x + 1) + 32, bits);
            block += 32 * bits;
        }
        sums = add_segment(sums, dots_finish(dot, bits), x, group_scale(w, group),
                           centre_offset(group_zero(w, group, bits), bits));
    }
    write_tile(job, row, tile, sums);
}

/* Some segments of two tiles, with one code to a byte. */
typedef struct {
    HQ_CACHE_ALIGNED bytes codes[PANEL_STEPS][2];
    floats scale[PANEL_SEGMENTS][2], zero[PANEL_SEGMENTS][2], offset[PANEL_SEGMENTS][2];
    int64_t first_segment, segments, first_step;
} panel;

HQ_INLINE void fill_panel_as(const matmul *job, const int64_t *tiles, panel *p, int bits) {
    const segment *first = job->segments + p->first_segment, *last = first + p->segments - 1;
    const int64_t first_block = first->begin / 32, blocks = hq_ceil_div(last->end, 32) - first_block;
    p->first_step = 8 * first_block;
    for (int t = 0; t < 2; t++) {
        const uint8_t *block = job->w->codes + (tiles[t] * job->blocks + first_block) * 32 * bits;
        for (int64_t b = 0; b < blocks; b++, block += 32 * bits) {
            /* The same panel of the next pair: it has this pair's whole running time to arrive. */
            prefetch_ahead(block, 2 * job->blocks * 32 * bits, bits);
            HQ_UNROLL
            for (int step = 0; step < 8; step++) p->codes[8 * b + step][t] = unpack_step(block, bits, step);
        }
        for (int64_t i = 0; !job->w->codebook && i < p->segments; i++) {
            const int64_t group = tiles[t] * job->groups + first[i].group;
            p->scale[i][t] = group_scale(job->w, group);
            p->zero[i][t] = group_zero(job->w, group, bits);
            p->offset[i][t] = centre_offset(p->zero[i][t], bits);
        }
    }
}

HQ_INLINE void panel_step(dots (*dot)[2], const bytes *codes, const int8_t *four, int64_t row_bytes, int rows, int bits) {
    HQ_UNROLL
    for (int r = 0; r < rows; r++) {
        dot[r][0] = dots_add(dot[r][0], codes[0], four + r * row_bytes, bits);
        dot[r][1] = dots_add(dot[r][1], codes[1], four + r * row_bytes, bits);
    }
}

/* Two tiles times `rows` rows of x, in eight accumulators when `rows` is 4. A uniform weight's offsets are in
 * steps of its scale, and those of one with a codebook are not. */
HQ_INLINE void panel_int8(const matmul *job, const panel *p, int64_t row, floats (*sums)[2], int rows, int bits,
                          int has_codebook) {
    const int64_t row_bytes = job->row_bytes;
    const char *at = job->prepared + row * row_bytes + p->first_segment * job->slot_bytes;
    for (int64_t i = 0; i < p->segments; i++, at += job->slot_bytes) {
        const segment *s = job->segments + p->first_segment + i;
        const bytes(*codes)[2] = p->codes + (s->first_step - p->first_step);
        dots dot[4][2];
        HQ_UNROLL
        for (int r = 0; r < rows; r++) dot[r][0] = dot[r][1] = dots_start(((const slot *)(at + r * row_bytes))->seed);
        const int8_t *four = (const int8_t *)(at + sizeof(slot));
        int64_t step = 0;
        for (; step + 8 <= s->steps; step += 8) {
            HQ_UNROLL
            for (int j = 0; j < 8; j++) panel_step(dot, codes[step + j], four + 4 * (step + j), row_bytes, rows, bits);
        }
        if (has_codebook && step + 4 <= s->steps) { /* a group of 16 */
            HQ_UNROLL
            for (int j = 0; j < 4; j++) panel_step(dot, codes[step + j], four + 4 * (step + j), row_bytes, rows, bits);
            step += 4;
        }
        for (; step < s->steps; step++) panel_step(dot, codes[step], four + 4 * step, row_bytes, rows, bits);
        HQ_UNROLL
        for (int r = 0; r < rows; r++) {
            const slot *x = (const slot *)(at + r * row_bytes);
            HQ_UNROLL
            for (int t = 0; t < 2; t++) {
                const floats sum = dots_finish(dot[r][t], bits);
                sums[r][t] = has_codebook ? add_offset_segment(sums[r][t], sum, x, p->scale[i][t], p->offset[i][t])
                                          : add_segment(sums[r][t], sum, x, p->scale[i][t], p->offset[i][t]);
            }
        }
    }
}

HQ_INLINE void panel_exact(const matmul *job, const panel *p, int64_t row, floats (*sums)[2], int rows) {
    const int64_t in = job->w->in;
    const float *x = (const float *)job->prepared + row * in;
    for (int64_t i = 0; i < p->segments; i++) {
        const segment *s = job->segments + p->first_segment + i;
        floats dot[4][2];
        HQ_UNROLL
        for (int r = 0; r < rows; r++) dot[r][0] = dot[r][1] = floats_all(0.0f);
        for (int64_t k = s->begin; k < s->end; k++) {
            HQ_UNROLL
            for (int t = 0; t < 2; t++) {
                const floats steps = floats_sub(bytes_input(p->codes[(k >> 2) - p->first_step][t], k & 3), p->zero[i][t]);
                HQ_UNROLL
                for (int r = 0; r < rows; r++) dot[r][t] = floats_fma(steps, floats_all(x[r * in + k]), dot[r][t]);
            }
        }
        HQ_UNROLL
        for (int r = 0; r < rows; r++) {
            sums[r][0] = floats_fma(dot[r][0], p->scale[i][0], sums[r][0]);
            sums[r][1] = floats_fma(dot[r][1], p->scale[i][1], sums[r][1]);
        }
    }
}

/* With a panel unpacked, only the way of summing depends on the width: up to 4 bits, 7, or 8. */
HQ_INLINE void panel_rows(const matmul *job, const panel *p, int64_t row, floats (*sums)[2], int rows) {
    if (!job->call.int8)
        panel_exact(job, p, row, sums, rows);
    else if (ONE_WAY_TO_SUM || job->sum_bits == 4)
        panel_int8(job, p, row, sums, rows, 4, 0);
    else if (job->sum_bits == 7)
        panel_int8(job, p, row, sums, rows, 7, 0);
    else
        panel_int8(job, p, row, sums, rows, 8, 0);
}

/* An instruction set may multiply a panel's first rows its own way. WIDE_PANELS names the file that does. */
#ifdef WIDE_PANELS
#include WIDE_PANELS
#else
#define wide_int8(...) 0
#define wide_dense(...) 0
#endif

#include "scales.h"

#include "codebooks.h"

#include "trellis.h"

static void multiply_by_panels(const matmul *job, const int64_t *tiles) {
    const int64_t rows = job->call.rows;
    floats sums[SLAB_ROWS][2];
    panel p;
    memset(sums, 0, (size_t)rows * sizeof sums[0]);
    for (p.first_segment = 0; p.first_segment < job->segment_count; p.first_segment += PANEL_SEGMENTS) {
        p.segments = hq_min(PANEL_SEGMENTS, job->segment_count - p.first_segment);
        if (job->w->trellis) {
            fill_trellis_panel(job, tiles, &p);
        } else {
#define CALL(bits) fill_panel_as(job, tiles, &p, bits)
            HQ_FOR_BITS(job->w->bits, CALL)
#undef CALL
        }
        if (job->w->codebook) {
            multiply_codebook_panel(job, tiles, &p, sums);
            continue;
        }
        int64_t row = job->call.int8 ? wide_int8(job, &p, sums) : 0;
        for (; row + 4 <= rows; row += 4) panel_rows(job, &p, row, sums + row, 4);
        for (; row < rows; row++) panel_rows(job, &p, row, sums + row, 1);
    }
    for (int64_t t = 0; t <= tiles[1] - tiles[0]; t++) write_rows(job, 0, rows, tiles[t], (const floats *)sums + t, 2);
}

static void multiply(const matmul *job, int64_t pair) {
    const int64_t tiles[2] = {2 * pair, hq_min(2 * pair + 1, job->tiles - 1)}; /* an odd last tile pairs with itself */
    if (job->w->codebook) {
        int is_direct = job->call.rows <= DIRECT_ROWS;
        for (int64_t tile = tiles[0]; is_direct && tile <= tiles[1]; tile++)
            for (int64_t row = 0; is_direct && row < job->call.rows; row++) is_direct = direct_with_codebook(job, tile, row);
        if (!is_direct) multiply_by_panels(job, tiles);
        return;
    }
    if (!job->call.int8 || !job->whole_blocks || job->call.rows > DIRECT_ROWS) {
        multiply_by_panels(job, tiles);
        return;
    }
    for (int64_t tile = tiles[0]; tile <= tiles[1]; tile++)
        for (int64_t row = 0; row < job->call.rows; row++) {
            if (job->w->trellis) {
                direct_trellis(job, tile, row);
                continue;
            }
#define CALL(bits) direct_as(job, tile, row, bits)
            HQ_FOR_BITS(job->w->bits, CALL)
#undef CALL
        }
}

HQ_INLINE void row_codes_as(const hq_weight *w, int64_t row, float *dense, int bits) {
    const uint32_t *words = (const uint32_t *)w->codes + row / 8 * hq_ceil_div(w->in, 32) * 8 * bits + row % 8;
    for (int64_t begin = 0; begin < w->in; begin += 32, words += 8 * bits) {
        uint32_t steps[8];
        HQ_UNROLL
        for (int step = 0; step < 8; step++) steps[step] = step_codes(words, bits, step);
        const uint8_t *codes = (const uint8_t *)steps;
        if (begin + 32 <= w->in)
            for (int i = 0; i < 32; i += 8) floats_store(dense + begin + i, floats_from_u8(codes + i));
        else
            for (int64_t i = 0; i < w->in - begin; i++) dense[begin + i] = codes[i];
    }
}

/* Multiplies in the same order as QuantWeight.dequantize, so that the two agree to the bit. */
static void dense_row(const hq_weight *w, int64_t row, float *dense) {
    if (w->trellis) {
        trellis_row(w, row, dense);
        return;
    }
#define CALL(bits) row_codes_as(w, row, dense, bits)
    HQ_FOR_BITS(w->bits, CALL)
#undef CALL
    const int64_t in = w->in, groups = w->groups;
    if (w->codebook) decode_row(w, row, dense);
    for (int64_t group = 0; !w->codebook && group < groups; group++) {
        float scales[8], zeros[8];
        floats_store(scales, group_scale(w, row / 8 * groups + group));
        floats_store(zeros, group_zero(w, row / 8 * groups + group, w->bits));
        const float scale = scales[row % 8], zero = zeros[row % 8];
        const int64_t end = hq_min((group + 1) * w->group_size, in);
        for (int64_t k = group * w->group_size; k < end; k++) dense[k] = (dense[k] - zero) * scale;
    }
    const float *input_scale = w->input_scale, gain = w->gain;
    if (input_scale)
        for (int64_t k = 0; k < in; k++) dense[k] *= input_scale[k];
    if (gain != 1.0f)
        for (int64_t k = 0; k < in; k++) dense[k] *= gain;
}
