/* Prepares a codebook's table of levels for the integer products. */
#include <math.h>

#include "kernel.h"

void hq_fit_byte_levels(hq_codebook *codebook) {
    float largest = 0.0f;
    int are_halves = 1;
    for (int i = 0; i < 16; i++) {
        const float level = codebook->levels[i];
        largest = fmaxf(largest, fabsf(level));
        are_halves &= 2.0f * level == rintf(2.0f * level);
    }
    /* FP4's levels are exact in 5 bits, which sum faster. Others take a whole byte: NF4's move by 0.4% at most. */
    const int is_small = are_halves && largest < 8.0f;
    codebook->byte_bits = is_small ? 5 : 8;
    codebook->byte_step = is_small ? 0.5f : largest / 127.0f;
    for (int i = 0; i < 32; i++) {
        const long steps = lrintf(codebook->levels[i % 16] / codebook->byte_step);
        codebook->byte_levels[i] = (uint8_t)(steps + (1 << (codebook->byte_bits - 1)));
    }
}
