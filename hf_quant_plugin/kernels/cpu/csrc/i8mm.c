/* Products with Arm's int8 matrix extension, which multiplies several rows at once. One row runs as on NEON.
 * Only these functions are compiled for it; detect.c decides if they run. */
#include "internal.h"

#ifdef HQ_I8MM
#include <arm_neon.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod,i8mm"))), apply_to = function)
#else
#pragma GCC target("arch=armv8.2-a+dotprod+i8mm")
#endif

#include "neon.h"

#define WIDE_PANELS "i8mm_panels.h"
#include "routines.h"
#include "viterbi.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const hq_products hq_i8mm_products = {prepare, multiply, dense_row, search, .pairs_slots = 0};
#endif
