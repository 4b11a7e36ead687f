/* Attention over keys and values that are read where they lie. */
#ifndef HQ_ATTENTION_H
#define HQ_ATTENTION_H

#include "kernel.h"

/* How one key or value is held. The first three are the dtypes.
 *
 * A packed row holds the Hadamard rotation of its values: codes for a multiple of 16 values, and then a bf16 scale.
 * At 8 bits a code is a signed byte. At 4 bits it stands for code - 7.5, and each 8 bytes have 8 codes in their low
 * halves and the next 8 in their high halves. */
typedef enum { HQ_ROW_F32, HQ_ROW_F16, HQ_ROW_BF16, HQ_ROW_INT8, HQ_ROW_INT4 } hq_row_format;

HQ_INLINE int hq_is_packed(hq_row_format format) { return format >= HQ_ROW_INT8; }
HQ_INLINE int64_t hq_row_bytes(hq_row_format format, int64_t width) {
    if (!hq_is_packed(format)) return width * hq_dtype_size((hq_dtype)format);
    return hq_ceil_div(width, 16) * (format == HQ_ROW_INT8 ? 16 : 8) + 2;
}

/* Keys and values, each as [batch][key_heads][capacity] rows, of which `count` are in use from the given ones on. */
typedef struct {
    char *keys, *values;
    hq_row_format format;
    int64_t capacity, count;
} hq_kv;

/* Floats to add to the scores, or booleans that say which keys are seen. A stride of 0 repeats the values. */
typedef struct {
    hq_floats values;
    int is_bool;
    int64_t sample_stride, head_stride, token_stride;
} hq_mask;

/* softmax(cap * tanh(scale * q k' / cap) + bias + mask). A cap of 0 is none. */
typedef struct {
    float scale, cap;
    float if_no_key; /* the result for a query that sees no key: 0 as in SDPA, or NaN as in a plain softmax */
    int is_causal;   /* query i sees keys 0 to i */
} hq_scores;

/* Replaces each query, of [batch][tokens][heads][width], with its weighted sum of the values. */
typedef struct {
    int64_t batch, tokens, heads, key_heads, width;
    float *query;
    hq_kv kv;
    hq_mask mask, bias;
    hq_scores scores;
} hq_attend_job;

const char *hq_attend(const hq_isa *isa, hq_pool pool, const hq_attend_job *job);

/* The rest is for attend.c and the instruction sets. */

/* Some of the queries that share one head of keys. Those are numbered token by token, and then head by head. */
typedef struct {
    int64_t sample, key_head, first, count;
} query_set;

#define CHUNK_KEYS 512   /* the most keys that `attend_to_chunk` takes */
#define CHUNK_QUERIES 4  /* and the most queries */
#define TILED_QUERIES 128 /* the most that `attend_in_tiles` takes */
/* A mask this low leaves nothing of the score that it is added to. */
#define HIDDEN (-1e30f)

/* For each query, `attend_to_chunk` gives the weighted values, then the highest score and the sum of the weights. */
HQ_INLINE int64_t partial_floats(const hq_attend_job *job) { return job->width + 2; }

HQ_INLINE int64_t group_size(const hq_attend_job *job) { return job->heads / job->key_heads; }
HQ_INLINE int64_t token_of(const hq_attend_job *job, const query_set *set, int64_t i) { return (set->first + i) / group_size(job); }
HQ_INLINE int64_t head_of(const hq_attend_job *job, const query_set *set, int64_t i) {
    return set->key_head * group_size(job) + (set->first + i) % group_size(job);
}
HQ_INLINE float *query_of(const hq_attend_job *job, const query_set *set, int64_t i) {
    return job->query + ((set->sample * job->tokens + token_of(job, set, i)) * job->heads + head_of(job, set, i)) * job->width;
}
/* Where a head's rows start among the keys, or among the values. */
HQ_INLINE int64_t head_offset(const hq_attend_job *job, int64_t sample, int64_t key_head) {
    return (sample * job->key_heads + key_head) * job->kv.capacity * hq_row_bytes(job->kv.format, job->width);
}

#endif
