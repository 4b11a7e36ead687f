/* NEON with the dot product extension. detect.c decides if it runs. */
#include "internal.h"

#ifdef HQ_ARM
#include <arm_neon.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#else
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#include "neon.h"

#include "routines.h"
#include "vectors.h"
#include "viterbi.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const hq_products hq_neon_products = {prepare, multiply, dense_row, search, .pairs_slots = 0};
const hq_vectors hq_neon_vectors = VECTOR_ROUTINES;
#endif
