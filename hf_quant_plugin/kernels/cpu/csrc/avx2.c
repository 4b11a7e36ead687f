/* AVX2, with FMA and F16C. Only these functions are compiled for it; detect.c decides if they run. */
#include "internal.h"

#ifdef HQ_X86
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,fma,f16c")
#endif

#include "x86.h"

/* Up to 4 bits, each sum is kept as two int16. They may wrap on the way, but the seed brings the
 * end result back into range. From 5 bits they widen at each step. At 8 bits maddubs would
 * saturate, so the codes are centred first and their signs move to the activations. */
HQ_INLINE int32_t dots_seed(int32_t low, int32_t high, int code_bits, int bits) {
    const int32_t centre = 1 << (code_bits - 1);
    if (bits <= 4) return (int32_t)(((uint32_t)(-centre * low) & 0xffff) | (uint32_t)(-centre * high) << 16);
    return bits == 8 ? 0 : -centre * (low + high);
}
HQ_INLINE dots dots_start(int32_t seed) { return _mm256_set1_epi32(seed); }
HQ_INLINE dots dots_add(dots sums, bytes codes, const int8_t *four, int bits) {
    __m256i x = _mm256_set1_epi32(four_bytes(four));
    if (bits == 8) {
        codes = _mm256_xor_si256(codes, _mm256_set1_epi8(-128));
        x = _mm256_sign_epi8(x, codes);
        codes = _mm256_abs_epi8(codes);
    }
    const __m256i pairs = _mm256_maddubs_epi16(codes, x);
    sums = bits <= 4 ? _mm256_add_epi16(sums, pairs)
                     : _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#ifdef __GNUC__
    __asm__("" : "+x"(sums)); /* or gcc regroups the additions and spills the products */
#endif
    return sums;
}
HQ_INLINE floats dots_finish(dots sums, int bits) {
    return _mm256_cvtepi32_ps(bits <= 4 ? _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) : sums);
}

#define WIDE_PANELS "winograd_panels.h"
#include "routines.h"
#include "vectors.h"
#include "viterbi.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const hq_products hq_avx2_products = {prepare_in_pairs, multiply, dense_row, search, .pairs_slots = 1};
const hq_vectors hq_avx2_vectors = VECTOR_ROUTINES;
#endif
