/* Runs a program's steps, a slab of rows at a time. Nothing here is global. */
#include "program.h"

#include <math.h>
#include <stdlib.h>

#include "internal.h"

/* A mixture takes more tokens at once than other steps, so that each expert gets enough of them. */
#define MIXTURE_ROWS 1024

/* One slab of rows on its way through a step. */
typedef struct {
    const hq_isa *isa;
    hq_pool pool;
    const hq_run_job *job;
    const hq_step *step;
    const hq_attention_inputs *inputs;
    hq_floats source, target;
    int64_t first_row, rows;
    float *x, *projected, *inner, *y; /* one row after another */
    /* Attention takes whole samples, from `first_sample` on. These hold theirs. */
    int64_t first_sample;
    float *query, *tables;
    hq_kv kv;
    /* A mixture's. */
    int64_t *index;
    float *routing_weights, *router_scratch, *routed;
} slab;

static int64_t query_width(const hq_step *step) { return step->attention.heads * step->attention.width; }

static int64_t samples_at_once(const hq_run_job *job) { return hq_min(job->batch, hq_max(1, SLAB_ROWS / job->tokens)); }

/* Gives out the next part of the scratch memory. With no memory, it only counts. */
static float *take(float *scratch, int64_t *used, int64_t floats) {
    float *part = scratch ? scratch + *used : NULL;
    *used += 16 * hq_ceil_div(floats, 16);
    return part;
}

/* Points the slab at its scratch memory, and returns how many floats that is. */
static int64_t lay_out(slab *s, float *scratch) {
    const hq_run_job *job = s->job;
    const hq_step *step = s->step;
    const int64_t rows = hq_min(job->batch * job->tokens, step->kind == HQ_MIXTURE ? MIXTURE_ROWS : SLAB_ROWS);
    int64_t used = 0;
    s->x = take(scratch, &used, rows * step->in), s->y = take(scratch, &used, rows * step->out);
    s->projected = take(scratch, &used, rows * step->first.out);
    if (step->kind != HQ_ATTENTION) s->inner = take(scratch, &used, rows * step->last.in);
    if (step->kind == HQ_ATTENTION) {
        const hq_attention *attention = &step->attention;
        const int64_t whole_rows = samples_at_once(job) * job->tokens, keys = whole_rows * attention->key_heads * attention->width;
        s->tables = take(scratch, &used, rows * 2 * attention->rotary_dim);
        if (job->phase == HQ_WHOLE) s->query = take(scratch, &used, whole_rows * query_width(step));
        if (!s->inputs->kv.keys) {
            s->kv = (hq_kv){.format = HQ_ROW_F32, .capacity = job->tokens, .count = job->tokens};
            s->kv.keys = (char *)take(scratch, &used, keys), s->kv.values = (char *)take(scratch, &used, keys);
        }
    }
    if (step->kind == HQ_MIXTURE) {
        const hq_router *router = &step->mixture.router;
        s->index = (int64_t *)take(scratch, &used, 2 * rows * router->chosen);
        s->routing_weights = take(scratch, &used, rows * router->chosen);
        s->router_scratch = take(scratch, &used, rows * 3 * router->experts);
        s->routed = step->first.count ? take(scratch, &used, rows * step->out) : s->y;
    }
    return used;
}

static const char *each_row(const slab *s, int64_t width, void (*body)(const void *, int64_t)) {
    return hq_for_each(s->pool, s->rows, (double)s->rows * (double)width * STEP_WORK, body, s);
}

static void read_row(const void *context, int64_t row) {
    const slab *s = context;
    const int64_t in = s->step->in;
    s->isa->vectors->read(s->source, (s->first_row + row) * in, in, s->x + row * in);
    s->isa->vectors->normalise(&s->step->before, s->x + row * in, in);
}

static void finish_row(const void *context, int64_t row) {
    const slab *s = context;
    const hq_step *step = s->step;
    const hq_vectors *vectors = s->isa->vectors;
    const int64_t width = step->out, at = (s->first_row + row) * width;
    float *y = s->y + row * width;
    if (step->adds_input) {
        float *sum = s->x + row * width;
        vectors->normalise(&step->after, y, width);
        vectors->read(s->source, at, width, sum);
        vectors->add_scaled(sum, y, step->factor, width);
        vectors->normalise(&step->post, y = sum, width);
    }
    vectors->write(y, width, s->target, at);
}

static const char *project(const slab *s, const hq_layers *layers, const float *x, float *y) {
    const int64_t in = layers->in;
    const hq_weight *weights[HQ_MOST_LAYERS];
    hq_call calls[HQ_MOST_LAYERS];
    float *gathered[HQ_MOST_LAYERS] = {NULL};
    const char *error = NULL;
    int packed = 0;
    for (int i = 0; i < layers->count && !error; y += layers->layer[i++].w.out) {
        const hq_layer *layer = layers->layer + i;
        if (layer->dense.data) {
            const hq_dense_job job = {s->rows, layer->w.out, in, x, layer->dense, layer->bias, as_floats(y), layers->out};
            error = hq_dense(s->isa, s->pool, &job);
            continue;
        }
        if (layer->order && !(gathered[i] = malloc(4 * (size_t)(s->rows * in)))) error = "out of memory";
        for (int64_t k = 0; layer->order && k < in; k++)
            if ((uint32_t)layer->order[k] >= (uint32_t)in) error = "input_order is out of range";
        for (int64_t row = 0; !error && gathered[i] && row < s->rows; row++)
            for (int64_t k = 0; k < in; k++) gathered[i][row * in + k] = x[row * in + layer->order[k]];
        weights[packed] = &layer->w;
        calls[packed++] = (hq_call){.rows = s->rows, .dtype = HQ_F32, .x = gathered[i] ? gathered[i] : x, .y = y, .y_width = layers->out,
                             .bias = layer->bias.data, .bias_dtype = layer->bias.dtype, .int8 = layer->int8,
                             .adapter = layer->adapter, .adapter_x = x};
    }
    if (!error) error = hq_linears(s->isa, s->pool, weights, calls, packed);
    for (int i = 0; i < layers->count; i++) free(gathered[i]);
    return error;
}

/* Calls `body` on each slab of up to `most` rows, from row `first` up to row `end`. */
static const char *each_slab(slab *s, int64_t first, int64_t end, int64_t most, const char *(*body)(const slab *)) {
    const char *error = NULL;
    for (s->first_row = first; s->first_row < end && !error; s->first_row += most) {
        s->rows = hq_min(most, end - s->first_row);
        error = body(s);
    }
    return error;
}

/* The MLP. */

static void activate_row(const void *context, int64_t row) {
    const slab *s = context;
    const int64_t width = s->step->last.in, both = s->step->first.out;
    const float *gate = s->projected + row * both;
    s->isa->vectors->activate(s->step->activation, gate, both > width ? gate + width : NULL, width, s->inner + row * width);
}

static const char *apply_mlp(const slab *s) {
    const char *error = project(s, &s->step->first, s->x, s->projected);
    if (!error) error = each_row(s, s->step->last.in, activate_row);
    return error ? error : project(s, &s->step->last, s->inner, s->y);
}

static const char *run_mlp(const slab *s) {
    const char *error = each_row(s, s->step->in, read_row);
    if (!error) error = apply_mlp(s);
    return error ? error : each_row(s, s->step->out, finish_row);
}

/* The mixture of experts. */

static void read_and_route_row(const void *context, int64_t row) {
    const slab *s = context;
    const hq_router *router = &s->step->mixture.router;
    read_row(s, row);
    hq_route(s->isa, router, s->x + row * s->step->in, s->step->in, s->router_scratch + row * 3 * router->experts,
             s->index + row * router->chosen, s->routing_weights + row * router->chosen);
}

/* Adds the routed experts to the shared one. */
static void join_experts_row(const void *context, int64_t row) {
    const slab *s = context;
    const int64_t in = s->step->in, out = s->step->out;
    float *y = s->y + row * out, logit;
    if (s->step->mixture.shared_gate.data) {
        s->isa->vectors->dots(s->x + row * in, s->step->mixture.shared_gate, 0, 1, in, &logit);
        const float gate = 1 / (1 + expf(-logit));
        for (int64_t i = 0; i < out; i++) y[i] *= gate;
    }
    s->isa->vectors->add_scaled(y, s->routed + row * out, 1, out);
}

static const char *run_mixture(const slab *s) {
    const hq_routed_experts *mixture = &s->step->mixture;
    const hq_mixture_job job = {&mixture->stacks, s->rows, mixture->router.chosen, s->index, s->routing_weights, s->x, s->routed};
    const int has_shared_expert = s->step->first.count > 0;
    const char *error = each_row(s, s->step->in * mixture->router.experts, read_and_route_row);
    if (!error) error = hq_mixture(s->isa, s->pool, &job);
    if (!error && has_shared_expert) error = apply_mlp(s);
    if (!error && has_shared_expert) error = each_row(s, s->step->out, join_experts_row);
    return error ? error : each_row(s, s->step->out, finish_row);
}

/* Attention. */

static void norm_and_turn(const slab *s, const hq_norm *norm, float *x, int64_t heads, const float *tables) {
    const hq_attention *attention = &s->step->attention;
    const int64_t width = attention->width, rotary_dim = attention->rotary_dim;
    s->isa->vectors->normalise(norm, x, heads * width);
    for (int64_t head = 0; rotary_dim && head < heads; head++)
        s->isa->vectors->turn(attention->rotary, x + head * width, tables, tables + rotary_dim, rotary_dim / 2);
}

static void split_row(const void *context, int64_t row) {
    const slab *s = context;
    const hq_attention *attention = &s->step->attention;
    const int64_t tokens = s->job->tokens, at = s->first_row + row, sample = at / tokens - s->first_sample, token = at % tokens;
    const int64_t width = attention->width, rotary_dim = attention->rotary_dim, queries = query_width(s->step);
    float *x = s->projected + row * s->step->first.out, *tables = s->tables + 2 * row * rotary_dim;
    if (rotary_dim) {
        const int64_t table_row = s->inputs->table_batch > 1 ? at : token;
        s->isa->vectors->read(s->inputs->cos, table_row * rotary_dim, rotary_dim, tables);
        s->isa->vectors->read(s->inputs->sin, table_row * rotary_dim, rotary_dim, tables + rotary_dim);
    }
    if (attention->projection != HQ_KEYS_AND_VALUES) {
        norm_and_turn(s, &attention->query_norm, x, attention->heads, tables);
        memcpy(s->query + (sample * tokens + token) * queries, x, 4 * (size_t)queries);
        x += queries;
    }
    if (attention->projection == HQ_QUERIES) return;
    norm_and_turn(s, &attention->key_norm, x, attention->key_heads, tables);
    const hq_kv *kv = &s->kv;
    for (int64_t head = 0; head < attention->key_heads; head++) {
        const int64_t place = (sample * attention->key_heads + head) * kv->capacity + kv->count - tokens + token;
        const int64_t offset = place * hq_row_bytes(kv->format, width);
        s->isa->vectors->store_row(x + head * width, width, kv->format, kv->keys + offset);
        s->isa->vectors->store_row(x + (attention->key_heads + head) * width, width, kv->format, kv->values + offset);
    }
}

static const char *project_heads(const slab *s) {
    const char *error = each_row(s, s->step->in, read_row);
    if (!error) error = project(s, &s->step->first, s->x, s->projected);
    return error ? error : each_row(s, s->step->first.out, split_row);
}

static const char *project_output(const slab *s) {
    const float *attended = s->query + (s->first_row - s->first_sample * s->job->tokens) * query_width(s->step);
    const char *error = project(s, &s->step->last, attended, s->y);
    return error ? error : each_row(s, s->step->out, finish_row);
}

static hq_mask mask_from_sample(hq_mask mask, int64_t sample) {
    const int64_t size = mask.is_bool ? 1 : hq_dtype_size(mask.values.dtype);
    if (mask.values.data) mask.values.data = (char *)mask.values.data + sample * mask.sample_stride * size;
    return mask;
}

static const char *run_attention_on(slab *s, int64_t samples) {
    const hq_run_job *job = s->job;
    const hq_attention *attention = &s->step->attention;
    const int64_t first = s->first_sample * job->tokens, end = first + samples * job->tokens;
    if (job->query) s->query = job->query + first * query_width(s->step);
    if (s->inputs->kv.keys) {
        s->kv = s->inputs->kv;
        const int64_t offset = s->first_sample * attention->key_heads * s->kv.capacity * hq_row_bytes(s->kv.format, attention->width);
        s->kv.keys += offset, s->kv.values += offset;
    }
    const hq_attend_job attend = {samples, job->tokens, attention->heads, attention->key_heads, attention->width, s->query, s->kv,
                                  mask_from_sample(s->inputs->mask, s->first_sample),
                                  mask_from_sample(s->inputs->bias, s->first_sample), attention->scores};
    const char *error = job->phase <= HQ_PROJECT ? each_slab(s, first, end, SLAB_ROWS, project_heads) : NULL;
    if (job->phase == HQ_PROJECT) return error;
    if (!error && job->phase != HQ_FROM_RESULT) error = hq_attend(s->isa, s->pool, &attend);
    return error ? error : each_slab(s, first, end, SLAB_ROWS, project_output);
}

static const char *run_step(slab *s) {
    const hq_run_job *job = s->job;
    const char *error = NULL;
    if (s->step->kind == HQ_MLP) return each_slab(s, 0, job->batch * job->tokens, SLAB_ROWS, run_mlp);
    if (s->step->kind == HQ_MIXTURE) return each_slab(s, 0, job->batch * job->tokens, MIXTURE_ROWS, run_mixture);
    for (; s->first_sample < job->batch && !error; s->first_sample += samples_at_once(job))
        error = run_attention_on(s, hq_min(samples_at_once(job), job->batch - s->first_sample));
    return error;
}

int64_t hq_scratch_floats(const hq_run_job *job) {
    int64_t most = 0;
    for (int64_t i = 0; i < job->count && job->batch && job->tokens; i++) {
        slab s = {.job = job, .step = job->steps + i, .inputs = job->inputs + i};
        most = hq_max(most, lay_out(&s, NULL));
    }
    return most;
}

/* Each step rounds its result to the dtype of y. So blocks give the same bits in one run as in one run each. */
const char *hq_run(const hq_isa *isa, hq_pool pool, const hq_run_job *job) {
    hq_floats source = job->x, target = job->y;
    const char *error = NULL;
    for (int64_t i = 0; i < job->count && job->batch && job->tokens && !error; i++) {
        slab s = {.isa = isa, .pool = pool, .job = job, .step = job->steps + i, .inputs = job->inputs + i, .source = source, .target = target};
        lay_out(&s, job->scratch);
        error = run_step(&s);
        source = target;
        if (s.step->ends_block && i + 1 < job->count)
            target.data = (char *)target.data + job->batch * job->tokens * s.step->out * hq_dtype_size(target.dtype);
    }
    return error;
}
