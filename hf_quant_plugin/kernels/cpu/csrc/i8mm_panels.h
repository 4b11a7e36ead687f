/* Multiplies a panel by four rows at once with smmla, which takes two outputs and two rows of x, of eight inputs each.
 * The arithmetic is that of `panel_int8`, in the same order. It is part of routines.h. */

#define wide_dense(...) 0

/* Two steps of a panel. Vector i has the eight codes of output 2i, and then those of output 2i + 1. */
typedef struct {
    uint32x4_t outputs[8];
} step_pair;

/* The sums come as (output 0, row 0), (output 0, row 1), (output 1, row 0), (output 1, row 1). */
HQ_INLINE int32x4_t matrix_dots(int32x4_t sums, uint32x4_t codes, int8x16_t x) {
    __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(x));
    return sums;
}

static void pair_steps(const matmul *job, const panel *p, int64_t steps, step_pair *pairs) {
    const uint8x16_t centre = vdupq_n_u8(job->sum_bits == 8 ? 128 : 0); /* as in `half_dot` */
    for (int64_t step = 0; step < steps; step += 2)
        for (int half = 0; half < 4; half++) {
            const bytes first = p->codes[step][half / 2], second = p->codes[step + 1][half / 2];
            const uint32x4_t a = vreinterpretq_u32_u8(veorq_u8(half % 2 ? first.high : first.low, centre));
            const uint32x4_t b = vreinterpretq_u32_u8(veorq_u8(half % 2 ? second.high : second.low, centre));
            pairs[step / 2].outputs[2 * half] = vzip1q_u32(a, b), pairs[step / 2].outputs[2 * half + 1] = vzip2q_u32(a, b);
        }
}

/* One row's sums for four outputs, from the two vectors that hold them. */
HQ_INLINE float32x4_t row_of(const int32x4_t *dot, int row, int32_t seed) {
    return vcvtq_f32_s32(vaddq_s32(row ? vuzp2q_s32(dot[0], dot[1]) : vuzp1q_s32(dot[0], dot[1]), vdupq_n_s32(seed)));
}

static void multiply_four_rows(const matmul *job, const panel *p, const step_pair *pairs, int64_t row, floats (*sums)[2]) {
    const int64_t row_bytes = job->row_bytes;
    const char *at = job->prepared + row * row_bytes + p->first_segment * job->slot_bytes;
    for (int64_t i = 0; i < p->segments; i++, at += job->slot_bytes) {
        const segment *s = job->segments + p->first_segment + i;
        const step_pair *codes = pairs + (s->first_step - p->first_step) / 2;
        const int8_t *eight = (const int8_t *)(at + sizeof(slot));
        int32x4_t dot[2][8];
        HQ_UNROLL
        for (int o = 0; o < 8; o++) dot[0][o] = dot[1][o] = vdupq_n_s32(0);
        for (int64_t step = 0; step < s->steps; step += 2, codes++, eight += 8) {
            HQ_UNROLL
            for (int r = 0; r < 2; r++) {
                const int8x16_t x = vcombine_s8(vld1_s8(eight + 2 * r * row_bytes), vld1_s8(eight + (2 * r + 1) * row_bytes));
                HQ_UNROLL
                for (int o = 0; o < 8; o++) dot[r][o] = matrix_dots(dot[r][o], codes->outputs[o], x);
            }
        }
        HQ_UNROLL
        for (int r = 0; r < 4; r++) {
            const slot *x = (const slot *)(at + r * row_bytes);
            HQ_UNROLL
            for (int t = 0; t < 2; t++) {
                const floats sum = {row_of(dot[r / 2] + 4 * t, r % 2, x->seed), row_of(dot[r / 2] + 4 * t + 2, r % 2, x->seed)};
                sums[r][t] = job->w->codebook ? add_offset_segment(sums[r][t], sum, x, p->scale[i][t], p->offset[i][t])
                                              : add_segment(sums[r][t], sum, x, p->scale[i][t], p->offset[i][t]);
            }
        }
    }
}

/* Multiplies the first rows of int8 x, and returns how many. It takes segments of whole pairs of steps. */
static int64_t wide_int8(const matmul *job, const panel *p, floats (*sums)[2]) {
    const segment *first = job->segments + p->first_segment, *last = first + p->segments - 1;
    if (job->call.rows < 4) return 0;
    for (const segment *s = first; s <= last; s++)
        if (s->steps % 2 || s->first_step % 2) return 0;
    step_pair pairs[PANEL_STEPS / 2];
    pair_steps(job, p, last->first_step + last->steps - p->first_step, pairs);
    int64_t row = 0;
    for (; row + 4 <= job->call.rows; row += 4) multiply_four_rows(job, p, pairs, row, sums + row);
    return row;
}
