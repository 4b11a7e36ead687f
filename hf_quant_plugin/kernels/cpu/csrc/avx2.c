/* AVX2, with FMA and F16C. Only these functions are compiled for it; detect.c decides if they run. */
#include "internal.h"

#ifdef HQ_X86
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,fma,f16c")
#endif

typedef __m256i bytes;
typedef __m256i dots;
typedef __m256 floats;

HQ_INLINE void prefetch(uintptr_t address) { _mm_prefetch((const char *)address, _MM_HINT_T0); }

HQ_INLINE floats floats_load(const float *from) { return _mm256_loadu_ps(from); }
HQ_INLINE void floats_store(float *to, floats v) { _mm256_storeu_ps(to, v); }
HQ_INLINE floats floats_all(float value) { return _mm256_set1_ps(value); }
HQ_INLINE floats floats_mul(floats a, floats b) { return _mm256_mul_ps(a, b); }
HQ_INLINE floats floats_sub(floats a, floats b) { return _mm256_sub_ps(a, b); }
HQ_INLINE floats floats_fma(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
HQ_INLINE floats floats_from_u8(const uint8_t *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from)));
}
HQ_INLINE floats floats_from_i8(const uint8_t *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)));
}
HQ_INLINE floats floats_from_nibbles(const uint8_t *from, int shift) {
    const __m256i wide = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
    return _mm256_cvtepi32_ps(shift ? _mm256_srli_epi32(wide, 4) : _mm256_and_si256(wide, _mm256_set1_epi32(15)));
}
HQ_INLINE floats floats_from_f16(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}
HQ_INLINE floats floats_from_bf16(const uint16_t *from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)), 16));
}
HQ_INLINE void floats_to_f16(uint16_t *to, floats v) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

HQ_INLINE bytes bytes_load(const uint8_t *from) { return _mm256_loadu_si256((const __m256i *)from); }
HQ_INLINE bytes bytes_or(bytes a, bytes b) { return _mm256_or_si256(a, b); }
HQ_INLINE bytes bytes_field(bytes v, int from, int to, int width) {
    if (from > to) v = _mm256_srli_epi16(v, from - to);
    if (from < to) v = _mm256_slli_epi16(v, to - from);
    return _mm256_and_si256(v, _mm256_set1_epi8((char)(((1 << width) - 1) << to)));
}
HQ_INLINE floats bytes_input(bytes v, int64_t input) {
    const __m256i shifted = _mm256_srlv_epi32(v, _mm256_set1_epi32(8 * (int)input));
    return _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(255)));
}
HQ_INLINE bytes bytes_look_up(bytes v, bytes table) { return _mm256_shuffle_epi8(table, v); }
HQ_INLINE floats bytes_level(bytes v, int input, const float *table) {
    const __m256i codes = _mm256_srli_epi32(v, 8 * input);
    const floats low = _mm256_permutevar8x32_ps(floats_load(table), codes);
    const floats high = _mm256_permutevar8x32_ps(floats_load(table + 8), codes);
    return _mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28)));
}
HQ_INLINE void bytes_e4m3(bytes v, floats *levels) {
    /* Sorts the bytes by input, then widens each into the top of an fp16 and shifts its exponent into place. */
    const __m256i by_input = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    v = _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(v, by_input), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    const __m256i zero = _mm256_setzero_si256(), wide[2] = {_mm256_unpacklo_epi8(zero, v), _mm256_unpackhi_epi8(zero, v)};
    for (int j = 0; j < 2; j++) {
        const __m256i halves = _mm256_and_si256(_mm256_srai_epi16(wide[j], 1), _mm256_set1_epi16(-0x4080));
        levels[j] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
        levels[j + 2] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    }
}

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
    int32_t word;
    memcpy(&word, four, 4);
    __m256i x = _mm256_set1_epi32(word);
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

#include "routines.h"
#include "vectors.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const hq_isa hq_avx2 = {"avx2", prepare, multiply, dense_row, VECTOR_ROUTINES};
#endif
