/* Products with a stack of experts: one weight whose rows are `height` for each expert. */
#include <stdlib.h>

#include "internal.h"

#define NO_SUCH_EXPERT "an index names no expert"
#define ADDED_COLUMNS 256

static const void *advanced(const void *data, int64_t bytes) { return data ? (const char *)data + bytes : NULL; }

static hq_weight one_expert(const hq_weight *stack, int64_t height, int64_t expert) {
    const int64_t scales = expert * height * stack->groups;
    const int has_floats = !stack->codebook || stack->codebook->scale_code == HQ_SCALE_FLOAT;
    hq_weight w = *stack;
    w.out = height;
    w.codes = advanced(w.codes, expert * height / 8 * hq_ceil_div(w.in, 32) * 32 * w.bits);
    w.scale = advanced(w.scale, scales * (has_floats ? hq_dtype_size(w.scale_dtype) : 1));
    w.zero_point = advanced(w.zero_point, scales);
    w.float_zero = advanced(w.float_zero, scales * hq_dtype_size(w.zero_dtype));
    w.input_scale = advanced(w.input_scale, expert * 4 * w.in);
    w.column_scale = advanced(w.column_scale, expert * 4 * w.in);
    if (w.codebook) {
        const int64_t super_bytes = expert * height * w.supers * hq_dtype_size(w.codebook->super_dtype);
        w.offset = advanced(w.offset, scales * (has_floats ? hq_dtype_size(w.offset_dtype) : 1));
        w.super_scale = advanced(w.super_scale, super_bytes), w.super_offset = advanced(w.super_offset, super_bytes);
        w.scale_shift = advanced(w.scale_shift, expert * height * 4);
    }
    return w;
}

/* Neighbouring rows that chose one expert are one product, and several products share a round. */
const char *hq_experts(const hq_isa *isa, hq_pool pool, const hq_weight *stack, const int64_t *index,
                       const hq_call *all) {
    const int64_t size = hq_dtype_size(all->dtype), height = all->y_width;
    hq_weight weights[HQ_MOST_PRODUCTS];
    const hq_weight *pointers[HQ_MOST_PRODUCTS];
    hq_call calls[HQ_MOST_PRODUCTS];
    int count = 0;
    for (int64_t row = 0, end = 0; row < all->rows; row = end) {
        const int64_t expert = index[row];
        if (expert < 0 || expert >= stack->out / height) return NO_SUCH_EXPERT;
        for (end = row + 1; end < all->rows && index[end] == expert;) end++;
        if (count == HQ_MOST_PRODUCTS) {
            const char *error = hq_linears(isa, pool, pointers, calls, count);
            if (error) return error;
            count = 0;
        }
        weights[count] = one_expert(stack, height, expert), pointers[count] = weights + count;
        calls[count] = *all;
        calls[count].rows = end - row;
        calls[count].x = advanced(all->x, row * stack->in * size);
        calls[count++].y = (char *)all->y + row * height * size;
    }
    return count ? hq_linears(isa, pool, pointers, calls, count) : NULL;
}

/* One slab of the pairs of a token and an expert, which are sorted by expert. */
typedef struct {
    const hq_isa *isa;
    const hq_mixture_job *job;
    const int64_t *pairs; /* places in the job's `index` */
    int64_t rows;
    float *x, *projected, *inner, *y;
} pair_slab;

static void gather_row(const void *context, int64_t row) {
    const pair_slab *s = context;
    const int64_t in = s->job->stacks->first.in;
    memcpy(s->x + row * in, s->job->x + s->pairs[row] / s->job->chosen * in, 4 * (size_t)in);
}

static void activate_row(const void *context, int64_t row) {
    const pair_slab *s = context;
    const hq_expert_stacks *stacks = s->job->stacks;
    const int64_t width = stacks->last.in;
    const float *gate = s->projected + row * stacks->first_height;
    s->isa->vectors->activate(stacks->activation, gate, stacks->first_height > width ? gate + width : NULL, width, s->inner + row * width);
}

/* Two rows may belong to one token, so threads share out the columns. */
static void add_columns(const void *context, int64_t task) {
    const pair_slab *s = context;
    const int64_t out = s->job->stacks->last_height, first = task * ADDED_COLUMNS, count = hq_min(ADDED_COLUMNS, out - first);
    for (int64_t row = 0; row < s->rows; row++) {
        float *sums = s->job->y + s->pairs[row] / s->job->chosen * out + first;
        s->isa->vectors->add_scaled(sums, s->y + row * out + first, s->job->routing_weights[s->pairs[row]], count);
    }
}

static const char *run_pairs(hq_pool pool, const pair_slab *s, const int64_t *experts) {
    const hq_expert_stacks *stacks = s->job->stacks;
    const int64_t out = stacks->last_height;
    const hq_call first = {.rows = s->rows, .dtype = HQ_F32, .x = s->x, .y = s->projected, .int8 = stacks->int8, .y_width = stacks->first_height};
    const hq_call last = {.rows = s->rows, .dtype = HQ_F32, .x = s->inner, .y = s->y, .int8 = stacks->int8, .y_width = out};
    const double row_work = (double)s->rows * STEP_WORK;
    const char *error = hq_for_each(pool, s->rows, row_work * (double)stacks->first.in, gather_row, s);
    if (!error) error = hq_experts(s->isa, pool, &stacks->first, experts, &first);
    if (!error) error = hq_for_each(pool, s->rows, row_work * (double)stacks->last.in, activate_row, s);
    if (!error) error = hq_experts(s->isa, pool, &stacks->last, experts, &last);
    return error ? error : hq_for_each(pool, hq_ceil_div(out, ADDED_COLUMNS), row_work * (double)out, add_columns, s);
}

/* A counting sort. `starts` has room for one more than there are experts, and holds zeros. */
static const char *sort_by_expert(const hq_mixture_job *job, int64_t experts, int64_t *starts, int64_t *pairs, int64_t *sorted) {
    const int64_t count = job->tokens * job->chosen;
    for (int64_t i = 0; i < count; i++) {
        if (job->index[i] < 0 || job->index[i] >= experts) return NO_SUCH_EXPERT;
        starts[job->index[i] + 1]++;
    }
    for (int64_t expert = 0; expert < experts; expert++) starts[expert + 1] += starts[expert];
    for (int64_t i = 0; i < count; i++) {
        const int64_t place = starts[job->index[i]]++;
        pairs[place] = i, sorted[place] = job->index[i];
    }
    return NULL;
}

const char *hq_mixture(const hq_isa *isa, hq_pool pool, const hq_mixture_job *job) {
    const hq_expert_stacks *stacks = job->stacks;
    const int64_t count = job->tokens * job->chosen, most = hq_min(count, SLAB_ROWS), experts = stacks->first.out / stacks->first_height;
    const int64_t row_floats = stacks->first.in + stacks->first_height + stacks->last.in + stacks->last_height;
    int64_t *starts = calloc((size_t)(experts + 1 + 2 * count), 8);
    pair_slab s = {.isa = isa, .job = job, .x = malloc(4 * (size_t)(most * row_floats) + 4)};
    const char *error = "out of memory";
    if (starts && s.x) {
        int64_t *pairs = starts + experts + 1, *sorted = pairs + count;
        s.projected = s.x + most * stacks->first.in, s.inner = s.projected + most * stacks->first_height;
        s.y = s.inner + most * stacks->last.in;
        error = sort_by_expert(job, experts, starts, pairs, sorted);
        if (count) memset(job->y, 0, 4 * (size_t)(job->tokens * stacks->last_height));
        for (int64_t first = 0; first < count && !error; first += SLAB_ROWS) {
            s.pairs = pairs + first, s.rows = hq_min(SLAB_ROWS, count - first);
            error = run_pairs(pool, &s, sorted + first);
        }
    }
    free(starts), free(s.x);
    return error;
}
