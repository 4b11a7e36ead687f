/* Attention of many queries, a tile of keys at a time, with a running softmax (Dao et al., FlashAttention).
 * It is part of vectors.h. Each lane of a vector is one query, so no sum runs across lanes. */

#define BAND (2 * LANES) /* the queries that are multiplied at once */
#define TILE_KEYS 48

/* The state of one band of queries. */
typedef struct {
    float (*query)[BAND], (*sums)[BAND]; /* each [width] */
    float top[BAND], total[BAND];        /* the highest score so far, and the sum of the weights */
    int64_t head[BAND], token[BAND], count;
} band;

typedef struct {
    const float *keys, *values; /* each [count][width] */
    int64_t begin, count;
    int is_finite; /* -1 until it is needed */
} kv_tile;

/* c[r] = (factor ? factor * c[r] : 0) + the sum over k of a[r * row_stride + k * stride] * b[k]. `rows` is a constant. */
HQ_INLINE void multiply_band_rows(const float *a, int64_t row_stride, int64_t stride, float (*b)[BAND], int64_t depth,
                                  const float *factor, float (*c)[BAND], int rows) {
    wide sums[6][2];
    HQ_UNROLL
    for (int r = 0; r < rows; r++) {
        sums[r][0] = factor ? wide_mul(wide_load(c[r]), wide_load(factor)) : wide_all(0.0f);
        sums[r][1] = factor ? wide_mul(wide_load(c[r] + LANES), wide_load(factor + LANES)) : wide_all(0.0f);
    }
    for (int64_t k = 0; k < depth; k++, a += stride) {
        const wide low = wide_load(b[k]), high = wide_load(b[k] + LANES);
        HQ_UNROLL
        for (int r = 0; r < rows; r++) {
            const wide value = wide_all(a[r * row_stride]);
            sums[r][0] = wide_fma(value, low, sums[r][0]), sums[r][1] = wide_fma(value, high, sums[r][1]);
        }
    }
    HQ_UNROLL
    for (int r = 0; r < rows; r++) wide_store(c[r], sums[r][0]), wide_store(c[r] + LANES, sums[r][1]);
}

HQ_INLINE void multiply_band(const float *a, int64_t row_stride, int64_t stride, float (*b)[BAND], int64_t depth,
                             const float *factor, float (*c)[BAND], int64_t rows) {
    int64_t r = 0;
    for (; r + 6 <= rows && rows - r != 8; r += 6) multiply_band_rows(a + r * row_stride, row_stride, stride, b, depth, factor, c + r, 6);
    for (; r + 4 <= rows; r += 4) multiply_band_rows(a + r * row_stride, row_stride, stride, b, depth, factor, c + r, 4);
    for (; r < rows; r++) multiply_band_rows(a + r * row_stride, row_stride, stride, b, depth, factor, c + r, 1);
}

static int are_finite(const float *values, int64_t count) {
    int has_other = 0;
    for (int64_t i = 0; i < count; i++) has_other |= (float_bits(values[i]) & 0x7f800000) == 0x7f800000;
    return !has_other;
}

typedef enum { ADDS_NOTHING, ADDS_SOMETHING, HIDES_ALL } mask_effect;

/* Reads what is added to each query's scores. A finite mask hides a key only from a query that has seen another. */
static mask_effect read_band_addends(const hq_attend_job *job, int64_t sample, const band *b, const kv_tile *tile,
                                     float (*addends)[TILE_KEYS]) {
    uint32_t any_bits = 0;
    int is_seen = 0;
    for (int64_t q = 0; q < b->count; q++) {
        const float hidden = b->top[q] > HIDDEN ? HIDDEN : -INFINITY;
        read_addends(job, sample, b->head[q], b->token[q], tile->begin, tile->count, addends[q]);
        for (int64_t key = 0; key < tile->count; key++) any_bits |= float_bits(addends[q][key]), is_seen |= !(addends[q][key] <= hidden);
    }
    return !is_seen ? HIDES_ALL : any_bits ? ADDS_SOMETHING : ADDS_NOTHING;
}

/* Turns scores into weights. `factor` gets what brings the earlier sums to the new highest score. */
static void update_softmax(band *b, float (*scores)[BAND], int64_t keys, float *factor) {
    const wide old_low = wide_load(b->top), old_high = wide_load(b->top + LANES);
    wide top[2] = {old_low, old_high}, sums[2] = {wide_all(0.0f), wide_all(0.0f)};
    for (int64_t key = 0; key < keys; key++)
        for (int v = 0; v < 2; v++) top[v] = wide_max(wide_load(scores[key] + v * LANES), top[v]);
    for (int64_t key = 0; key < keys; key++)
        for (int v = 0; v < 2; v++) {
            const wide weight = exponential(wide_sub(wide_load(scores[key] + v * LANES), top[v]));
            wide_store(scores[key] + v * LANES, weight), sums[v] = wide_add(sums[v], weight);
        }
    for (int v = 0; v < 2; v++) {
        const wide shrink = exponential(wide_sub(v ? old_high : old_low, top[v]));
        wide_store(factor + v * LANES, shrink), wide_store(b->top + v * LANES, top[v]);
        wide_store(b->total + v * LANES, wide_fma(wide_load(b->total + v * LANES), shrink, sums[v]));
    }
}

static void attend_to_tile(const hq_attend_job *job, int64_t sample, band *b, kv_tile *tile) {
    const int64_t width = job->width;
    const int64_t keys = job->scores.is_causal ? hq_min(tile->count, b->token[b->count - 1] + 1 - tile->begin) : tile->count;
    _Alignas(4 * LANES) float scores[TILE_KEYS][BAND];
    float addends[BAND][TILE_KEYS], factor[BAND];
    if (keys <= 0) return;
    const mask_effect effect = has_addends(job) ? read_band_addends(job, sample, b, tile, addends) : ADDS_NOTHING;
    /* torch passes on a NaN in a hidden key or value. The first tile passes on one in a query. */
    if (effect == HIDES_ALL && tile->begin) {
        if (tile->is_finite < 0) tile->is_finite = are_finite(tile->keys, keys * width) && are_finite(tile->values, keys * width);
        if (tile->is_finite) return;
    }
    multiply_band(tile->keys, width, 1, b->query, width, NULL, scores, keys);
    if (job->scores.cap != 0.0f) apply_cap((float *)scores, keys * BAND, job->scores.cap);
    for (int64_t q = 0; effect != ADDS_NOTHING && q < b->count; q++)
        for (int64_t key = 0; key < keys; key++) scores[key][q] += addends[q][key];
    for (int64_t q = 0; job->scores.is_causal && q < b->count && b->token[q] + 1 < tile->begin + keys; q++)
        for (int64_t key = hq_max(0, b->token[q] + 1 - tile->begin); key < keys; key++) scores[key][q] = -INFINITY;
    update_softmax(b, scores, keys, factor);
    multiply_band(tile->values, 1, width, scores, keys, factor, b->sums, width);
}

/* `memory` has room for the band's queries and its sums. */
static void begin_band(const hq_attend_job *job, const query_set *set, int64_t first, band *b, float *memory) {
    const int64_t width = job->width;
    const float scale = job->scores.scale;
    memset(memory, 0, 2 * 4 * BAND * (size_t)width);
    b->query = (float(*)[BAND])memory, b->sums = b->query + width, b->count = hq_min(BAND, set->count - first);
    for (int q = 0; q < BAND; q++) b->top[q] = -FLT_MAX, b->total[q] = 0; /* as in `exponentiate` */
    for (int64_t q = 0; q < b->count; q++) {
        const float *query = query_of(job, set, first + q);
        b->head[q] = head_of(job, set, first + q), b->token[q] = token_of(job, set, first + q);
        for (int64_t i = 0; i < width; i++) b->query[i][q] = query[i] * scale;
    }
}

static void end_band(const hq_attend_job *job, const query_set *set, int64_t first, const band *b) {
    for (int64_t q = 0; q < b->count; q++) {
        const float inverse = b->total[q] == 0 ? job->scores.if_no_key : 1 / b->total[q];
        float *y = query_of(job, set, first + q);
        for (int64_t i = 0; i < job->width; i++) y[i] = b->sums[i][q] * inverse;
    }
}

static int attend_in_tiles(const hq_attend_job *job, const query_set *set) {
    const hq_row_format format = job->kv.format;
    const int64_t width = job->width, row_bytes = hq_row_bytes(format, width), count = hq_ceil_div(set->count, BAND);
    const int64_t band_floats = 2 * BAND * width, tile_floats = TILE_KEYS * width + 16;
    char *memory = malloc(4 * (size_t)(count * band_floats + 2 * tile_floats) + 64);
    if (!memory) return 0;
    float *aligned = (float *)(memory + (64 - (uintptr_t)memory % 64)), *keys = aligned + count * band_floats, *values = keys + tile_floats;
    band bands[TILED_QUERIES / BAND];
    for (int64_t i = 0; i < count; i++) begin_band(job, set, i * BAND, bands + i, aligned + i * band_floats);

    const int64_t end = job->scores.is_causal ? hq_min(job->kv.count, token_of(job, set, set->count - 1) + 1) : job->kv.count;
    for (int64_t begin = 0; begin < end; begin += TILE_KEYS) {
        const int64_t at = head_offset(job, set->sample, set->key_head) + begin * row_bytes;
        kv_tile tile = {keys, values, begin, hq_min(TILE_KEYS, end - begin), -1};
        if (format == HQ_ROW_F32) {
            tile.keys = (const float *)(job->kv.keys + at), tile.values = (const float *)(job->kv.values + at);
        } else {
            load_rows(job->kv.keys + at, tile.count, width, format, keys);
            load_rows(job->kv.values + at, tile.count, width, format, values);
        }
        for (int64_t i = 0; i < count; i++) attend_to_tile(job, set->sample, bands + i, &tile);
    }
    for (int64_t i = 0; i < count; i++) end_band(job, set, i * BAND, bands + i);
    free(memory);
    return 1;
}
