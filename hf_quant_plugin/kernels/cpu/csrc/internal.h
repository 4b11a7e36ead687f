/* What the scheduler, the layout and the instruction sets share. */
#ifndef HQ_INTERNAL_H
#define HQ_INTERNAL_H

#include <math.h>
#include <string.h>

#include "attention.h"
#include "fused.h"

/* 64 products of a centred 4-bit code and an int8 are the most that two int16 lanes can sum. */
#define SEGMENT_INPUTS 64
/* Rows of x in flight at once, which bounds the scratch memory. */
#define SLAB_ROWS 256

/* A run of inputs within one group, which shares an activation scale. A step that straddles two
 * segments belongs to both; each has zeros for the other's activations. */
typedef struct {
    int32_t begin, end, group, first_step, steps;
} segment;

/* One row's rounded activations in one segment: this header, then four int8 for each step. */
typedef struct {
    float scale, sum;
    int32_t seed; /* an accumulator's start, which centres the codes */
} slot;
#define PAIRED_SLOT_BYTES (2 * SEGMENT_INPUTS + 16)

typedef struct {
    const hq_weight *w;
    hq_call call; /* one slab */
    int64_t blocks, groups, tiles;
    const segment *segments;
    int64_t segment_count;
    /* Integer products centre their codes on 2^(code_bits - 1). They are summed as codes of sum_bits would be:
     * 4 in 16 bits, 7 in 32 bits, or 8 with the codes centred first. */
    int code_bits, sum_bits;
    int whole_blocks; /* no group ends inside a block */
    char *prepared;   /* for each row: its slots, or x * input_scale in fp32 when exact */
    int64_t slot_bytes, row_bytes;
    int has_paired_slots; /* a row's slots are followed by the same values in the form of winograd_panels.h */
    float *reduced; /* with an adapter, scale * x a' as [rows][rank] */
} matmul;

/* The routines of routines.h and viterbi.h. */
typedef struct {
    void (*prepare)(const matmul *job, int64_t row);
    void (*multiply)(const matmul *job, int64_t tile_pair);
    void (*dense_row)(const hq_weight *w, int64_t row, float *dense);
    void (*search)(const hq_search_job *job, int64_t sequence, uint64_t *decisions); /* which has room for one sequence */
    int pairs_slots; /* whether it has winograd_panels.h */
} hq_products;

/* The routines of vectors.h. `at` is an index into the hq_floats. */
typedef struct {
    void (*read)(hq_floats from, int64_t at, int64_t count, float *to);
    void (*write)(const float *from, int64_t count, hq_floats to, int64_t at);
    /* matrix @ x, for a matrix of [rows][width] */
    void (*dots)(const float *x, hq_floats matrix, int64_t at, int64_t rows, int64_t width, float *dots);
    void (*add_scaled)(float *y, const float *x, float factor, int64_t count);
    void (*activate)(hq_activation activation, const float *gate, const float *up, int64_t count, float *y);
    void (*normalise)(const hq_norm *norm, float *values, int64_t count);
    void (*turn)(hq_rotary rotary, float *x, const float *cos, const float *sin, int64_t half);
    void (*hadamard)(float *values, int64_t count);
    /* Writes one key or value. A packed format rotates `values` in place. */
    void (*store_row)(float *values, int64_t width, hq_row_format format, char *row);
    void (*attend_to_chunk)(const hq_attend_job *job, const query_set *queries, int64_t begin, int64_t end, float *partial);
    /* These two return 0 when out of memory. */
    int (*attend_in_tiles)(const hq_attend_job *job, const query_set *queries);
    int (*multiply_dense_rows)(const hq_dense_job *job, int64_t first_row, int64_t rows, int64_t first_output, int64_t end);
} hq_vectors;

struct hq_isa {
    const char *name;
    const hq_products *products;
    const hq_vectors *vectors;
};

extern const hq_products hq_avx512_vnni_products, hq_avx_vnni_products, hq_avx2_products, hq_i8mm_products, hq_neon_products,
    hq_portable_products;
extern const hq_vectors hq_avx512_vectors, hq_avx2_vectors, hq_neon_vectors, hq_portable_vectors;
extern const hq_isa hq_portable;

/* An elementwise step costs about this many multiply-adds for each value. */
#define STEP_WORK 16.0

HQ_INLINE hq_floats as_floats(const float *values) { return (hq_floats){(void *)values, HQ_F32}; }

/* Calls `body(context, i)` for each i below `count`. `work` is the total, in multiply-adds. */
const char *hq_for_each(hq_pool pool, int64_t count, double work, void (*body)(const void *, int64_t),
                        const void *context);
/* The same for tasks of unequal length, which threads take one at a time. */
const char *hq_for_each_in_turn(hq_pool pool, int64_t count, double work, void (*body)(const void *, int64_t),
                                const void *context);

/* Where step `step` of the plane of `width` bits lies. The plane's first vector has the same
 * number as its lowest bit in the code: the total width of the planes before it. */
HQ_INLINE int plane_start(int bits, int width) { return bits & ~(2 * width - 1); }
HQ_INLINE int plane_vector(int bits, int width, int step) { return plane_start(bits, width) + step * width / 8; }
HQ_INLINE int plane_shift(int width, int step) { return step * width % 8; }
HQ_INLINE uint32_t plane_mask(int width) { return ((1u << width) - 1) * 0x01010101u; }

/* One row's four codes at a step, one to a byte. `words` is that row's word in the first vector. */
HQ_INLINE uint32_t step_codes(const uint32_t *words, int bits, int step) {
    uint32_t codes = 0;
    HQ_UNROLL
    for (int width = 8; width; width /= 2)
        if (bits & width)
            codes |= (words[8 * plane_vector(bits, width, step)] >> plane_shift(width, step) & plane_mask(width))
                     << plane_start(bits, width);
    return codes;
}

HQ_INLINE int32_t four_bytes(const int8_t *four) {
    int32_t word;
    memcpy(&word, four, 4);
    return word;
}

HQ_INLINE uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

HQ_INLINE float bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

HQ_INLINE uint16_t to_bf16(float value) {
    const uint32_t bits = float_bits(value), nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (uint16_t)((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : nearest_even);
}

#endif
