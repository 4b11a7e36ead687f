/* The kernel for a weight with a codebook: level(code) * scale + offset. It is compiled once for each
 * instruction set, as part of routines.h, and needs a few more operations of the including file:
 *
 *   bytes_look_up   replaces each 4-bit code with a byte from a table of 16
 *   bytes_level     one input's eight 4-bit codes, as floats from a table of 16
 *   bytes_e4m3      the four inputs' FP8 codes, as floats of their value / 256
 *   floats_from_i8, floats_from_nibbles, floats_from_e8m0 */

/* Groups whose scales are worked out at once. Few enough that the prefetched codes outlast the pause. */
#define DECODED_GROUPS 16

/* Turns a group's scale and offset into the factors of its integer sum and of its activations' sum. */
HQ_INLINE void to_sum_factors(const hq_weight *w, floats *scale, floats *offset, int has_table) {
    const hq_codebook *codebook = w->codebook;
    if (has_table)
        *scale = floats_mul(*scale, floats_all(codebook->byte_step));
    else
        *offset = floats_fma(*scale, floats_all((float)((1 << (w->bits - 1)) - codebook->zero)), *offset);
}

HQ_INLINE bytes integer_step(const uint8_t *block, int bits, int step, int has_table, bytes table) {
    const bytes codes = unpack_step(block, bits, step);
    return has_table ? bytes_look_up(codes, table) : codes;
}

/* The table of bytes, repeated to fill a vector. */
HQ_INLINE bytes byte_levels(const hq_weight *w) { return bytes_load(w->codebook->byte_levels); }

/* One tile times one row of int8 x, unpacking in registers. Each segment is one group of `steps` steps. */
HQ_INLINE void direct_integers_as(const matmul *job, int64_t tile, int64_t row, int bits, int has_table, int steps,
                                  int sum_bits) {
    const hq_weight *w = job->w;
    const uint8_t *block = w->codes + tile * job->blocks * 32 * bits;
    const char *at = job->prepared + row * job->row_bytes;
    const bytes table = byte_levels(w);
    const int groups_at_once = steps == 4 ? 2 : 1, blocks_at_once = steps == 16 ? 2 : 1;
    const int64_t slot_bytes = (int64_t)sizeof(slot) + 4 * steps;
    floats sums = floats_all(0.0f), offsets = floats_all(0.0f), scale[DECODED_GROUPS], offset[DECODED_GROUPS];
    for (int64_t group = 0; group < job->groups; group += DECODED_GROUPS) {
        const int64_t count = hq_min(DECODED_GROUPS, job->groups - group);
        decode_groups(w, tile, group, count, scale, offset);
        for (int64_t i = 0; i < count; i += groups_at_once, block += blocks_at_once * 32 * bits) {
            prefetch_ahead(block, PREFETCH_BYTES, blocks_at_once * bits);
            HQ_UNROLL
            for (int g = 0; g < groups_at_once; g++, at += slot_bytes) {
                const slot *x = (const slot *)at;
                dots dot = dots_start(x->seed);
                HQ_UNROLL
                for (int b = 0; b < blocks_at_once; b++) {
                    HQ_UNROLL
                    for (int step = 0; step < steps / blocks_at_once; step++) {
                        const bytes codes = integer_step(block + b * 32 * bits, bits, 4 * g + step, has_table, table);
                        dot = dots_add(dot, codes, (const int8_t *)(x + 1) + 32 * b + 4 * step, sum_bits);
                    }
                }
                floats factor = scale[i + g], addend = offset[i + g];
                to_sum_factors(w, &factor, &addend, has_table);
                sums = floats_fma(dots_finish(dot, sum_bits), floats_mul(factor, floats_all(x->scale)), sums);
                if (!has_table) offsets = floats_fma(addend, floats_all(x->sum), offsets);
            }
        }
    }
    write_tile(job, row, tile, floats_fma(offsets, floats_all(1.0f), sums));
}

/* The same for FP8 codes and fp32 x, in groups of whole blocks. */
static void direct_fp8(const matmul *job, int64_t tile, int64_t row) {
    const hq_weight *w = job->w;
    const uint8_t *block = w->codes + tile * job->blocks * 256;
    const float *x = (const float *)job->prepared + row * w->in, *end = x + w->in;
    floats sums = floats_all(0.0f), scale[DECODED_GROUPS], offset[DECODED_GROUPS];
    for (int64_t group = 0; group < job->groups; group++) {
        if (group % DECODED_GROUPS == 0) decode_groups(w, tile, group, hq_min(DECODED_GROUPS, job->groups - group), scale, offset);
        floats dot[4] = {floats_all(0.0f), floats_all(0.0f), floats_all(0.0f), floats_all(0.0f)};
        for (const float *group_end = x + hq_min(w->group_size, end - x); x < group_end; x += 32, block += 256) {
            prefetch_ahead(block, 2 * PREFETCH_BYTES, 8);
            HQ_UNROLL
            for (int step = 0; step < 8; step++) {
                floats levels[4];
                bytes_e4m3(bytes_load(block + 32 * step), levels);
                HQ_UNROLL
                for (int j = 0; j < 4; j++) dot[j] = floats_fma(levels[j], floats_all(x[4 * step + j]), dot[j]);
            }
        }
        const floats factor = floats_mul(scale[group % DECODED_GROUPS], floats_all(256.0f));
        HQ_UNROLL
        for (int j = 0; j < 4; j++) sums = floats_fma(dot[j], factor, sums);
    }
    write_tile(job, row, tile, sums);
}

/* Returns 0, having done nothing, for a form that has no direct routine. Those listed are what files hold. */
static int direct_with_codebook(const matmul *job, int64_t tile, int64_t row) {
    const hq_weight *w = job->w;
    const hq_level_kind kind = w->codebook->level_kind;
    if (w->in % 32) return 0;
    if (kind == HQ_LEVELS_E4M3) {
        if (job->whole_blocks) direct_fp8(job, tile, row);
        return job->whole_blocks;
    }
    if (!job->call.int8 || w->in % w->group_size) return 0;
#define FORM(width, has_table, size, sum)                                                                      \
    if (w->bits == width && (kind == HQ_LEVELS_TABLE) == has_table && w->group_size == size && job->sum_bits == sum) \
        return direct_integers_as(job, tile, row, width, has_table, size / 4, sum), 1;
    FORM(4, 0, 32, 4) FORM(6, 0, 16, 4) FORM(5, 0, 32, 4) FORM(3, 0, 16, 4) FORM(2, 0, 16, 4)
    FORM(4, 1, 64, 8) FORM(4, 1, 32, 8) FORM(4, 1, 32, 4) FORM(4, 1, 16, 4)
    FORM(2, 0, 64, 4) FORM(3, 0, 64, 4) FORM(4, 0, 64, 4) FORM(5, 0, 64, 7) FORM(6, 0, 64, 7) FORM(8, 0, 64, 8)
#undef FORM
    return 0;
}

/* Fills the scales and offsets of a panel whose codes are unpacked. For int8 x, it looks the codes up too. */
static void fill_codebook_panel(const matmul *job, const int64_t *tiles, panel *p) {
    const hq_weight *w = job->w;
    const segment *first = job->segments + p->first_segment, *last = first + p->segments - 1;
    const int has_table = w->codebook->level_kind == HQ_LEVELS_TABLE;
    for (int t = 0; t < 2; t++) {
        floats scale[PANEL_SEGMENTS], offset[PANEL_SEGMENTS];
        decode_groups(w, tiles[t], first->group, last->group - first->group + 1, scale, offset);
        for (int64_t i = 0; i < p->segments; i++) {
            p->scale[i][t] = scale[first[i].group - first->group];
            p->offset[i][t] = offset[first[i].group - first->group];
            if (job->call.int8) to_sum_factors(w, &p->scale[i][t], &p->offset[i][t], has_table);
        }
        if (job->call.int8 && has_table)
            for (int64_t step = 0; step < last->first_step + last->steps - p->first_step; step++)
                p->codes[step][t] = bytes_look_up(p->codes[step][t], byte_levels(w));
    }
}

/* The dense values of the `i`-th segment of a panel, from the start of its first step. */
HQ_INLINE void segment_values(const matmul *job, const panel *p, int64_t i, floats (*values)[2]) {
    const hq_codebook *codebook = job->w->codebook;
    const segment *s = job->segments + p->first_segment + i;
    for (int t = 0; t < 2; t++) {
        const floats unit = floats_all(codebook->level_kind == HQ_LEVELS_E4M3 ? 256.0f : 1.0f);
        const floats scale = floats_mul(p->scale[i][t], unit), zero = floats_all((float)codebook->zero);
        for (int64_t step = 0; step < s->steps; step++) {
            const bytes codes = p->codes[s->first_step - p->first_step + step][t];
            floats levels[4];
            if (codebook->level_kind == HQ_LEVELS_E4M3)
                bytes_e4m3(codes, levels);
            else if (codebook->level_kind == HQ_LEVELS_TABLE)
                for (int j = 0; j < 4; j++) levels[j] = bytes_level(codes, j, codebook->levels);
            else
                for (int j = 0; j < 4; j++) levels[j] = floats_sub(bytes_input(codes, j), zero);
            for (int j = 0; j < 4; j++) values[4 * step + j][t] = floats_fma(levels[j], scale, p->offset[i][t]);
        }
    }
}

HQ_INLINE void add_dense_products(floats (*values)[2], const float *x, int64_t count, int64_t in, floats (*sums)[2],
                                  int rows) {
    floats dot[4][2];
    HQ_UNROLL
    for (int r = 0; r < rows; r++) dot[r][0] = sums[r][0], dot[r][1] = sums[r][1];
    for (int64_t k = 0; k < count; k++) {
        HQ_UNROLL
        for (int r = 0; r < rows; r++) {
            dot[r][0] = floats_fma(values[k][0], floats_all(x[r * in + k]), dot[r][0]);
            dot[r][1] = floats_fma(values[k][1], floats_all(x[r * in + k]), dot[r][1]);
        }
    }
    HQ_UNROLL
    for (int r = 0; r < rows; r++) sums[r][0] = dot[r][0], sums[r][1] = dot[r][1];
}

/* A panel times every row of fp32 x. Each segment is decoded once, for all the rows. */
static void codebook_panel_exact(const matmul *job, const panel *p, floats (*sums)[2]) {
    const int64_t in = job->w->in, rows = job->call.rows;
    HQ_CACHE_ALIGNED floats values[SEGMENT_INPUTS + 4][2];
    for (int64_t i = 0; i < p->segments; i++) {
        const segment *s = job->segments + p->first_segment + i;
        const float *x = (const float *)job->prepared + s->begin;
        const int64_t count = s->end - s->begin;
        segment_values(job, p, i, values);
        int64_t row = wide_dense(values + s->begin % 4, x, count, in, sums, rows);
        for (; row + 4 <= rows; row += 4) add_dense_products(values + s->begin % 4, x + row * in, count, in, sums + row, 4);
        for (; row < rows; row++) add_dense_products(values + s->begin % 4, x + row * in, count, in, sums + row, 1);
    }
}

HQ_INLINE void codebook_panel_rows(const matmul *job, const panel *p, int64_t row, floats (*sums)[2], int rows) {
    if (ONE_WAY_TO_SUM || job->sum_bits == 4)
        panel_int8(job, p, row, sums, rows, 4, 1);
    else if (job->sum_bits == 7)
        panel_int8(job, p, row, sums, rows, 7, 1);
    else
        panel_int8(job, p, row, sums, rows, 8, 1);
}

static void multiply_codebook_panel(const matmul *job, const int64_t *tiles, panel *p, floats (*sums)[2]) {
    fill_codebook_panel(job, tiles, p);
    if (!job->call.int8) {
        codebook_panel_exact(job, p, sums);
        return;
    }
    int64_t row = wide_int8(job, p, sums);
    for (; row + 4 <= job->call.rows; row += 4) codebook_panel_rows(job, p, row, sums + row, 4);
    for (; row < job->call.rows; row++) codebook_panel_rows(job, p, row, sums + row, 1);
}

/* Turns one row's codes, which `dense` holds as floats, into their values. */
static void decode_row(const hq_weight *w, int64_t row, float *dense) {
    const hq_codebook *codebook = w->codebook;
    if (codebook->level_kind == HQ_LEVELS_INTEGER)
        for (int64_t k = 0; k < w->in; k++) dense[k] -= (float)codebook->zero;
    else
        for (int64_t k = 0; k < w->in; k++) dense[k] = codebook->levels[(int32_t)dense[k]];
    floats scale[DECODED_GROUPS], offset[DECODED_GROUPS];
    for (int64_t group = 0; group < w->groups; group++) {
        if (group % DECODED_GROUPS == 0) decode_groups(w, row / 8, group, hq_min(DECODED_GROUPS, w->groups - group), scale, offset);
        float scales[8], offsets[8];
        floats_store(scales, scale[group % DECODED_GROUPS]);
        floats_store(offsets, offset[group % DECODED_GROUPS]);
        const float factor = scales[row % 8], addend = offsets[row % 8];
        const int64_t end = hq_min((group + 1) * w->group_size, w->in);
        for (int64_t k = group * w->group_size; k < end; k++) dense[k] = dense[k] * factor + addend;
    }
}
