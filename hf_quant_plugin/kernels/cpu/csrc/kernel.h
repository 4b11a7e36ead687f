/* The CPU kernel's C interface. It depends on neither Python nor torch.
 *
 * Tiled layout. Eight output rows form a tile, and 32 inputs of a tile form a block of `bits`
 * 32-byte vectors. A block is read in eight steps; step s yields one byte for each row r and input
 * 4s + j, at position 4r + j. At 8 bits, vector s is step s. Other widths are cut into planes of
 * 4, 2 and 1 bits, lowest bits first, and a plane of w bits holds 8 / w steps in each vector.
 * Scales, zero points and offsets are [tiles][groups][8], and their second level [tiles][supers][8].
 * Padding is zero.
 *
 * A block of trellis codes starts with the 1-bit plane of their path bits. From 3 bits on, the next two bits of each
 * code follow as 2-bit fields: one vector for the even steps, and one for the odd. Any other bit is a 1-bit plane. */
#ifndef HQ_KERNEL_H
#define HQ_KERNEL_H

#include <stddef.h>
#include <stdint.h>

#if defined(_MSC_VER) && !defined(__clang__)
#define HQ_INLINE static __forceinline
#else
#define HQ_INLINE static inline __attribute__((always_inline))
#endif

/* Unrolling is slow to compile where each vector operation is itself a loop, or is instrumented. */
#if defined(HQ_NO_UNROLL) || !defined(__GNUC__)
#define HQ_UNROLL
#else
#define HQ_UNROLL _Pragma("GCC unroll 8")
#endif

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define HQ_X86 1
/* Windows does not align the stack for the wider registers that a compiler may spill. */
#if !defined(_WIN32) && (__GNUC__ >= 9 || __clang_major__ >= 10)
#define HQ_AVX512 1
#endif
#if defined(__GNUC__) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#define HQ_AVX_VNNI 1
#endif
#elif defined(__aarch64__) && defined(__GNUC__)
#define HQ_ARM 1
#if __GNUC__ >= 10 || __clang_major__ >= 14
#define HQ_I8MM 1
#endif
#endif

/* Expands `call(bits)` with a constant, so that each width gets straight-line code. */
#define HQ_FOR_BITS(bits, call) \
    switch (bits) {             \
    case 1: call(1); break;     \
    case 2: call(2); break;     \
    case 3: call(3); break;     \
    case 4: call(4); break;     \
    case 5: call(5); break;     \
    case 6: call(6); break;     \
    case 7: call(7); break;     \
    default: call(8); break;    \
    }

typedef enum { HQ_F32, HQ_F16, HQ_BF16 } hq_dtype;

typedef struct {
    void *data; /* NULL when absent */
    hq_dtype dtype;
} hq_floats;

typedef enum { HQ_LEVELS_INTEGER, HQ_LEVELS_TABLE, HQ_LEVELS_E4M3 } hq_level_kind;
typedef enum { HQ_SCALE_FLOAT, HQ_SCALE_INT8, HQ_SCALE_NIBBLES, HQ_SCALE_E4M3, HQ_SCALE_E8M0, HQ_SCALE_TABLE } hq_scale_code;

/* Any codebook but the uniform one and the trellis. A code stands for level(code) * scale + offset, as in codebooks/scaled.py. */
typedef struct {
    hq_level_kind level_kind;
    int zero; /* an integer level is code - zero */
    hq_scale_code scale_code;
    int has_offset, has_supers;
    hq_dtype super_dtype;
    float levels[256], scale_levels[256];
    /* For int8 activations, a table's level is (byte - 2^(byte_bits - 1)) * byte_step. The 16 bytes come twice. */
    int byte_bits;
    float byte_step;
    uint8_t byte_levels[32];
} hq_codebook;

/* Fills the last three fields from `levels`. */
void hq_fit_byte_levels(hq_codebook *codebook);

#define HQ_MOST_TRELLIS_BITS 5
#define HQ_ROTATION 64 /* the inputs in one Hadamard block */
#define HQ_CELLS 512   /* half units, from -128 to 128 */

/* The tables of the trellis of one width. A level's subset is the low two bits of its index. */
typedef struct {
    int byte_bits;              /* a level is byte - 2^(byte_bits - 1) */
    uint8_t byte_levels[4][32]; /* 16 levels in each, twice */
    /* For the values of each cell, the nearest level in each subset. The four levels come twice. */
    float nearest_level[HQ_CELLS][8];
    uint8_t nearest_index[HQ_CELLS][4];
} hq_trellis;

/* Takes 2^(bits + 1) levels. */
void hq_fit_trellis(hq_trellis *trellis, int bits, const int8_t *levels);

typedef struct {
    int64_t out, in, group_size, groups;
    int bits;
    const uint8_t *codes;
    const void *scale;
    hq_dtype scale_dtype;      /* HQ_F16 or HQ_F32 */
    const uint8_t *zero_point; /* in units of 2^(bits - 8); NULL when symmetric, or with float_zero */
    const void *float_zero;    /* zero points in steps of the scale, or NULL */
    hq_dtype zero_dtype;       /* of float_zero: HQ_F16 or HQ_F32 */
    const float *input_scale;  /* [in], or NULL */
    float gain;                /* multiplies the whole weight */
    /* Trellis codes have these two, an input scale and one group. Other weights have NULL. */
    const hq_trellis *trellis;
    const float *column_scale; /* [in] */
    /* The rest is for a weight with a codebook. Each tensor is NULL where the codebook has none. */
    const hq_codebook *codebook; /* NULL for uniform and trellis codes */
    const void *offset;
    hq_dtype offset_dtype;       /* where scales are floats */
    const void *super_scale, *super_offset;
    int64_t supers, super_span;  /* in a row, and the groups in each */
    const float *scale_shift;    /* [tiles][8] */
} hq_weight;

/* LoRA adds scale * x a' b' to a product. A rank of 0 is no adapter. */
typedef struct {
    int64_t rank;
    hq_floats a, b; /* [rank][in] and [out][rank] */
    float scale;
} hq_adapter;

typedef struct {
    int64_t rows;
    hq_dtype dtype;   /* of x and y */
    const void *x;    /* [rows][in] */
    const void *bias; /* [out], or NULL */
    void *y;          /* [rows][y_width], of which the first `out` are written */
    int int8;         /* round x to int8, in runs of up to 64 inputs within a group */
    hq_dtype bias_dtype; /* hq_linear takes these two as `dtype` and `out` */
    int64_t y_width;
    hq_adapter adapter;     /* only with fp32 x and y */
    const float *adapter_x; /* x with its inputs in the model's order, which may not be the weight's */
} hq_call;

/* The signature of torch_parallel_for. With `run` NULL, work stays on the calling thread. */
typedef void (*hq_range_fn)(int64_t begin, int64_t end, void *context);
typedef struct {
    int32_t (*run)(int64_t begin, int64_t end, int64_t grain, hq_range_fn body, void *context);
    int64_t threads;
} hq_pool;

typedef struct hq_isa hq_isa;
#define HQ_MOST_ISAS 4 /* on one CPU */

/* The instruction sets that this CPU runs, best first; NULL past the last. */
const hq_isa *hq_isa_at(int index);
const char *hq_isa_name(const hq_isa *isa);
/* Whether an instruction set gives the portable kernel's results on some small problems. */
int hq_agrees_with_portable(const hq_isa *isa);

/* Each returns NULL, or what went wrong. */
const char *hq_linear(const hq_isa *isa, hq_pool pool, const hq_weight *w, const hq_call *call);
/* Up to HQ_MOST_PRODUCTS products with as many inputs, in one round of the pool. */
#define HQ_MOST_PRODUCTS 8
const char *hq_linears(const hq_isa *isa, hq_pool pool, const hq_weight *const *weights, const hq_call *calls, int count);
const char *hq_rows(const hq_isa *isa, hq_pool pool, const hq_weight *w, const int64_t *index, int64_t count,
                    float *dense);
/* Converts between a checkpoint's bit stream, [out][ceil(in * bits / 32)] words, and tiles. */
const char *hq_repack(hq_pool pool, int64_t out, int64_t in, int bits, int is_trellis, uint32_t *stream, uint32_t *tiles,
                      int to_tiles);

/* Finds the trellis codes with the least weighted squared error, for each of several sequences. */
typedef struct {
    const hq_trellis *trellis;
    int64_t sequences, length;
    const float *values;     /* [sequences][length], in the units of the levels */
    const float *importance; /* [length] */
    uint8_t *codes;          /* [sequences][length] */
    float *levels;           /* what those codes stand for */
} hq_search_job;
const char *hq_search(const hq_isa *isa, hq_pool pool, const hq_search_job *job);

HQ_INLINE int64_t hq_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
HQ_INLINE int64_t hq_min(int64_t a, int64_t b) { return a < b ? a : b; }
HQ_INLINE int64_t hq_max(int64_t a, int64_t b) { return a > b ? a : b; }
HQ_INLINE int64_t hq_dtype_size(hq_dtype dtype) { return dtype == HQ_F32 ? 4 : 2; }

#endif
