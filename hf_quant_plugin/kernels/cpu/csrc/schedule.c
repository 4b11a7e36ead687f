/* Cuts a job into pieces and spreads them over the caller's thread pool. Nothing here is global. */
#include <stdlib.h>

#include "internal.h"

#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#define FETCH_ADD(counter, amount) _InterlockedExchangeAdd64(counter, amount)
#else
#define FETCH_ADD(counter, amount) __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED)
#endif

/* Below this many multiply-adds, waking the pool costs more than it saves. */
#define PARALLEL_WORK 262144.0
/* Preparing or dequantizing one value costs about this many multiply-adds. */
#define VALUE_WORK 16.0
/* An adapter's fp32 multiply-add costs about this many of the product's. */
#define ADAPTER_WORK 16.0
/* With fewer rows, widening the codes costs more than it saves. */
#define LEAST_PAIRED_ROWS 8
/* The rows of an adapter's first matrix in one task. */
#define RANKS_AT_ONCE 8

typedef struct {
    void (*body)(const void *, int64_t);
    const void *context;
    int64_t count, threads, shortest, longest;
    volatile int64_t next;
} queue;

/* Threads take shrinking runs from one queue: long runs stream well from memory, and short ones at
 * the end keep a slow or busy core from holding up the rest. */
static void drain(int64_t first_thread, int64_t last_thread, void *context) {
    queue *q = context;
    (void)first_thread, (void)last_thread;
    const queue own = {q->body, q->context, q->count, q->threads, q->shortest, q->longest, 0}; /* the counter's cache line moves between cores */
    for (int64_t taken = 0; taken < own.count;) {
        const int64_t run = hq_min(hq_ceil_div(own.count - taken, 2 * own.threads), own.longest) + own.shortest;
        const int64_t begin = FETCH_ADD(&q->next, run);
        taken = begin + run;
        for (int64_t i = begin; i < hq_min(taken, own.count); i++) own.body(own.context, i);
    }
}

static const char *run_queue(hq_pool pool, int64_t count, int64_t longest, double work, void (*body)(const void *, int64_t),
                             const void *context) {
    queue q = {body, context, count, hq_min(pool.threads, count), 0, longest, 0};
    if (pool.run && q.threads > 1 && work >= PARALLEL_WORK) {
        q.shortest = (int64_t)((double)count * PARALLEL_WORK / (4 * work));
        return pool.run(0, q.threads, 1, drain, &q) ? "torch's thread pool failed" : NULL;
    }
    for (int64_t i = 0; i < count; i++) body(context, i);
    return NULL;
}

const char *hq_for_each(hq_pool pool, int64_t count, double work, void (*body)(const void *, int64_t), const void *context) {
    return run_queue(pool, count, count, work, body, context);
}

const char *hq_for_each_in_turn(hq_pool pool, int64_t count, double work, void (*body)(const void *, int64_t), const void *context) {
    return run_queue(pool, count, 1, work, body, context);
}

static void cut_segments(matmul *job, segment *segments) {
    const hq_weight *w = job->w;
    int64_t count = 0, most_steps = 0;
    for (int64_t group = 0; group < job->groups; group++) {
        const int64_t group_end = hq_min((group + 1) * w->group_size, w->in);
        for (int64_t begin = group * w->group_size; begin < group_end; begin += SEGMENT_INPUTS) {
            const int64_t end = hq_min(begin + SEGMENT_INPUTS, group_end);
            const int64_t steps = (job->whole_blocks ? 8 * hq_ceil_div(end, 32) : hq_ceil_div(end, 4)) - begin / 4;
            segments[count++] =
                (segment){(int32_t)begin, (int32_t)end, (int32_t)group, (int32_t)(begin / 4), (int32_t)steps};
            if (steps > most_steps) most_steps = steps;
        }
    }
    job->segments = segments;
    job->segment_count = count;
    job->slot_bytes = (int64_t)sizeof(slot) + 4 * most_steps;
    job->row_bytes = job->call.int8 ? count * job->slot_bytes : 4 * w->in;
    job->code_bits = w->codebook && w->codebook->level_kind == HQ_LEVELS_TABLE ? w->codebook->byte_bits : w->bits;
    if (w->trellis) job->code_bits = w->trellis->byte_bits;
    /* Wider codes fit 16-bit sums too, in segments as much shorter. */
    const int is_short = w->codebook && job->code_bits <= 6 && most_steps << job->code_bits <= 256;
    job->sum_bits = job->code_bits <= 4 || is_short ? 4 : job->code_bits <= 7 ? 7 : 8;
}

typedef struct {
    const hq_isa *isa;
    matmul jobs[HQ_MOST_PRODUCTS];
} linears;

static int64_t tile_pairs(const matmul *job) { return job->call.rows ? hq_ceil_div(job->tiles, 2) : 0; }

/* Each row is one task to round, and some more to go through the adapter's first matrix. */
static int64_t tasks_per_row(const matmul *job) { return 1 + hq_ceil_div(job->call.adapter.rank, RANKS_AT_ONCE); }

static void reduce_row(const hq_isa *isa, const matmul *job, int64_t row, int64_t first) {
    const hq_adapter *adapter = &job->call.adapter;
    const int64_t in = job->w->in, count = hq_min(RANKS_AT_ONCE, adapter->rank - first);
    float *reduced = job->reduced + row * adapter->rank + first;
    isa->vectors->dots(job->call.adapter_x + row * in, adapter->a, first * in, count, in, reduced);
    for (int64_t i = 0; i < count; i++) reduced[i] *= adapter->scale;
}

static void prepare_row(const void *context, int64_t task) {
    const linears *l = context;
    const matmul *job = l->jobs;
    for (; task >= job->call.rows * tasks_per_row(job); job++) task -= job->call.rows * tasks_per_row(job);
    const int64_t row = task / tasks_per_row(job), part = task % tasks_per_row(job);
    if (part)
        reduce_row(l->isa, job, row, (part - 1) * RANKS_AT_ONCE);
    else
        l->isa->products->prepare(job, row);
}

static void add_adapter(const hq_isa *isa, const matmul *job, int64_t pair) {
    const hq_adapter *adapter = &job->call.adapter;
    const int64_t first = 16 * pair, count = hq_min(16, job->w->out - first);
    for (int64_t row = 0; row < job->call.rows; row++) {
        float added[16], *y = (float *)job->call.y + row * job->call.y_width + first;
        isa->vectors->dots(job->reduced + row * adapter->rank, adapter->b, first * adapter->rank, count, adapter->rank, added);
        for (int64_t i = 0; i < count; i++) y[i] += added[i];
    }
}

static void multiply_pair(const void *context, int64_t pair) {
    const linears *l = context;
    const matmul *job = l->jobs;
    for (; pair >= tile_pairs(job); job++) pair -= tile_pairs(job);
    l->isa->products->multiply(job, pair);
    if (job->call.adapter.rank) add_adapter(l->isa, job, pair);
}

/* Returns 0 when out of memory. */
static int begin_job(const hq_isa *isa, matmul *job, const hq_weight *w, const hq_call *call) {
    *job = (matmul){.w = w, .call = *call};
    job->blocks = hq_ceil_div(w->in, 32);
    job->groups = w->groups;
    if (w->codebook && w->codebook->level_kind == HQ_LEVELS_E4M3) job->call.int8 = 0; /* FP8 has no integer form */
    job->tiles = hq_ceil_div(w->out, 8);
    job->whole_blocks = job->groups == 1 || w->group_size % 32 == 0;
    segment *segments = malloc((size_t)(job->groups * hq_ceil_div(w->group_size, SEGMENT_INPUTS)) * sizeof *segments);
    if (!segments) return 0;
    cut_segments(job, segments);
    const int pays_to_pair = job->call.int8 && job->sum_bits == 8 && job->whole_blocks && call->rows >= LEAST_PAIRED_ROWS;
    if ((job->has_paired_slots = isa->products->pairs_slots && pays_to_pair)) job->row_bytes += job->segment_count * PAIRED_SLOT_BYTES;
    const int64_t rows = hq_min(call->rows, SLAB_ROWS), prepared_bytes = rows * job->row_bytes;
    if (!(job->prepared = malloc((size_t)(prepared_bytes + 4 * rows * call->adapter.rank + 1)))) return 0;
    job->reduced = (float *)(job->prepared + prepared_bytes);
    return 1;
}

/* Points a job at the slab of its call that starts at `row`. A call that has ended gets no rows. */
static void take_slab(matmul *job, const hq_call *call, int64_t row) {
    const int64_t size = hq_dtype_size(call->dtype);
    job->call.rows = hq_max(0, hq_min(SLAB_ROWS, call->rows - row));
    if (!job->call.rows) return;
    job->call.x = (const char *)call->x + row * job->w->in * size;
    job->call.y = (char *)call->y + row * call->y_width * size;
    if (call->adapter.rank) job->call.adapter_x = call->adapter_x + row * job->w->in;
}

const char *hq_linears(const hq_isa *isa, hq_pool pool, const hq_weight *const *weights, const hq_call *calls, int count) {
    linears l;
    const char *error = NULL;
    int64_t most_rows = 0;
    l.isa = isa;
    for (int i = 0; i < count; i++) {
        if (!begin_job(isa, l.jobs + i, weights[i], calls + i)) error = "out of memory";
        most_rows = hq_max(most_rows, calls[i].rows);
    }
    for (int64_t row = 0; row < most_rows && !error; row += SLAB_ROWS) {
        int64_t tasks = 0, pairs = 0;
        double preparing = 0, multiplying = 0;
        for (int i = 0; i < count; i++) {
            matmul *job = l.jobs + i;
            take_slab(job, calls + i, row);
            const double values = (double)job->call.rows * (double)job->w->in;
            tasks += job->call.rows * tasks_per_row(job), pairs += tile_pairs(job);
            preparing += values * (VALUE_WORK + ADAPTER_WORK * (double)job->call.adapter.rank);
            multiplying += values * (double)job->w->out;
        }
        error = hq_for_each(pool, tasks, preparing, prepare_row, &l);
        if (!error) error = hq_for_each(pool, pairs, multiplying, multiply_pair, &l);
    }
    for (int i = 0; i < count; i++) free(l.jobs[i].prepared), free((void *)l.jobs[i].segments);
    return error;
}

const char *hq_linear(const hq_isa *isa, hq_pool pool, const hq_weight *w, const hq_call *call) {
    hq_call plain = *call;
    plain.bias_dtype = call->dtype, plain.y_width = w->out;
    return hq_linears(isa, pool, &w, &plain, 1);
}

typedef struct {
    const hq_isa *isa;
    const hq_weight *w;
    const int64_t *index;
    float *dense;
} lookup;

static void lookup_row(const void *context, int64_t i) {
    const lookup *l = context;
    l->isa->products->dense_row(l->w, l->index[i], l->dense + i * l->w->in);
}

const char *hq_rows(const hq_isa *isa, hq_pool pool, const hq_weight *w, const int64_t *index, int64_t count,
                    float *dense) {
    for (int64_t i = 0; i < count; i++)
        if (index[i] < 0 || index[i] >= w->out) return "index out of range";
    const lookup l = {isa, w, index, dense};
    return hq_for_each(pool, count, (double)count * (double)w->in * VALUE_WORK, lookup_row, &l);
}
