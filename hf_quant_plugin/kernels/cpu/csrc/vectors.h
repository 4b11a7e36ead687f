/* Loops over floats for the fused parts, compiled once for each instruction set after routines.h. The
 * including file also defines floats_from_bf16. Loops with no vector type are for the compiler to vectorise. */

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
        for (int64_t i = 0; i < count; i += 8) {
            float values[8] = {0};
            uint16_t rounded[8];
            memcpy(values, from + i, 4 * (size_t)hq_min(8, count - i));
            floats_to_f16(rounded, floats_load(values));
            memcpy(halves + i, rounded, 2 * (size_t)hq_min(8, count - i));
        }
    }
}

HQ_INLINE float dot_as(const float *x, const void *row, int64_t at, int64_t count, hq_dtype dtype) {
    floats sums[4] = {floats_all(0.0f), floats_all(0.0f), floats_all(0.0f), floats_all(0.0f)};
    int64_t i = 0;
    for (; i + 32 <= count; i += 32) {
        prefetch((uintptr_t)row + (uintptr_t)((at + i) * hq_dtype_size(dtype) + 2 * PREFETCH_BYTES));
        HQ_UNROLL
        for (int j = 0; j < 4; j++)
            sums[j] = floats_fma(eight_values(row, at + i + 8 * j, dtype), floats_load(x + i + 8 * j), sums[j]);
    }
    for (; i + 8 <= count; i += 8) sums[0] = floats_fma(eight_values(row, at + i, dtype), floats_load(x + i), sums[0]);
    const floats one = floats_all(1.0f);
    float v[8];
    floats_store(v, floats_fma(floats_fma(sums[0], one, sums[1]), one, floats_fma(sums[2], one, sums[3])));
    float sum = ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
    if (i < count) {
        read_values(row, at + i, dtype, count - i, v);
        for (int64_t j = 0; i + j < count; j++) sum += v[j] * x[i + j];
    }
    return sum;
}

static void vector_dots(const float *x, hq_floats matrix, int64_t at, int64_t rows, int64_t width, float *dots) {
#define CALL(dtype) \
    for (int64_t row = 0; row < rows; row++) dots[row] = dot_as(x, matrix.data, at + row * width, width, dtype)
    FOR_DTYPE(matrix.dtype, CALL);
#undef CALL
}

/* `vectors` is a constant, so that the sums stay in registers. */
HQ_INLINE void mix_columns(const float *weights, const void *matrix, int64_t at, int64_t rows, int64_t width, float *y,
                           int vectors, hq_dtype dtype) {
    floats sums[8];
    for (int j = 0; j < vectors; j++) sums[j] = floats_all(0.0f);
    for (int64_t row = 0; row < rows; row++, at += width) {
        const floats weight = floats_all(weights[row]);
        HQ_UNROLL
        for (int j = 0; j < vectors; j += 4)
            prefetch((uintptr_t)matrix + (uintptr_t)((at + 8 * j) * hq_dtype_size(dtype) + 2 * PREFETCH_BYTES));
        HQ_UNROLL
        for (int j = 0; j < vectors; j++) sums[j] = floats_fma(eight_values(matrix, at + 8 * j, dtype), weight, sums[j]);
    }
    for (int j = 0; j < vectors; j++) floats_store(y + 8 * j, sums[j]);
}

HQ_INLINE void mix_as(const float *weights, const void *matrix, int64_t at, int64_t rows, int64_t width, float *y,
                      hq_dtype dtype) {
    int64_t i = 0;
    for (; i + 64 <= width; i += 64) mix_columns(weights, matrix, at + i, rows, width, y + i, 8, dtype);
    for (; i + 8 <= width; i += 8) mix_columns(weights, matrix, at + i, rows, width, y + i, 1, dtype);
    for (; i < width; i++) {
        y[i] = 0.0f;
        for (int64_t row = 0; row < rows; row++) {
            float value;
            read_values(matrix, at + row * width + i, dtype, 1, &value);
            y[i] += weights[row] * value;
        }
    }
}

static void vector_mix(const float *weights, hq_floats matrix, int64_t at, int64_t rows, int64_t width, float *y) {
#define CALL(dtype) mix_as(weights, matrix.data, at, rows, width, y, dtype)
    FOR_DTYPE(matrix.dtype, CALL);
#undef CALL
}

/* Selects by bits: compilers will not vectorise a branch that guards float arithmetic. */
HQ_INLINE float choose(int condition, float a, float b) {
    const uint32_t mask = 0u - (uint32_t)condition;
    return bits_float((float_bits(a) & mask) | (float_bits(b) & ~mask));
}

/* Within 2e-7 of exp(x), relatively. It is 0 below -87, stops rising at 88, and keeps a NaN. */
HQ_INLINE float exponential(float x) {
    const float within = choose(x < -87.0f, -87.0f, choose(x > 88.0f, 88.0f, x));
    const float shifted = within * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f;
    const float r = within - n * 0.693359375f + n * 2.12194440e-4f;
    const float high = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    const float series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * high)));
    return choose(x < -87.0f, 0.0f, series * bits_float((float_bits(shifted) + 127) << 23));
}

/* The normal distribution function, by Abramowitz and Stegun's 7.1.26. */
HQ_INLINE float normal_below(float x) {
    const float z = bits_float(float_bits(x) & 0x7fffffff) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
    const float series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    const float tail = 0.5f * t * series * exponential(-z * z);
    return choose(x < 0.0f, tail, 1.0f - tail);
}

static void vector_activate(hq_activation activation, const float *gate, const float *up, int64_t count, float *y) {
#define EACH(value)                        \
    for (int64_t i = 0; i < count; i++) { \
        const float x = gate[i];           \
        y[i] = value;                      \
    }                                      \
    break
    switch (activation) {
    case HQ_SILU: EACH(x / (1.0f + exponential(-x)));
    case HQ_GELU_TANH: EACH(x / (1.0f + exponential(-1.59576912f * x * (1.0f + 0.044715f * x * x))));
    case HQ_GELU: EACH(x * normal_below(x));
    case HQ_RELU: EACH(choose(x < 0.0f, 0.0f, x));
    case HQ_RELU2: EACH(choose(x < 0.0f, 0.0f, x * x));
    }
#undef EACH
    if (up)
        for (int64_t i = 0; i < count; i++) y[i] *= up[i];
}

static void vector_cap(float *values, int64_t count, float cap) {
    const float factor = 2.0f / cap;
    for (int64_t i = 0; i < count; i++) {
        /* tanh, by its series near 0, where the other form would cancel. */
        const float x = values[i] / cap, s = x * x, far = 1.0f - 2.0f / (exponential(factor * values[i]) + 1.0f);
        const float near = x * (1.0f + s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835)))));
        values[i] = cap * choose(s < 0.0625f, near, far);
    }
}

static void vector_exp(float *values, int64_t count, float shift) {
    for (int64_t i = 0; i < count; i++) values[i] = exponential(values[i] - shift);
}

#define VECTOR_ROUTINES {vector_read, vector_write, vector_dots, vector_mix, vector_activate, vector_cap, vector_exp}
