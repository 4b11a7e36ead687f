/* The exponential, and the functions that are made of it, as part of vectors.h. */

/* Within 3e-7 of exp(x), relatively, for x up to 88. It is 0 below -87.7, and keeps a NaN. */
HQ_INLINE wide exponential(wide x) {
    const wide rounder = wide_all(12582912.0f + 127); /* adding it leaves the biased exponent in the lowest bits */
    x = wide_max(wide_all(-88.0f), x);
    const wide shifted = wide_fma(x, wide_all(1.44269504f), rounder), n = wide_sub(shifted, rounder);
    const wide r = wide_fma(n, wide_all(2.12194440e-4f), wide_fma(n, wide_all(-0.693359375f), x));
    wide series = wide_fma(wide_all(8.28929059e-3f), r, wide_all(4.18978221e-2f));
    series = wide_fma(wide_fma(series, r, wide_all(0.166676521f)), r, wide_all(0.499991506f));
    series = wide_fma(wide_fma(series, r, wide_all(0.999999701f)), r, wide_all(1.0f));
    return wide_mul(series, wide_to_exponent(shifted));
}

/* x * sigmoid(-z) */
HQ_INLINE wide damp(wide x, wide z) { return wide_div(x, wide_add(wide_all(1.0f), exponential(wide_min(wide_all(88.0f), z)))); }

/* With the normal distribution's tail by Abramowitz and Stegun's 7.1.26. */
HQ_INLINE wide gelu(wide x) {
    const wide one = wide_all(1.0f), size = wide_max(wide_sub(wide_all(0.0f), x), x);
    const wide t = wide_div(one, wide_fma(size, wide_all(0.3275911f * 0.70710678f), one));
    wide series = wide_fma(t, wide_all(-0.5f * 1.061405429f), wide_all(0.5f * 1.453152027f));
    series = wide_fma(wide_fma(series, t, wide_all(-0.5f * 1.421413741f)), t, wide_all(0.5f * 0.284496736f));
    series = wide_mul(wide_fma(series, t, wide_all(-0.5f * 0.254829592f)), wide_mul(t, size));
    return wide_fma(series, exponential(wide_mul(wide_mul(x, wide_all(-0.5f)), x)), wide_max(wide_all(0.0f), x));
}

HQ_INLINE wide activate(hq_activation activation, wide x) {
    const wide positive = wide_max(wide_all(0.0f), x);
    switch (activation) {
    case HQ_SILU: return damp(x, wide_sub(wide_all(0.0f), x));
    case HQ_QUICK_GELU: return damp(x, wide_mul(wide_all(-1.702f), x));
    case HQ_GELU_TANH:
        return damp(x, wide_mul(x, wide_fma(wide_mul(x, x), wide_all(-1.59576912f * 0.044715f), wide_all(-1.59576912f))));
    case HQ_GELU: return gelu(x);
    case HQ_RELU: return positive;
    default: return wide_mul(positive, positive);
    }
}

static void activate_whole_vectors(hq_activation activation, const float *gate, int64_t count, float *y) {
#define CASE(name)                                                                                      \
    case name:                                                                                          \
        for (int64_t i = 0; i < count; i += LANES) wide_store(y + i, activate(name, wide_load(gate + i))); \
        break;
    switch (activation) { CASE(HQ_SILU) CASE(HQ_GELU_TANH) CASE(HQ_GELU) CASE(HQ_RELU) CASE(HQ_RELU2) CASE(HQ_QUICK_GELU) }
#undef CASE
}

/* `y` may be `gate`. */
static void vector_activate(hq_activation activation, const float *gate, const float *up, int64_t count, float *y) {
    const int64_t whole = count - count % LANES;
    activate_whole_vectors(activation, gate, whole, y);
    if (whole < count) {
        float tail[LANES] = {0};
        memcpy(tail, gate + whole, 4 * (size_t)(count - whole));
        activate_whole_vectors(activation, tail, LANES, tail);
        memcpy(y + whole, tail, 4 * (size_t)(count - whole));
    }
    if (up)
        for (int64_t i = 0; i < count; i++) y[i] *= up[i];
}

/* cap * tanh(value / cap), for whole vectors. Lambert's continued fraction takes half the angle, where it is exact
 * to fp32 as far as tanh is below 1. The form with an exponential would cancel near 0. */
static void apply_cap(float *values, int64_t count, float cap) {
    for (int64_t i = 0; i < count; i += LANES) {
        const wide half = wide_mul(wide_load(values + i), wide_all(0.5f / cap));
        const wide x = wide_min(wide_all(4.5f), wide_max(wide_all(-4.5f), half)), s = wide_mul(x, x);
        const wide above = wide_fma(wide_fma(wide_add(s, wide_all(378.0f)), s, wide_all(17325.0f)), s, wide_all(135135.0f));
        const wide below = wide_fma(wide_fma(wide_fma(s, wide_all(28.0f), wide_all(3150.0f)), s, wide_all(62370.0f)), s, wide_all(135135.0f));
        const wide t = wide_div(wide_mul(x, above), below);
        wide_store(values + i, wide_div(wide_mul(t, wide_all(2.0f * cap)), wide_fma(t, t, wide_all(1.0f))));
    }
}
