/* AVX-512 and AVX-VNNI in terms of AVX2 and plain C, by SIMDe. It is included before each file that needs them. */
#define HQ_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* The two encodings of this instruction compute the same. */
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

#undef _mm256_test_epi8_mask
#define _mm256_test_epi8_mask(a, b) \
    (~(uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_and_si256(a, b), _mm256_setzero_si256())))

#undef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps(v) ((__m512)__builtin_convertvector((__v16si)(v), __v16sf))
