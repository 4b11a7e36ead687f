/* Puts a block's steps together from an instruction set's routines. Nothing here is global. */
#include <math.h>
#include <stdlib.h>

#include "internal.h"

/* An elementwise step costs about this many multiply-adds for each value. */
#define STEP_WORK 4.0
#define CHUNK 256
#define DENSE_ROWS 16

static float *new_floats(int64_t count) { return malloc(4 * (size_t)count + 4); }

static hq_floats as_floats(const float *values) { return (hq_floats){(void *)values, HQ_F32}; }

static void normalise(const hq_isa *isa, const hq_norm *norm, float *values, int64_t count) {
    const int64_t width = norm->width;
    for (float *x = values; width && x < values + count; x += width) {
        float squares, read[CHUNK];
        if (norm->centre) {
            double sum = 0;
            for (int64_t i = 0; i < width; i++) sum += x[i];
            const float mean = (float)(sum / (double)width);
            for (int64_t i = 0; i < width; i++) x[i] -= mean;
        }
        isa->vector.dots(x, as_floats(x), 0, 1, width, &squares);
        const float inverse = 1.0f / sqrtf(squares / (float)width + norm->eps), offset = norm->offset;
        for (int64_t i = 0; i < width; i++) x[i] *= inverse;
        for (int64_t begin = 0; begin < width; begin += CHUNK) {
            const int64_t size = hq_min(CHUNK, width - begin);
            if (norm->weight.data) {
                isa->vector.read(norm->weight, begin, size, read);
                for (int64_t i = 0; i < size; i++) x[begin + i] *= offset + read[i];
            }
            if (norm->bias.data) {
                isa->vector.read(norm->bias, begin, size, read);
                for (int64_t i = 0; i < size; i++) x[begin + i] += read[i];
            }
        }
    }
}

/* One slab of rows on its way through a job. */
typedef struct {
    const hq_isa *isa;
    const void *job;
    hq_floats source;
    const hq_norm *before;
    int64_t first_row, rows, in;
    float *x, *projected, *inner, *y;
} slab;

static void read_row(const void *context, int64_t row) {
    const slab *s = context;
    s->isa->vector.read(s->source, (s->first_row + row) * s->in, s->in, s->x + row * s->in);
    normalise(s->isa, s->before, s->x + row * s->in, s->in);
}

static const char *each_row(hq_pool pool, const slab *s, int64_t width, void (*body)(const void *, int64_t)) {
    return hq_for_each(pool, s->rows, (double)s->rows * (double)width * STEP_WORK, body, s);
}

static const char *project(const hq_isa *isa, hq_pool pool, const hq_layers *layers, int64_t rows, const float *x,
                           float *y) {
    const int64_t in = layers->layer[0].w.in;
    const hq_weight *weights[HQ_MOST_LAYERS];
    hq_call calls[HQ_MOST_LAYERS];
    float *gathered[HQ_MOST_LAYERS] = {NULL};
    const char *error = NULL;
    for (int i = 0; i < layers->count; y += layers->layer[i++].w.out) {
        const hq_layer *layer = layers->layer + i;
        if (layer->order && !(gathered[i] = new_floats(rows * in))) error = "out of memory";
        for (int64_t row = 0; gathered[i] && row < rows; row++)
            for (int64_t k = 0; k < in; k++) gathered[i][row * in + k] = x[row * in + layer->order[k]];
        weights[i] = &layer->w;
        calls[i] = (hq_call){rows, HQ_F32, gathered[i] ? gathered[i] : x, layer->bias.data, y, layer->int8,
                             layer->bias.dtype, layers->out};
    }
    if (!error) error = hq_linears(isa, pool, weights, calls, layers->count);
    for (int i = 0; i < layers->count; i++) free(gathered[i]);
    return error;
}

static void activate_row(const void *context, int64_t row) {
    const slab *s = context;
    const hq_branch_job *job = s->job;
    const int64_t width = job->last.layer[0].w.in;
    const float *gate = s->projected + row * job->first.out;
    s->isa->vector.activate(job->activation, gate, job->first.out > width ? gate + width : NULL, width,
                            s->inner + row * width);
}

static void finish_row(const void *context, int64_t row) {
    const slab *s = context;
    const hq_branch_job *job = s->job;
    const int64_t width = job->last.out, at = (s->first_row + row) * width;
    const float factor = job->factor;
    float *y = s->y + row * width, read[CHUNK];
    normalise(s->isa, &job->after, y, width);
    for (int64_t begin = 0; job->residual.data && begin < width; begin += CHUNK) {
        const int64_t size = hq_min(CHUNK, width - begin);
        s->isa->vector.read(job->residual, at + begin, size, read);
        for (int64_t i = 0; i < size; i++) y[begin + i] = read[i] + factor * y[begin + i];
    }
    s->isa->vector.write(y, width, job->y, at);
}

const char *hq_branch(const hq_isa *isa, hq_pool pool, const hq_branch_job *job) {
    const int has_first = job->first.count > 0;
    const int64_t inner = job->last.layer[0].w.in, most = hq_min(job->rows, SLAB_ROWS);
    slab s = {.isa = isa, .job = job, .source = job->x, .before = &job->before};
    s.in = has_first ? job->first.layer[0].w.in : inner;
    if (!(s.x = new_floats(most * (s.in + job->first.out + inner + job->last.out)))) return "out of memory";
    s.projected = s.x + most * s.in, s.inner = s.projected + most * job->first.out, s.y = s.inner + most * inner;
    const char *error = NULL;
    for (; s.first_row < job->rows && !error; s.first_row += SLAB_ROWS) {
        s.rows = hq_min(SLAB_ROWS, job->rows - s.first_row);
        error = each_row(pool, &s, s.in, read_row);
        if (!error && has_first) error = project(isa, pool, &job->first, s.rows, s.x, s.projected);
        if (!error && has_first) error = each_row(pool, &s, inner, activate_row);
        if (!error) error = project(isa, pool, &job->last, s.rows, has_first ? s.inner : s.x, s.y);
        if (!error) error = each_row(pool, &s, job->last.out, finish_row);
    }
    free(s.x);
    return error;
}

static void norm_row(const void *context, int64_t row) {
    const slab *s = context;
    const hq_norm_job *job = s->job;
    read_row(s, row);
    s->isa->vector.write(s->x + row * s->in, s->in, job->y, (s->first_row + row) * s->in);
}

const char *hq_normed(const hq_isa *isa, hq_pool pool, const hq_norm_job *job) {
    slab s = {.isa = isa, .job = job, .source = job->x, .before = &job->norm, .in = job->norm.width};
    if (!(s.x = new_floats(hq_min(job->rows, SLAB_ROWS) * s.in))) return "out of memory";
    const char *error = NULL;
    for (; s.first_row < job->rows && !error; s.first_row += SLAB_ROWS) {
        s.rows = hq_min(SLAB_ROWS, job->rows - s.first_row);
        error = each_row(pool, &s, s.in, norm_row);
    }
    free(s.x);
    return error;
}

static void rotate(hq_rotary rotary, float *x, const float *cos, const float *sin, int64_t half) {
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

static void split_row(const void *context, int64_t row) {
    const slab *s = context;
    const hq_heads_job *job = s->job;
    const int64_t at = s->first_row + row, sample = at / job->tokens, token = at % job->tokens, width = job->width;
    float *x = s->projected + row * job->layers.out, *cos = s->inner + 2 * row * job->turned, *sin = cos + job->turned;
    if (job->turned) {
        const int64_t table = (job->table_batch > 1 ? at : token) * job->turned;
        s->isa->vector.read(job->cos, table, job->turned, cos);
        s->isa->vector.read(job->sin, table, job->turned, sin);
    }
    normalise(s->isa, &job->query_norm, x, job->heads * width);
    normalise(s->isa, &job->key_norm, x + job->heads * width, job->key_heads * width);
    const hq_floats targets[3] = {job->query, job->key, job->value};
    for (int part = 0; part < 3; part++) {
        const int64_t heads = part ? job->key_heads : job->heads;
        for (int64_t head = 0; head < heads; head++, x += width) {
            if (part < 2) rotate(job->rotary, x, cos, sin, job->turned / 2);
            s->isa->vector.write(x, width, targets[part], ((sample * heads + head) * job->tokens + token) * width);
        }
    }
}

const char *hq_heads(const hq_isa *isa, hq_pool pool, const hq_heads_job *job) {
    const int64_t rows = job->batch * job->tokens, most = hq_min(rows, SLAB_ROWS);
    slab s = {.isa = isa, .job = job, .source = job->x, .before = &job->before, .in = job->layers.layer[0].w.in};
    if (!(s.x = new_floats(most * (s.in + job->layers.out + 2 * job->turned)))) return "out of memory";
    s.projected = s.x + most * s.in, s.inner = s.projected + most * job->layers.out;
    const char *error = NULL;
    for (; s.first_row < rows && !error; s.first_row += SLAB_ROWS) {
        s.rows = hq_min(SLAB_ROWS, rows - s.first_row);
        error = each_row(pool, &s, s.in, read_row);
        if (!error) error = project(isa, pool, &job->layers, s.rows, s.x, s.projected);
        if (!error) error = each_row(pool, &s, job->layers.out, split_row);
    }
    free(s.x);
    return error;
}

typedef struct {
    const hq_isa *isa;
    const hq_attend_job *job;
    float *scratch;
} attention;

/* A mask this low leaves nothing of the score that it is added to. */
#define HIDDEN (-1e30f)

/* Returns how many keys a query must read. A hidden key is read too, as torch would pass on a NaN in it or its value.
 * But a key of zeros after the last visible one starts the unwritten end of a static cache, and stands for all of it. */
static int64_t count_written_keys(const attention *a, const float *mask, int64_t keys_at, float *key) {
    const hq_attend_job *job = a->job;
    int64_t count = job->keys;
    while (count && mask[count - 1] <= HIDDEN) count--;
    if (!count) return job->keys;
    for (int is_written = 1; is_written && count < job->keys; count++) {
        a->isa->vector.read(job->key, keys_at + count * job->width, job->width, key);
        is_written = 0;
        for (int64_t i = 0; i < job->width; i++) is_written |= key[i] != 0.0f;
    }
    return count;
}

static void attend_head(const void *context, int64_t task) {
    const attention *a = context;
    const hq_attend_job *job = a->job;
    const int64_t sample = task / job->heads, head = task % job->heads, width = job->width;
    const int64_t keys_at = (sample * job->key_heads + head / (job->heads / job->key_heads)) * job->keys * width;
    float *scores = a->scratch + 2 * task * job->keys, *mask = scores + job->keys;
    for (int64_t token = 0; token < job->tokens; token++) {
        float *y = job->y + ((sample * job->tokens + token) * job->heads + head) * width;
        int64_t count = job->keys;
        if (job->mask.data) {
            const int64_t plane = sample % job->mask_batch * job->mask_heads + head % job->mask_heads;
            const int64_t at = (plane * job->tokens + token) * job->mask_keys;
            if (job->mask_is_bool)
                for (int64_t i = 0; i < count; i++) mask[i] = ((const uint8_t *)job->mask.data)[at + i] ? 0.0f : -INFINITY;
            else
                a->isa->vector.read(job->mask, at, count, mask);
            count = count_written_keys(a, mask, keys_at, y);
        }
        if (job->is_causal) count = hq_min(count, job->tokens);
        const float scale = job->scale;
        a->isa->vector.dots(job->query + (task * job->tokens + token) * width, job->key, keys_at, count, width, scores);
        for (int64_t i = 0; i < count; i++) scores[i] *= scale;
        if (job->cap != 0.0f) a->isa->vector.cap(scores, count, job->cap);
        if (job->mask.data)
            for (int64_t i = 0; i < count; i++) scores[i] += mask[i];
        if (job->is_causal)
            for (int64_t i = token + 1; i < count; i++) scores[i] = -INFINITY;
        float top = -INFINITY;
        for (int64_t i = 0; i < count; i++) top = scores[i] > top ? scores[i] : top;
        a->isa->vector.exp(scores, count, top == -INFINITY ? 0.0f : top);
        double sum = 0;
        for (int64_t i = 0; i < count; i++) sum += scores[i];
        a->isa->vector.mix(scores, job->value, keys_at, count, width, y);
        const float inverse = sum == 0 ? job->if_no_key : (float)(1 / sum);
        for (int64_t i = 0; i < width; i++) y[i] *= inverse;
    }
}

const char *hq_attend(const hq_isa *isa, hq_pool pool, const hq_attend_job *job) {
    const int64_t tasks = job->batch * job->heads;
    const attention a = {isa, job, new_floats(2 * tasks * job->keys)};
    if (!a.scratch) return "out of memory";
    const double work = 4.0 * (double)tasks * (double)job->tokens * (double)job->keys * (double)job->width;
    const char *error = hq_for_each(pool, tasks, work, attend_head, &a);
    free(a.scratch);
    return error;
}

typedef struct {
    const hq_isa *isa;
    const hq_dense_job *job;
} dense;

static void dense_rows(const void *context, int64_t task) {
    const dense *d = context;
    const hq_dense_job *job = d->job;
    const int64_t first = task * DENSE_ROWS, count = hq_min(DENSE_ROWS, job->out - first);
    float sums[DENSE_ROWS], bias[DENSE_ROWS] = {0};
    if (job->bias.data) d->isa->vector.read(job->bias, first, count, bias);
    for (int64_t row = 0; row < job->rows; row++) {
        d->isa->vector.dots(job->x + row * job->in, job->weight, first * job->in, count, job->in, sums);
        for (int64_t i = 0; i < count; i++) sums[i] += bias[i];
        d->isa->vector.write(sums, count, job->y, row * job->out + first);
    }
}

const char *hq_dense(const hq_isa *isa, hq_pool pool, const hq_dense_job *job) {
    const dense d = {isa, job};
    const double work = (double)job->rows * (double)job->out * (double)job->in;
    return hq_for_each(pool, hq_ceil_div(job->out, DENSE_ROWS), work, dense_rows, &d);
}
