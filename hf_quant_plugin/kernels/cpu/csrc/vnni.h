/* The integer dot products of avx_vnni.c and avx512_vnni.c, which name their instruction DOT_BYTES.
 * It sums unsigned codes of any width in 32 bits, and the seed centres them. The results are AVX2's, to the bit. */

#define ONE_WAY_TO_SUM 1
HQ_INLINE int32_t dots_seed(int32_t low, int32_t high, int code_bits, int bits) {
    (void)bits;
    return -(1 << (code_bits - 1)) * (low + high);
}
HQ_INLINE dots dots_start(int32_t seed) { return _mm256_set1_epi32(seed); }
HQ_INLINE dots dots_add(dots sums, bytes codes, const int8_t *four, int bits) {
    (void)bits;
    return DOT_BYTES(sums, codes, _mm256_set1_epi32(four_bytes(four)));
}
HQ_INLINE floats dots_finish(dots sums, int bits) {
    (void)bits;
    return _mm256_cvtepi32_ps(sums);
}
