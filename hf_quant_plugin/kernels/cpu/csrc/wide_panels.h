/* Multiplies a panel by several rows at once with AVX-512. A panel holds its two tiles side by side, so one 512-bit
 * vector spans both. The arithmetic is that of `panel_int8` and `add_dense_products`, in the same order.
 * It is part of routines.h. */

#define WIDE_ROWS 8

HQ_INLINE __m512 pair_load(const floats *pair) { return _mm512_loadu_ps(pair); }

/* One instruction. From the intrinsic, gcc makes a separate broadcast and copies of the sums. */
HQ_INLINE __m512i wide_dots_add(__m512i sums, __m512i codes, const int8_t *four) {
#ifdef HQ_SIMDE
    return _mm512_dpbusd_epi32(sums, codes, _mm512_set1_epi32(four_bytes(four)));
#else
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(codes), "m"(*(const int8_t(*)[4])four));
    return sums;
#endif
}

HQ_INLINE void wide_steps(__m512i *dot, const bytes (*codes)[2], const int8_t *fours, int64_t row_bytes, int steps) {
    HQ_UNROLL
    for (int step = 0; step < steps; step++) {
        const __m512i pair = _mm512_loadu_si512(codes[step]);
        HQ_UNROLL
        for (int r = 0; r < WIDE_ROWS; r++) dot[r] = wide_dots_add(dot[r], pair, fours + r * row_bytes + 4 * step);
    }
}

HQ_INLINE void wide_int8_as(const matmul *job, const panel *p, int64_t row, floats (*sums)[2], int has_codebook) {
    const int64_t row_bytes = job->row_bytes;
    const char *at = job->prepared + row * row_bytes + p->first_segment * job->slot_bytes;
    __m512 totals[WIDE_ROWS];
    HQ_UNROLL
    for (int r = 0; r < WIDE_ROWS; r++) totals[r] = pair_load(sums[r]);
    for (int64_t i = 0; i < p->segments; i++, at += job->slot_bytes) {
        const segment *s = job->segments + p->first_segment + i;
        const bytes(*codes)[2] = p->codes + (s->first_step - p->first_step);
        const int8_t *fours = (const int8_t *)(at + sizeof(slot));
        __m512i dot[WIDE_ROWS];
        HQ_UNROLL
        for (int r = 0; r < WIDE_ROWS; r++) dot[r] = _mm512_set1_epi32(((const slot *)(at + r * row_bytes))->seed);
        for (int64_t step = 0; step < s->steps; step += 4) wide_steps(dot, codes + step, fours + 4 * step, row_bytes, 4);
        const __m512 scale = pair_load(p->scale[i]), offset = pair_load(p->offset[i]);
        HQ_UNROLL
        for (int r = 0; r < WIDE_ROWS; r++) {
            const slot *x = (const slot *)(at + r * row_bytes);
            const __m512 sum = _mm512_cvtepi32_ps(dot[r]), x_scale = _mm512_set1_ps(x->scale), x_sum = _mm512_set1_ps(x->sum);
            totals[r] = has_codebook
                            ? _mm512_fmadd_ps(_mm512_mul_ps(sum, x_scale), scale, _mm512_fmadd_ps(offset, x_sum, totals[r]))
                            : _mm512_fmadd_ps(_mm512_fmadd_ps(sum, x_scale, _mm512_mul_ps(offset, x_sum)), scale, totals[r]);
        }
    }
    HQ_UNROLL
    for (int r = 0; r < WIDE_ROWS; r++) _mm512_storeu_ps(sums[r], totals[r]);
}

/* Multiplies the first rows of int8 x, and returns how many. It takes segments of whole runs of four steps. */
static int64_t wide_int8(const matmul *job, const panel *p, floats (*sums)[2]) {
    for (int64_t i = 0; i < p->segments; i++)
        if (job->segments[p->first_segment + i].steps % 4) return 0;
    int64_t row = 0;
    for (; row + WIDE_ROWS <= job->call.rows; row += WIDE_ROWS) {
        if (job->w->codebook)
            wide_int8_as(job, p, row, sums + row, 1);
        else
            wide_int8_as(job, p, row, sums + row, 0);
    }
    return row;
}

/* The same for `count` dense values of each output, and fp32 x. */
static int64_t wide_dense(floats (*values)[2], const float *x, int64_t count, int64_t in, floats (*sums)[2], int64_t rows) {
    int64_t row = 0;
    for (; row + WIDE_ROWS <= rows; row += WIDE_ROWS, x += WIDE_ROWS * in) {
        __m512 totals[WIDE_ROWS];
        HQ_UNROLL
        for (int r = 0; r < WIDE_ROWS; r++) totals[r] = pair_load(sums[row + r]);
        for (int64_t k = 0; k < count; k++) {
            const __m512 pair = pair_load(values[k]);
            HQ_UNROLL
            for (int r = 0; r < WIDE_ROWS; r++) totals[r] = _mm512_fmadd_ps(pair, _mm512_set1_ps(x[r * in + k]), totals[r]);
        }
        HQ_UNROLL
        for (int r = 0; r < WIDE_ROWS; r++) _mm512_storeu_ps(sums[row + r], totals[r]);
    }
    return row;
}
