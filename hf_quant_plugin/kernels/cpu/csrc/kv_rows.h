/* Reads and writes keys, values and masks in the forms of attention.h, as part of vectors.h. */

#define FOR_ROW_FORMAT(format, call)            \
    switch (format) {                           \
    case HQ_ROW_F32: call(HQ_ROW_F32); break;   \
    case HQ_ROW_F16: call(HQ_ROW_F16); break;   \
    case HQ_ROW_BF16: call(HQ_ROW_BF16); break; \
    case HQ_ROW_INT8: call(HQ_ROW_INT8); break; \
    case HQ_ROW_INT4: call(HQ_ROW_INT4); break; \
    }

/* Half of a run of 16 values. A packed row's are in steps of its scale. */
HQ_INLINE floats row_values(const char *row, int64_t run, int half, hq_row_format format) {
    if (format == HQ_ROW_INT8) return floats_from_i8((const uint8_t *)row + 16 * run + 8 * half);
    if (format == HQ_ROW_INT4) return floats_sub(floats_from_nibbles((const uint8_t *)row + 8 * run, 4 * half), floats_all(7.5f));
    return eight_values(row, 16 * run + 8 * half, (hq_dtype)format);
}

HQ_INLINE float row_scale(const char *row, int64_t row_bytes) {
    uint16_t scale;
    memcpy(&scale, row + row_bytes - 2, 2);
    return bits_float((uint32_t)scale << 16);
}

/* Writes `count` rows as floats, one after another. It may write up to 15 more floats after them. */
static void load_rows(const char *rows, int64_t count, int64_t width, hq_row_format format, float *to) {
    if (!hq_is_packed(format)) {
        read_values(rows, 0, (hq_dtype)format, count * width, to);
        return;
    }
    const int64_t row_bytes = hq_row_bytes(format, width);
    for (const char *row = rows; row < rows + count * row_bytes; row += row_bytes, to += width) {
        const floats scale = floats_all(row_scale(row, row_bytes));
        for (int64_t run = 0; 16 * run < width; run++)
            for (int half = 0; half < 2; half++)
                floats_store(to + 16 * run + 8 * half, floats_mul(row_values(row, run, half, format), scale));
    }
}

static void store_row(float *values, int64_t width, hq_row_format format, char *row) {
    if (!hq_is_packed(format)) {
        vector_write(values, width, (hq_floats){row, (hq_dtype)format}, 0);
        return;
    }
    rotate(values, width);
    /* Magnitudes compare as integers, which lets a NaN win and reach the output through the scale. */
    int32_t top = 0;
    for (int64_t i = 0; i < width; i++) {
        const int32_t magnitude = (int32_t)(float_bits(values[i]) & 0x7fffffff);
        top = magnitude > top ? magnitude : top;
    }
    /* Rounding the scale moves the largest code by less than half a step, so no code needs a clamp. */
    const uint16_t scale = to_bf16(bits_float((uint32_t)top) / (format == HQ_ROW_INT8 ? 127.0f : 7.75f));
    const float step = bits_float((uint32_t)scale << 16), inverse = step > 1e-35f ? 1.0f / step : 0.0f;
    for (int64_t begin = 0; begin < width; begin += 16) {
        float run[16] = {0};
        uint8_t codes[16];
        memcpy(run, values + begin, width - begin < 16 ? 4 * (size_t)(width - begin) : sizeof run);
        /* Adding 1.5 * 2^23 rounds to the nearest integer, and leaves it in the low bits. */
        const float zero = format == HQ_ROW_INT8 ? 0.0f : 7.5f;
        for (int i = 0; i < 16; i++) codes[i] = (uint8_t)float_bits(run[i] * inverse + zero + 12582912.0f);
        if (format == HQ_ROW_INT8)
            memcpy(row + begin, codes, 16);
        else
            for (int i = 0; i < 8; i++) row[begin / 2 + i] = (char)((codes[i] & 15) | codes[8 + i] << 4);
    }
    memcpy(row + hq_row_bytes(format, width) - 2, &scale, 2);
}

HQ_INLINE int64_t mask_row(const hq_mask *mask, int64_t sample, int64_t head, int64_t token) {
    return sample * mask->sample_stride + head * mask->head_stride + token * mask->token_stride;
}

HQ_INLINE int has_addends(const hq_attend_job *job) { return job->mask.values.data || job->bias.values.data; }

/* Writes what the mask and the bias add to one query's scores, for up to CHUNK_KEYS keys from `begin` on. */
static void read_addends(const hq_attend_job *job, int64_t sample, int64_t head, int64_t token, int64_t begin, int64_t count,
                         float *addends) {
    const int64_t at = mask_row(&job->mask, sample, head, token) + begin;
    if (!job->mask.values.data) {
        memset(addends, 0, 4 * (size_t)count);
    } else if (job->mask.is_bool) {
        /* With a bias, transformers hides a key with the lowest float. */
        const uint32_t hidden = float_bits(job->bias.values.data ? -FLT_MAX : -INFINITY);
        const uint8_t *is_seen = (const uint8_t *)job->mask.values.data + at;
        for (int64_t i = 0; i < count; i++) addends[i] = bits_float(is_seen[i] ? 0 : hidden);
    } else {
        vector_read(job->mask.values, at, count, addends);
    }
    if (job->bias.values.data) {
        float bias[CHUNK_KEYS];
        vector_read(job->bias.values, mask_row(&job->bias, sample, head, token) + begin, count, bias);
        for (int64_t i = 0; i < count; i++) addends[i] += bias[i];
    }
}
