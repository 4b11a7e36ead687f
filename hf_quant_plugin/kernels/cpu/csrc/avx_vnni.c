/* Products with AVX-VNNI, which is VNNI on 256 bits for CPUs with no AVX-512.
 * Only these functions are compiled for it; detect.c decides if they run. */
#include "internal.h"

#ifdef HQ_AVX_VNNI
#ifndef HQ_SIMDE /* the tests define this, and supply the intrinsics in plain C */
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avxvnni"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avxvnni")
#endif
#endif

#include "x86.h"

#define DOT_BYTES _mm256_dpbusd_avx_epi32
#include "vnni.h"

#include "routines.h"
#include "viterbi.h"

#if defined(__clang__) && !defined(HQ_SIMDE)
#pragma clang attribute pop
#endif

const hq_products hq_avx_vnni_products = {prepare, multiply, dense_row, search, .pairs_slots = 0};
#endif
