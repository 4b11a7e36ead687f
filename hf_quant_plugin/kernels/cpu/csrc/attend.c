/* Cuts attention into tasks. A few tokens are cut along the keys, and many along the queries.
 * Neither cut depends on the number of threads, so the result does not. */
#include <math.h>
#include <stdlib.h>

#include "internal.h"

#define FEW_TOKENS 4
/* A query, a key and one of their values cost about this many multiply-adds of a packed product. */
#define SCORE_WORK 16.0

typedef struct {
    const hq_isa *isa;
    const hq_attend_job *job;
    int64_t set_size, sets; /* the queries in a set, and the sets for each head of keys */
    int64_t chunks, chunk_keys;
    float *partials;        /* [batch][key_heads][chunks][sets][CHUNK_QUERIES] */
    volatile int *has_failed;
} tasks;

static query_set find_set(const tasks *t, int64_t head, int64_t set) {
    const hq_attend_job *job = t->job;
    const int64_t first = set * t->set_size, count = hq_min(t->set_size, job->tokens * group_size(job) - first);
    return (query_set){head / job->key_heads, head % job->key_heads, first, count};
}

static void attend_in_tiles(const void *context, int64_t task) {
    const tasks *t = context;
    const int64_t heads = t->job->batch * t->job->key_heads;
    /* Later queries may see more keys, so they go first, and the short tasks even out the threads. */
    const query_set set = t->job->scores.is_causal ? find_set(t, task % heads, t->sets - 1 - task / heads)
                                                   : find_set(t, task / t->sets, task % t->sets);
    if (!t->isa->vectors->attend_in_tiles(t->job, &set)) *t->has_failed = 1;
}

static float *partials_of(const tasks *t, int64_t head, int64_t chunk, int64_t set) {
    return t->partials + ((head * t->chunks + chunk) * t->sets + set) * CHUNK_QUERIES * partial_floats(t->job);
}

static void attend_to_chunk(const void *context, int64_t task) {
    const tasks *t = context;
    const int64_t head = task / t->chunks, chunk = task % t->chunks, begin = chunk * t->chunk_keys;
    for (int64_t i = 0; i < t->sets; i++) {
        const query_set set = find_set(t, head, i);
        const int64_t end = hq_min(begin + t->chunk_keys, t->job->kv.count);
        t->isa->vectors->attend_to_chunk(t->job, &set, begin, end, partials_of(t, head, chunk, i));
    }
}

static void join_chunks(const void *context, int64_t task) {
    const tasks *t = context;
    const hq_attend_job *job = t->job;
    const int64_t head = task / t->sets, width = job->width;
    const query_set set = find_set(t, head, task % t->sets);
    for (int64_t i = 0; i < set.count; i++) {
        const float *first = partials_of(t, head, 0, task % t->sets) + i * partial_floats(job);
        const int64_t stride = t->sets * CHUNK_QUERIES * partial_floats(job);
        float top = first[width], sum = 0, *y = query_of(job, &set, i);
        for (int64_t chunk = 1; chunk < t->chunks; chunk++) top = fmaxf(top, first[chunk * stride + width]);
        memset(y, 0, 4 * (size_t)width);
        for (const float *partial = first; partial < first + t->chunks * stride; partial += stride) {
            const float factor = expf(partial[width] - top);
            t->isa->vectors->add_scaled(y, partial, factor, width);
            sum += factor * partial[width + 1];
        }
        const float inverse = sum == 0 ? job->scores.if_no_key : 1 / sum;
        for (int64_t k = 0; k < width; k++) y[k] *= inverse;
    }
}

static int is_hidden(const hq_isa *isa, const hq_mask *mask, int64_t at) {
    float value;
    if (mask->is_bool) return !((const uint8_t *)mask->values.data)[at];
    isa->vectors->read(mask->values, at, 1, &value);
    return value <= HIDDEN;
}

/* Returns one more than the last key that any query sees, or all the keys if some query sees none. */
static int64_t count_seen_keys(const hq_isa *isa, const hq_attend_job *job) {
    const hq_mask *mask = &job->mask;
    int64_t most = 0;
    for (int64_t sample = 0; sample < (mask->sample_stride ? job->batch : 1); sample++)
        for (int64_t head = 0; head < (mask->head_stride ? job->heads : 1); head++)
            for (int64_t token = 0; token < job->tokens; token++) {
                const int64_t at = sample * mask->sample_stride + head * mask->head_stride + token * mask->token_stride;
                int64_t count = job->kv.count;
                while (count && is_hidden(isa, mask, at + count - 1)) count--;
                if (!count || count == job->kv.count) return job->kv.count;
                most = hq_max(most, count);
            }
    return most;
}

/* Returns how many keys must be read. A hidden key is read too, as torch would pass on a NaN in it or its value.
 * But a key of zeros after the last visible one starts the unwritten end of a static cache, and stands for all of it. */
static int64_t count_written_keys(const hq_isa *isa, const hq_attend_job *job) {
    const int64_t row_bytes = hq_row_bytes(job->kv.format, job->width);
    int64_t count = count_seen_keys(isa, job);
    for (int is_written = 1; is_written && count < job->kv.count; count++) {
        is_written = 0;
        for (int64_t head = 0; head < job->batch * job->key_heads; head++) {
            const char *key = job->kv.keys + head_offset(job, 0, head) + count * row_bytes;
            for (int64_t i = 0; i < row_bytes; i++) is_written |= key[i];
        }
    }
    return count;
}

static const char *attend_in_chunks(hq_pool pool, tasks *t, double work) {
    const hq_attend_job *job = t->job;
    const int64_t heads = job->batch * job->key_heads;
    /* An even number of chunks shares out well, and pays once they are long enough. */
    t->chunks = job->kv.count < 64 ? 1 : 2 * hq_ceil_div(job->kv.count, 2 * CHUNK_KEYS);
    t->chunk_keys = 8 * hq_ceil_div(job->kv.count, 8 * t->chunks);
    t->chunks = hq_ceil_div(job->kv.count, t->chunk_keys);
    const int64_t floats = heads * t->chunks * t->sets * CHUNK_QUERIES * partial_floats(job);
    if (!(t->partials = malloc(4 * (size_t)floats))) return "out of memory";
    const char *error = hq_for_each(pool, heads * t->chunks, work, attend_to_chunk, t);
    if (!error) error = hq_for_each(pool, heads * t->sets, (double)floats * 4, join_chunks, t);
    free(t->partials);
    return error;
}

/* Packed keys and values are rotated. So the queries are too, and the results are rotated back. */
static void rotate_token(const void *context, int64_t row) {
    const tasks *t = context;
    const int64_t heads = t->job->heads, width = t->job->width;
    for (int64_t head = 0; head < heads; head++) t->isa->vectors->hadamard(t->job->query + (row * heads + head) * width, width);
}

static const char *rotate_if_packed(hq_pool pool, const tasks *t) {
    const int64_t rows = t->job->batch * t->job->tokens;
    const double work = (double)rows * (double)(t->job->heads * t->job->width) * STEP_WORK;
    return hq_is_packed(t->job->kv.format) ? hq_for_each(pool, rows, work, rotate_token, t) : NULL;
}

const char *hq_attend(const hq_isa *isa, hq_pool pool, const hq_attend_job *given) {
    hq_attend_job job = *given;
    const int is_few = job.tokens <= FEW_TOKENS, is_chunked = is_few && job.width % 16 == 0;
    if (job.scores.is_causal) job.kv.count = hq_min(job.kv.count, job.tokens);
    if (is_few && job.mask.values.data) job.kv.count = count_written_keys(isa, &job);

    volatile int has_failed = 0;
    tasks t = {.isa = isa, .job = &job, .set_size = is_chunked ? CHUNK_QUERIES : TILED_QUERIES, .has_failed = &has_failed};
    t.sets = hq_ceil_div(job.tokens * group_size(&job), t.set_size);
    const double work = (double)(job.batch * job.tokens) * (double)(job.heads * job.width) * (double)job.kv.count * SCORE_WORK;
    const char *error = rotate_if_packed(pool, &t);
    if (!error && is_chunked) error = attend_in_chunks(pool, &t, work);
    if (!error && !is_chunked) error = hq_for_each_in_turn(pool, job.batch * job.key_heads * t.sets, work, attend_in_tiles, &t);
    if (!error) error = rotate_if_packed(pool, &t);
    return has_failed ? "out of memory" : error;
}
