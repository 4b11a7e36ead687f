/* The vector operations that the x86 instruction sets share: all but the integer dot products. */

typedef __m256i bytes;
typedef __m256i dots;
typedef __m256 floats;

#ifndef PREFETCH_HINT
#define PREFETCH_HINT _MM_HINT_T0
#endif
HQ_INLINE void prefetch(uintptr_t address) { _mm_prefetch((const char *)address, PREFETCH_HINT); }

HQ_INLINE floats floats_load(const float *from) { return _mm256_loadu_ps(from); }
HQ_INLINE void floats_store(float *to, floats v) { _mm256_storeu_ps(to, v); }
HQ_INLINE floats floats_all(float value) { return _mm256_set1_ps(value); }
HQ_INLINE floats floats_mul(floats a, floats b) { return _mm256_mul_ps(a, b); }
HQ_INLINE floats floats_add(floats a, floats b) { return _mm256_add_ps(a, b); }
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
HQ_INLINE floats floats_from_e8m0(const uint8_t *from) {
    const __m256i powers = _mm256_slli_epi32(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from)), 23);
    return _mm256_castsi256_ps(_mm256_max_epi32(powers, _mm256_set1_epi32(1 << 22))); /* 2^-127 is subnormal */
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

HQ_INLINE floats floats_min(floats a, floats b) { return _mm256_min_ps(a, b); }
HQ_INLINE floats floats_max(floats a, floats b) { return _mm256_max_ps(a, b); }
HQ_INLINE floats floats_div(floats a, floats b) { return _mm256_div_ps(a, b); }
HQ_INLINE floats floats_to_exponent(floats v) { return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v), 23)); }
HQ_INLINE floats floats_totals(const floats *v) {
    const floats first = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    const floats second = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    return _mm256_add_ps(_mm256_blend_ps(first, second, 0xf0), _mm256_permute2f128_ps(first, second, 0x21));
}
HQ_INLINE uint64_t floats_less(floats a, floats b) { return (uint32_t)_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ)); }
HQ_INLINE floats floats_take(floats a, const int32_t *index) { /* each half of `a` is the same */
    return _mm256_permutevar_ps(a, _mm256_loadu_si256((const __m256i *)index));
}
HQ_INLINE floats floats_zip(floats a, floats b, int half) {
    const floats low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    return half ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20);
}

HQ_INLINE bytes bytes_load(const uint8_t *from) { return _mm256_loadu_si256((const __m256i *)from); }
HQ_INLINE bytes bytes_or(bytes a, bytes b) { return _mm256_or_si256(a, b); }
HQ_INLINE bytes bytes_xor(bytes a, bytes b) { return _mm256_xor_si256(a, b); }
HQ_INLINE bytes bytes_mask(bytes v, int mask) { return _mm256_and_si256(v, _mm256_set1_epi8((char)mask)); }
HQ_INLINE bytes bytes_shift(bytes v, int left) { return left < 0 ? _mm256_srli_epi16(v, -left) : _mm256_slli_epi16(v, left); }
HQ_INLINE bytes bytes_rows_back(bytes v, bytes before, int lag) {
    const __m256i four_back = _mm256_permute2x128_si256(before, v, 0x21);
    if (lag == 1) return _mm256_alignr_epi8(v, four_back, 12);
    if (lag == 2) return _mm256_alignr_epi8(v, four_back, 8);
    return lag == 4 ? four_back : _mm256_alignr_epi8(four_back, before, 8);
}
HQ_INLINE bytes bytes_choose(bytes a, bytes b, bytes plane, int bit) {
#ifdef HAS_MASK_REGISTERS
    return _mm256_mask_blend_epi8(_mm256_test_epi8_mask(plane, _mm256_set1_epi8((char)(1 << bit))), a, b);
#else
    return _mm256_blendv_epi8(a, b, _mm256_slli_epi16(plane, 7 - bit));
#endif
}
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

/* Rounds 64 values as `round_segment` does, and returns their largest magnitude. */
#define ROUNDS_WHOLE_SEGMENTS
HQ_INLINE float round_whole_segment(const float *values, int8_t *rounded, int32_t *low, int32_t *high) {
    __m256i top = _mm256_setzero_si256(), sums = _mm256_setzero_si256();
    HQ_UNROLL
    for (int v = 0; v < 8; v++)
        top = _mm256_max_epi32(top, _mm256_and_si256(_mm256_castps_si256(floats_load(values + 8 * v)), _mm256_set1_epi32(0x7fffffff)));
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128(top), _mm256_extracti128_si256(top, 1));
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
    const float largest = bits_float((uint32_t)_mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1))));
    const floats inverse = floats_all(largest > 1e-35f ? 127.0f / largest : 0.0f);
    for (int block = 0; block < 2; block++) {
        __m256i nearest[4];
        HQ_UNROLL
        for (int v = 0; v < 4; v++) {
            nearest[v] = _mm256_cvtps_epi32(floats_mul(floats_load(values + 32 * block + 8 * v), inverse));
            sums = _mm256_add_epi32(sums, nearest[v]);
        }
        const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32(nearest[0], nearest[1]), _mm256_packs_epi32(nearest[2], nearest[3]));
        _mm256_storeu_si256((__m256i *)(rounded + 32 * block), _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    half = _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
    half = _mm_and_si128(_mm_hadd_epi32(half, half), _mm_set1_epi32(largest < INFINITY ? -1 : 0)); /* a NaN has no integer */
    *low = _mm_cvtsi128_si32(half), *high = _mm_extract_epi32(half, 1);
    return largest;
}
