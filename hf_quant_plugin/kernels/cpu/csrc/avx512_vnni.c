/* Products with AVX-512 VNNI. A vector of 256 bits fits a tile, and wide_panels.h takes two tiles in 512.
 * Only these functions are compiled for it; detect.c decides if they run. */
#include "internal.h"

#ifdef HQ_AVX512
#ifndef HQ_SIMDE /* the tests define this, and supply the intrinsics in plain C */
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512vnni"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512vnni,prefer-vector-width=256")
#endif
#endif

/* A Xeon keeps more loads in flight for its L2 cache than for its L1. */
#define PREFETCH_HINT _MM_HINT_T1
#define PREFETCH_BYTES 4096

#define HAS_MASK_REGISTERS
#include "x86.h"

#define DOT_BYTES _mm256_dpbusd_epi32
#include "vnni.h"

#define WIDE_PANELS "wide_panels.h"
#include "routines.h"
#include "viterbi.h"

#if defined(__clang__) && !defined(HQ_SIMDE)
#pragma clang attribute pop
#endif

const hq_products hq_avx512_vnni_products = {prepare, multiply, dense_row, search, .pairs_slots = 0};
#endif
