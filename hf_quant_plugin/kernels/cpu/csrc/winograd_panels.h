/* Multiplies a panel of 8-bit codes by several rows with AVX2, whose byte products would saturate. It is part of
 * routines.h, and its sums are those of `panel_int8`.
 *
 * Winograd's inner product (1968) does twice the work with each 16-bit multiplication:
 *     (w0 + x1)(w1 + x0) = w0 x0 + w1 x1 + w0 w1 + x0 x1
 * and the last two terms are worked out once for all the rows, and once for all the outputs. */

#define wide_dense(...) 0
#define PAIRED_SEGMENTS 8 /* their codes, as int16, stay in the L1 cache */

/* One row's activations in one segment: for each step, the first and third of them, and the second and fourth. */
typedef struct {
    int32_t even[SEGMENT_INPUTS / 4], odd[SEGMENT_INPUTS / 4];
    float scale, sum;
    int32_t seed, unused;
} paired_slot;
_Static_assert(sizeof(paired_slot) == PAIRED_SLOT_BYTES, "schedule.c makes room for these");

typedef struct {
    __m256i even[SEGMENT_INPUTS / 4][2], odd[SEGMENT_INPUTS / 4][2], own_products[2];
} paired_codes;

HQ_INLINE paired_slot *paired_slots(const matmul *job, int64_t row) {
    return (paired_slot *)(job->prepared + row * job->row_bytes + job->segment_count * job->slot_bytes);
}

static void pair_activations(const matmul *job, int64_t row) {
    const char *at = job->prepared + row * job->row_bytes;
    for (int64_t i = 0; i < job->segment_count; i++, at += job->slot_bytes) {
        const slot *x = (const slot *)at;
        paired_slot *into = paired_slots(job, row) + i;
        __m256i excess = _mm256_setzero_si256();
        for (int step = 0; step < job->segments[i].steps; step += 8) {
            const __m256i four = bytes_load((const uint8_t *)(x + 1) + 4 * step);
            const __m256i even = _mm256_srai_epi16(_mm256_slli_epi16(four, 8), 8), odd = _mm256_srai_epi16(four, 8);
            _mm256_storeu_si256((__m256i *)(into->even + step), even), _mm256_storeu_si256((__m256i *)(into->odd + step), odd);
            excess = _mm256_add_epi32(excess, _mm256_madd_epi16(even, odd));
        }
        __m128i total = _mm_add_epi32(_mm256_castsi256_si128(excess), _mm256_extracti128_si256(excess, 1));
        total = _mm_hadd_epi32(total, total);
        into->scale = x->scale, into->sum = x->sum, into->seed = -_mm_cvtsi128_si32(_mm_hadd_epi32(total, total));
    }
}

static void pair_codes(const bytes (*codes)[2], int64_t steps, paired_codes *into) {
    const __m256i centre = _mm256_set1_epi8(-128);
    for (int t = 0; t < 2; t++) {
        __m256i own_products = _mm256_setzero_si256();
        for (int64_t step = 0; step < steps; step++) {
            const __m256i four = _mm256_xor_si256(codes[step][t], centre);
            const __m256i even = _mm256_srai_epi16(_mm256_slli_epi16(four, 8), 8), odd = _mm256_srai_epi16(four, 8);
            into->even[step][t] = even, into->odd[step][t] = odd;
            own_products = _mm256_add_epi32(own_products, _mm256_madd_epi16(even, odd));
        }
        into->own_products[t] = own_products;
    }
}

HQ_INLINE __m256i add_paired_step(__m256i sums, __m256i even, __m256i odd, __m256i even_x, __m256i odd_x) {
    const __m256i products = _mm256_madd_epi16(_mm256_add_epi16(even, odd_x), _mm256_add_epi16(odd, even_x));
#ifdef __GNUC__
    __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products)); /* from the intrinsic, gcc makes copies of the sums */
    return sums;
#else
    return _mm256_add_epi32(sums, products);
#endif
}

/* Four rows times `count` segments of a panel, from its `first` on. */
HQ_INLINE void multiply_paired(const matmul *job, const panel *p, int64_t first, int64_t count, const paired_codes *codes,
                               int64_t row, floats (*sums)[2], int has_codebook) {
    const paired_slot *x[4];
    for (int r = 0; r < 4; r++) x[r] = paired_slots(job, row + r) + p->first_segment + first;
    for (int64_t i = first; i < first + count; i++, codes++) {
        const int64_t steps = job->segments[p->first_segment + i].steps;
        __m256i dot[4][2];
        HQ_UNROLL
        for (int j = 0; j < 8; j++) dot[j / 2][j % 2] = _mm256_sub_epi32(_mm256_set1_epi32(x[j / 2]->seed), codes->own_products[j % 2]);
        for (int64_t step = 0; step < steps; step++) {
            const __m256i even[2] = {codes->even[step][0], codes->even[step][1]}, odd[2] = {codes->odd[step][0], codes->odd[step][1]};
            HQ_UNROLL
            for (int r = 0; r < 4; r++) {
                const __m256i even_x = _mm256_set1_epi32(x[r]->even[step]), odd_x = _mm256_set1_epi32(x[r]->odd[step]);
                dot[r][0] = add_paired_step(dot[r][0], even[0], odd[0], even_x, odd_x);
                dot[r][1] = add_paired_step(dot[r][1], even[1], odd[1], even_x, odd_x);
            }
        }
        HQ_UNROLL
        for (int r = 0; r < 4; r++) {
            const slot own = {x[r]->scale, x[r]->sum, 0};
            HQ_UNROLL
            for (int t = 0; t < 2; t++) {
                const floats sum = _mm256_cvtepi32_ps(dot[r][t]);
                sums[r][t] = has_codebook ? add_offset_segment(sums[r][t], sum, &own, p->scale[i][t], p->offset[i][t])
                                          : add_segment(sums[r][t], sum, &own, p->scale[i][t], p->offset[i][t]);
            }
            x[r]++;
        }
    }
}

/* Multiplies the first rows of int8 x, and returns how many. */
static int64_t wide_int8(const matmul *job, const panel *p, floats (*sums)[2]) {
    const int64_t rows = job->has_paired_slots ? job->call.rows - job->call.rows % 4 : 0;
    for (int64_t first = 0; rows && first < p->segments; first += PAIRED_SEGMENTS) {
        const int64_t count = hq_min(PAIRED_SEGMENTS, p->segments - first);
        const segment *s = job->segments + p->first_segment + first;
        paired_codes codes[PAIRED_SEGMENTS];
        for (int64_t i = 0; i < count; i++) pair_codes(p->codes + (s[i].first_step - p->first_step), s[i].steps, codes + i);
        for (int64_t row = 0; row < rows; row += 4) {
            if (job->w->codebook)
                multiply_paired(job, p, first, count, codes, row, sums + row, 1);
            else
                multiply_paired(job, p, first, count, codes, row, sums + row, 0);
        }
    }
    return rows;
}

static void prepare_in_pairs(const matmul *job, int64_t row) {
    prepare(job, row);
    if (job->has_paired_slots) pair_activations(job, row);
}
