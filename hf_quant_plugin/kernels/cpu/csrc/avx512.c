/* Attention and activations on vectors of 16 floats, with AVX-512.
 * Only these functions are compiled for it; detect.c decides if they run. */
#include "internal.h"

#ifdef HQ_AVX512
#ifndef HQ_SIMDE /* the tests define this, and supply the intrinsics in plain C */
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512vl,avx512bw"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512vl,avx512bw,prefer-vector-width=256")
#endif
#endif

#include "x86.h"

#define LANES 16
typedef __m512 wide;
HQ_INLINE wide wide_load(const float *from) { return _mm512_loadu_ps(from); }
HQ_INLINE void wide_store(float *to, wide v) { _mm512_storeu_ps(to, v); }
HQ_INLINE wide wide_all(float value) { return _mm512_set1_ps(value); }
HQ_INLINE wide wide_add(wide a, wide b) { return _mm512_add_ps(a, b); }
HQ_INLINE wide wide_sub(wide a, wide b) { return _mm512_sub_ps(a, b); }
HQ_INLINE wide wide_mul(wide a, wide b) { return _mm512_mul_ps(a, b); }
HQ_INLINE wide wide_div(wide a, wide b) { return _mm512_div_ps(a, b); }
HQ_INLINE wide wide_fma(wide a, wide b, wide c) { return _mm512_fmadd_ps(a, b, c); }
HQ_INLINE wide wide_min(wide a, wide b) { return _mm512_min_ps(a, b); }
HQ_INLINE wide wide_max(wide a, wide b) { return _mm512_max_ps(a, b); }
HQ_INLINE wide wide_to_exponent(wide v) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(v), 23)); }

#include "vectors.h"

#if defined(__clang__) && !defined(HQ_SIMDE)
#pragma clang attribute pop
#endif

const hq_vectors hq_avx512_vectors = VECTOR_ROUTINES;
#endif
