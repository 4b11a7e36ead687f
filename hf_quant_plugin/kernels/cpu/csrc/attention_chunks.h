/* Attention of a few queries to a chunk of keys, as part of vectors.h. Decoding spends its time here.
 * Each key and value is read once for all the queries, straight from the cache. The width is a multiple of 16. */

#define KV_PREFETCH_BYTES 2048
#define MIXED_ROWS 32 /* values that stay in the L1 cache while each run of their columns is summed */

typedef float chunk_scores[CHUNK_QUERIES][CHUNK_KEYS];

typedef struct {
    const char *rows;
    int64_t count, row_bytes, width;
} chunk;

/* `queries` and `format` are constants, so that the sums stay in registers. */
HQ_INLINE void score_keys_as(const chunk *keys, const float *const *query, chunk_scores scores, int queries, hq_row_format format) {
    const int at_once = queries <= 2 ? 4 : 2;
    for (int64_t first = 0; first < keys->count; first += 8) {
        floats lanes[CHUNK_QUERIES][8];
        for (int part = 0; part < 8; part += at_once) {
            const char *row[4];
            floats sums[CHUNK_QUERIES][4];
            HQ_UNROLL
            for (int k = 0; k < at_once; k++) {
                row[k] = keys->rows + hq_min(first + part + k, keys->count - 1) * keys->row_bytes;
                HQ_UNROLL
                for (int q = 0; q < queries; q++) sums[q][k] = floats_all(0.0f);
            }
            for (int64_t line = 0; line < at_once * keys->row_bytes; line += 64) prefetch((uintptr_t)row[0] + (uintptr_t)(KV_PREFETCH_BYTES + line));
            for (int64_t run = 0; run < keys->width / 16; run++) {
                HQ_UNROLL
                for (int i = 0; i < 2 * at_once; i++) {
                    const int half = i / at_once, k = i % at_once;
                    const floats key = row_values(row[k], run, half, format);
                    HQ_UNROLL
                    for (int q = 0; q < queries; q++) sums[q][k] = floats_fma(key, floats_load(query[q] + 16 * run + 8 * half), sums[q][k]);
                }
            }
            HQ_UNROLL
            for (int i = 0; i < queries * at_once; i++) lanes[i / at_once][part + i % at_once] = sums[i / at_once][i % at_once];
        }
        for (int q = 0; q < queries; q++) floats_store(scores[q] + first, floats_totals(lanes[q]));
    }
}

/* Adds the rows from `first` to `end` to `runs` runs of 16 columns of each query's sums. */
HQ_INLINE void mix_columns(const chunk *values, int64_t first, int64_t end, int64_t run, chunk_scores weights, float *y,
                           int64_t y_stride, int runs, int queries, hq_row_format format) {
    floats sums[CHUNK_QUERIES][8];
    HQ_UNROLL
    for (int q = 0; q < queries; q++) {
        HQ_UNROLL
        for (int v = 0; v < 2 * runs; v++) sums[q][v] = floats_load(y + q * y_stride + 16 * run + 8 * v);
    }
    const int64_t run_bytes = format == HQ_ROW_INT4 ? 8 : format == HQ_ROW_INT8 ? 16 : format == HQ_ROW_F32 ? 64 : 32;
    const char *row = values->rows + first * values->row_bytes + run * run_bytes;
    for (int64_t key = first; key < end; key++, row += values->row_bytes) {
        HQ_UNROLL
        for (int64_t line = 0; line < runs * run_bytes; line += 64) prefetch((uintptr_t)row + (uintptr_t)(MIXED_ROWS * values->row_bytes + line));
        HQ_UNROLL
        for (int v = 0; v < 2 * runs; v++) {
            const floats value = row_values(row, v / 2, v % 2, format);
            HQ_UNROLL
            for (int q = 0; q < queries; q++) sums[q][v] = floats_fma(value, floats_all(weights[q][key]), sums[q][v]);
        }
    }
    HQ_UNROLL
    for (int q = 0; q < queries; q++) {
        HQ_UNROLL
        for (int v = 0; v < 2 * runs; v++) floats_store(y + q * y_stride + 16 * run + 8 * v, sums[q][v]);
    }
}

HQ_INLINE void mix_values_as(const chunk *values, chunk_scores weights, float *y, int64_t y_stride, int queries, hq_row_format format) {
    const int at_once = queries == 1 ? 4 : queries <= 3 ? 2 : 1;
    const int64_t runs = values->width / 16;
    for (int64_t first = 0; first < values->count; first += MIXED_ROWS) {
        const int64_t end = hq_min(first + MIXED_ROWS, values->count);
        int64_t run = 0;
        for (; at_once > 1 && run + at_once <= runs; run += at_once)
            mix_columns(values, first, end, run, weights, y, y_stride, at_once, queries, format);
        for (; run < runs; run++) mix_columns(values, first, end, run, weights, y, y_stride, 1, queries, format);
    }
}

#define FOR_QUERIES(count, call) \
    switch (count) {             \
    case 1: call(1); break;      \
    case 2: call(2); break;      \
    case 3: call(3); break;      \
    default: call(4); break;     \
    }

static void score_keys(const chunk *keys, const float *const *query, chunk_scores scores, int64_t queries, hq_row_format format) {
#define WITH_QUERIES(count) score_keys_as(keys, query, scores, count, known)
#define CALL(value) { const hq_row_format known = value; FOR_QUERIES(queries, WITH_QUERIES) }
    FOR_ROW_FORMAT(format, CALL)
#undef WITH_QUERIES
}

static void mix_values(const chunk *values, chunk_scores weights, float *y, int64_t y_stride, int64_t queries, hq_row_format format) {
#define WITH_QUERIES(count) mix_values_as(values, weights, y, y_stride, count, known)
    FOR_ROW_FORMAT(format, CALL)
#undef WITH_QUERIES
#undef CALL
}

/* Turns whole vectors of scores into weights, and writes the highest score and the sum of the weights.
 * The highest score is never minus infinity, so that a query which sees nothing gets weights of 0. */
static void exponentiate(float *scores, int64_t count, float *top, float *sum) {
    float lanes[LANES];
    wide tops = wide_all(-FLT_MAX), sums = wide_all(0.0f);
    for (int64_t i = 0; i < count; i += LANES) tops = wide_max(wide_load(scores + i), tops);
    wide_store(lanes, tops);
    *top = -FLT_MAX, *sum = 0;
    for (int i = 0; i < LANES; i++) *top = lanes[i] > *top ? lanes[i] : *top;
    tops = wide_all(*top);
    for (int64_t i = 0; i < count; i += LANES) {
        const wide weights = exponential(wide_sub(wide_load(scores + i), tops));
        wide_store(scores + i, weights), sums = wide_add(sums, weights);
    }
    wide_store(lanes, sums);
    for (int i = 0; i < LANES; i++) *sum += lanes[i];
}

static void apply_row_scales(const chunk *rows, chunk_scores scores, int64_t queries) {
    float scales[CHUNK_KEYS];
    for (int64_t key = 0; key < rows->count; key++) scales[key] = row_scale(rows->rows + key * rows->row_bytes, rows->row_bytes);
    for (int64_t q = 0; q < queries; q++)
        for (int64_t key = 0; key < rows->count; key++) scores[q][key] *= scales[key];
}

static void attend_to_chunk(const hq_attend_job *job, const query_set *set, int64_t begin, int64_t end, float *partial) {
    const hq_row_format format = job->kv.format;
    const int64_t width = job->width, count = end - begin, padded = LANES * hq_ceil_div(count, LANES);
    const int64_t row_bytes = hq_row_bytes(format, width), at = head_offset(job, set->sample, set->key_head) + begin * row_bytes;
    const chunk keys = {job->kv.keys + at, count, row_bytes, width}, values = {job->kv.values + at, count, row_bytes, width};
    const float *query[CHUNK_QUERIES], scale = job->scores.scale;
    chunk_scores scores;
    for (int64_t q = 0; q < set->count; q++) query[q] = query_of(job, set, q);
    for (int64_t line = 0; line < hq_min(KV_PREFETCH_BYTES, count * row_bytes); line += 64) prefetch((uintptr_t)(keys.rows + line));
    score_keys(&keys, query, scores, set->count, format);
    for (int64_t line = 0; line < hq_min(MIXED_ROWS, count) * row_bytes; line += 64) prefetch((uintptr_t)(values.rows + line));
    if (hq_is_packed(format)) apply_row_scales(&keys, scores, set->count);

    for (int64_t q = 0; q < set->count; q++) {
        const int64_t token = token_of(job, set, q), seen = job->scores.is_causal ? hq_max(0, hq_min(count, token + 1 - begin)) : count;
        float *own = scores[q], *result = partial + q * partial_floats(job);
        for (int64_t i = 0; i < count; i++) own[i] *= scale;
        for (int64_t i = count; i < padded; i++) own[i] = 0;
        if (job->scores.cap != 0.0f) apply_cap(own, padded, job->scores.cap);
        if (has_addends(job)) {
            float addends[CHUNK_KEYS];
            read_addends(job, set->sample, head_of(job, set, q), token, begin, count, addends);
            for (int64_t i = 0; i < count; i++) own[i] += addends[i];
        }
        for (int64_t i = seen; i < padded; i++) own[i] = -INFINITY;
        exponentiate(own, padded, result + width, result + width + 1);
        memset(result, 0, 4 * (size_t)width);
    }
    if (hq_is_packed(format)) apply_row_scales(&values, scores, set->count);
    mix_values(&values, scores, partial, partial_floats(job), set->count, format);
}
