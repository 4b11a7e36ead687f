/* What routines.h and vectors.h both need of an instruction set's `floats`. */
#ifndef HQ_VALUES_H
#define HQ_VALUES_H

#ifndef PREFETCH_BYTES
#define PREFETCH_BYTES 2048
#endif

HQ_INLINE void read_values(const void *from, int64_t at, hq_dtype dtype, int64_t count, float *to) {
    const uint16_t *halves = (const uint16_t *)from + at;
    if (dtype == HQ_F32) { /* a short memcpy writes in pieces, which a vector load must then wait for */
        int64_t i = 0;
        for (; i + 8 <= count; i += 8) floats_store(to + i, floats_load((const float *)from + at + i));
        for (; i < count; i++) to[i] = ((const float *)from)[at + i];
    } else if (dtype == HQ_BF16) {
        for (int64_t i = 0; i < count; i++) to[i] = bits_float((uint32_t)halves[i] << 16);
    } else {
        int64_t i = 0;
        for (; i + 8 <= count; i += 8) floats_store(to + i, floats_from_f16(halves + i));
        if (i < count) {
            uint16_t tail[8] = {0};
            float values[8];
            memcpy(tail, halves + i, 2 * (size_t)(count - i));
            floats_store(values, floats_from_f16(tail));
            memcpy(to + i, values, 4 * (size_t)(count - i));
        }
    }
}

#include "rotation.h"

#endif
