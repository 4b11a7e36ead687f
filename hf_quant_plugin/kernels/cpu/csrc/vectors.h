/* Loops over floats, compiled once for each instruction set. Loops with no vector type are for the compiler to
 * vectorise. Beside the `floats` of routines.h, the including file defines:
 *
 *   floats_from_bf16, floats_div
 *   floats_min, floats_max   each gives NaN if its second argument is NaN
 *   floats_to_exponent       moves each value's lowest bits into its exponent
 *   floats_totals            the sum of each of eight vectors
 *
 * It may also define LANES, and a `wide` vector of that many floats with the operations named below. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "values.h"

#ifndef LANES
#define LANES 8
typedef floats wide;
#define wide_load floats_load
#define wide_store floats_store
#define wide_all floats_all
#define wide_add floats_add
#define wide_sub floats_sub
#define wide_mul floats_mul
#define wide_div floats_div
#define wide_fma floats_fma
#define wide_min floats_min
#define wide_max floats_max
#define wide_to_exponent floats_to_exponent
#endif

#define FOR_DTYPE(dtype, call)     \
    if (dtype == HQ_F32)           \
        call(HQ_F32);              \
    else if (dtype == HQ_BF16)     \
        call(HQ_BF16);             \
    else                           \
        call(HQ_F16)

HQ_INLINE floats eight_values(const void *from, int64_t at, hq_dtype dtype) {
    if (dtype == HQ_F32) return floats_load((const float *)from + at);
    return dtype == HQ_BF16 ? floats_from_bf16((const uint16_t *)from + at) : floats_from_f16((const uint16_t *)from + at);
}

HQ_INLINE float total(floats sums) {
    float v[8];
    floats_store(v, sums);
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

static void vector_read(hq_floats from, int64_t at, int64_t count, float *to) {
    read_values(from.data, at, from.dtype, count, to);
}

static void vector_write(const float *from, int64_t count, hq_floats to, int64_t at) {
    uint16_t *halves = (uint16_t *)to.data + at;
    if (to.dtype == HQ_F32) {
        memcpy((float *)to.data + at, from, 4 * (size_t)count);
    } else if (to.dtype == HQ_BF16) {
        for (int64_t i = 0; i < count; i++) halves[i] = to_bf16(from[i]);
    } else {
        int64_t i = 0;
        for (; i + 8 <= count; i += 8) floats_to_f16(halves + i, floats_load(from + i));
        if (i < count) {
            float values[8] = {0};
            uint16_t rounded[8];
            memcpy(values, from + i, 4 * (size_t)(count - i));
            floats_to_f16(rounded, floats_load(values));
            memcpy(halves + i, rounded, 2 * (size_t)(count - i));
        }
    }
}

HQ_INLINE float dot_as(const float *x, const void *row, int64_t at, int64_t count, hq_dtype dtype) {
    floats sums[4] = {floats_all(0.0f), floats_all(0.0f), floats_all(0.0f), floats_all(0.0f)};
    int64_t i = 0;
    for (; i + 32 <= count; i += 32) {
        const uintptr_t ahead = (uintptr_t)row + (uintptr_t)((at + i) * hq_dtype_size(dtype) + 2 * PREFETCH_BYTES);
        prefetch(ahead);
        if (dtype == HQ_F32) prefetch(ahead + 64);
        HQ_UNROLL
        for (int j = 0; j < 4; j++)
            sums[j] = floats_fma(eight_values(row, at + i + 8 * j, dtype), floats_load(x + i + 8 * j), sums[j]);
    }
    for (; i + 8 <= count; i += 8) sums[0] = floats_fma(eight_values(row, at + i, dtype), floats_load(x + i), sums[0]);
    float sum = total(floats_add(floats_add(sums[0], sums[1]), floats_add(sums[2], sums[3])));
    if (i < count) {
        float tail[8];
        read_values(row, at + i, dtype, count - i, tail);
        for (int64_t j = 0; i + j < count; j++) sum += tail[j] * x[i + j];
    }
    return sum;
}

/* Short rows, as an adapter's second matrix has, go eight at a time, which shares the work of adding up the lanes. */
HQ_INLINE void dots_as(const float *x, const void *matrix, int64_t at, int64_t rows, int64_t width, float *dots, hq_dtype dtype) {
    int64_t row = 0;
    for (; width <= 64 && width % 8 == 0 && row + 8 <= rows; row += 8, at += 8 * width) {
        floats sums[8];
        HQ_UNROLL
        for (int r = 0; r < 8; r++) sums[r] = floats_all(0.0f);
        for (int64_t i = 0; i < width; i += 8) {
            for (int64_t line = 0; line < 64 * hq_dtype_size(dtype); line += 64)
                prefetch((uintptr_t)matrix + (uintptr_t)((at + 8 * i) * hq_dtype_size(dtype) + line + 2 * PREFETCH_BYTES));
            HQ_UNROLL
            for (int r = 0; r < 8; r++) sums[r] = floats_fma(eight_values(matrix, at + r * width + i, dtype), floats_load(x + i), sums[r]);
        }
        floats_store(dots + row, floats_totals(sums));
    }
    for (; row < rows; row++, at += width) dots[row] = dot_as(x, matrix, at, width, dtype);
}

static void vector_dots(const float *x, hq_floats matrix, int64_t at, int64_t rows, int64_t width, float *dots) {
#define CALL(dtype) dots_as(x, matrix.data, at, rows, width, dots, dtype)
    FOR_DTYPE(matrix.dtype, CALL);
#undef CALL
}

static void vector_add_scaled(float *y, const float *x, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++) y[i] += factor * x[i];
}

static void subtract_mean(float *x, int64_t width) {
    floats sums = floats_all(0.0f);
    int64_t i = 0;
    for (; i + 8 <= width; i += 8) sums = floats_add(sums, floats_load(x + i));
    float sum = total(sums);
    for (; i < width; i++) sum += x[i];
    const float mean = sum / (float)width;
    for (i = 0; i < width; i++) x[i] -= mean;
}

static void vector_normalise(const hq_norm *norm, float *values, int64_t count) {
    const int64_t width = norm->width;
    for (float *x = values; width && x < values + count; x += width) {
        if (norm->centre) subtract_mean(x, width);
        const float inverse = 1.0f / sqrtf(dot_as(x, x, 0, width, HQ_F32) / (float)width + norm->eps), offset = norm->offset;
        for (int64_t begin = 0; begin < width; begin += 256) {
            const int64_t size = hq_min(256, width - begin);
            float read[256], *part = x + begin;
            if (norm->weight.data) {
                vector_read(norm->weight, begin, size, read);
                for (int64_t i = 0; i < size; i++) part[i] = part[i] * inverse * (offset + read[i]);
            } else {
                for (int64_t i = 0; i < size; i++) part[i] *= inverse;
            }
            if (norm->bias.data) {
                vector_read(norm->bias, begin, size, read);
                for (int64_t i = 0; i < size; i++) part[i] += read[i];
            }
        }
    }
}

static void vector_turn(hq_rotary rotary, float *restrict x, const float *restrict cos, const float *restrict sin, int64_t half) {
    if (rotary == HQ_HALVES) {
        for (int64_t i = 0; i < half; i++) {
            const float a = x[i], b = x[half + i];
            x[i] = a * cos[i] - b * sin[i], x[half + i] = b * cos[half + i] + a * sin[half + i];
        }
        return;
    }
    for (int64_t i = 0; i < half; i++) {
        const int64_t even = rotary == HQ_PAIRS ? 2 * i : i, odd = rotary == HQ_PAIRS ? 2 * i + 1 : i;
        const float a = x[2 * i], b = x[2 * i + 1];
        x[2 * i] = a * cos[even] - b * sin[even], x[2 * i + 1] = b * cos[odd] + a * sin[odd];
    }
}

#include "activations.h"

#include "kv_rows.h"

#include "attention_chunks.h"

#include "attention_tiles.h"

#include "dense_bands.h"

#define VECTOR_ROUTINES                                                                                             \
    {vector_read, vector_write, vector_dots, vector_add_scaled, vector_activate, vector_normalise, vector_turn, rotate, \
     store_row, attend_to_chunk, attend_in_tiles, multiply_dense_rows}
