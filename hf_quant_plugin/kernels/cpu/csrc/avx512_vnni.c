/* AVX-512 VNNI. A vector of 256 bits fits a tile, and wide_panels.h takes two tiles in 512.
 * It gives the same results as AVX2, to the bit.
 * Only these functions are compiled for it; detect.c decides if they run. */
#include "internal.h"

#ifdef HQ_VNNI
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512vnni"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512vnni,prefer-vector-width=256")
#endif

/* A Xeon keeps more loads in flight for its L2 cache than for its L1. */
#define PREFETCH_HINT _MM_HINT_T1
#define PREFETCH_BYTES 4096

#define HAS_MASK_REGISTERS
#include "x86.h"

/* One instruction sums unsigned codes of any width in 32 bits, and the seed centres them. */
#define ONE_WAY_TO_SUM 1
HQ_INLINE int32_t dots_seed(int32_t low, int32_t high, int code_bits, int bits) {
    (void)bits;
    return -(1 << (code_bits - 1)) * (low + high);
}
HQ_INLINE dots dots_start(int32_t seed) { return _mm256_set1_epi32(seed); }
HQ_INLINE dots dots_add(dots sums, bytes codes, const int8_t *four, int bits) {
    int32_t word;
    (void)bits;
    memcpy(&word, four, 4);
    return _mm256_dpbusd_epi32(sums, codes, _mm256_set1_epi32(word));
}
HQ_INLINE floats dots_finish(dots sums, int bits) {
    (void)bits;
    return _mm256_cvtepi32_ps(sums);
}

#define WIDE_PANELS
#include "routines.h"
#include "vectors.h"
#include "viterbi.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const hq_isa hq_avx512_vnni = {"avx512-vnni", prepare, multiply, dense_row, search, VECTOR_ROUTINES};
#endif
