/* A norm and a dense product, each by itself. */
#include <stdlib.h>

#include "internal.h"

#define DENSE_ROWS 16
/* From this many rows of x on, a dense product is cut into blocks of rows and outputs. */
#define MANY_ROWS 8
#define BLOCK_ROWS 32
#define BLOCK_OUTPUTS 264
/* An fp32 multiply-add costs about this many of a packed product's. */
#define DENSE_WORK 4.0

typedef struct {
    const hq_isa *isa;
    const hq_norm_job *job;
    int64_t first_row;
    float *values;
} norm_slab;

static void norm_row(const void *context, int64_t row) {
    const norm_slab *s = context;
    const int64_t width = s->job->norm.width, at = (s->first_row + row) * width;
    float *values = s->values + row * width;
    s->isa->vectors->read(s->job->x, at, width, values);
    s->isa->vectors->normalise(&s->job->norm, values, width);
    s->isa->vectors->write(values, width, s->job->y, at);
}

const char *hq_normed(const hq_isa *isa, hq_pool pool, const hq_norm_job *job) {
    norm_slab s = {isa, job, 0, malloc(4 * (size_t)(hq_min(job->rows, SLAB_ROWS) * job->norm.width) + 4)};
    const char *error = s.values ? NULL : "out of memory";
    for (; s.first_row < job->rows && !error; s.first_row += SLAB_ROWS) {
        const int64_t rows = hq_min(SLAB_ROWS, job->rows - s.first_row);
        error = hq_for_each(pool, rows, (double)rows * (double)job->norm.width * STEP_WORK, norm_row, &s);
    }
    free(s.values);
    return error;
}

typedef struct {
    const hq_isa *isa;
    const hq_dense_job *job;
    volatile int *has_failed;
} dense;

static void dense_rows(const void *context, int64_t task) {
    const dense *d = context;
    const hq_dense_job *job = d->job;
    const int64_t first = task * DENSE_ROWS, count = hq_min(DENSE_ROWS, job->out - first);
    float sums[DENSE_ROWS], bias[DENSE_ROWS] = {0};
    if (job->bias.data) d->isa->vectors->read(job->bias, first, count, bias);
    for (int64_t row = 0; row < job->rows; row++) {
        d->isa->vectors->dots(job->x + row * job->in, job->weight, first * job->in, count, job->in, sums);
        for (int64_t i = 0; i < count; i++) sums[i] += bias[i];
        d->isa->vectors->write(sums, count, job->y, row * job->y_width + first);
    }
}

static void dense_block(const void *context, int64_t task) {
    const dense *d = context;
    const hq_dense_job *job = d->job;
    const int64_t row_blocks = hq_ceil_div(job->rows, BLOCK_ROWS), row = task % row_blocks * BLOCK_ROWS;
    const int64_t first = task / row_blocks * BLOCK_OUTPUTS, end = hq_min(first + BLOCK_OUTPUTS, job->out);
    if (!d->isa->vectors->multiply_dense_rows(job, row, hq_min(BLOCK_ROWS, job->rows - row), first, end)) *d->has_failed = 1;
}

const char *hq_dense(const hq_isa *isa, hq_pool pool, const hq_dense_job *job) {
    volatile int has_failed = 0;
    const dense d = {isa, job, &has_failed};
    const double work = (double)job->rows * (double)job->out * (double)job->in * DENSE_WORK;
    if (job->rows < MANY_ROWS) return hq_for_each(pool, hq_ceil_div(job->out, DENSE_ROWS), work, dense_rows, &d);
    const int64_t blocks = hq_ceil_div(job->rows, BLOCK_ROWS) * hq_ceil_div(job->out, BLOCK_OUTPUTS);
    const char *error = hq_for_each(pool, blocks, work, dense_block, &d);
    return has_failed ? "out of memory" : error;
}
