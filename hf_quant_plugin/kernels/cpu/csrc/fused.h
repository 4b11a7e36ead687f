/* The parts of a transformer block, each in one call. Values between the steps stay in fp32. */
#ifndef HQ_FUSED_H
#define HQ_FUSED_H

#include "kernel.h"

typedef struct {
    void *data; /* NULL when absent */
    hq_dtype dtype;
} hq_floats;

typedef struct {
    hq_weight w;
    hq_floats bias;
    const int32_t *order; /* the input that each column reads, or NULL */
    int int8;
} hq_layer;

/* Layers with one input. Their outputs lie side by side, `out` in all. */
typedef struct {
    hq_layer layer[HQ_MOST_LAYERS];
    int count;
    int64_t out;
} hq_layers;

/* On each run of `width` values; a width of 0 is no norm. The weight is `offset + weight`. */
typedef struct {
    int64_t width;
    hq_floats weight, bias;
    float eps, offset;
    int centre;
} hq_norm;

typedef enum { HQ_SILU, HQ_GELU_TANH, HQ_GELU, HQ_RELU, HQ_RELU2 } hq_activation;
typedef enum { HQ_HALVES, HQ_PAIRS, HQ_PAIRS_FROM_FIRST_HALF } hq_rotary;

/* y = residual + factor * after(last(activation(gate) * up)), where `first` gives gate and up, or only gate,
 * from before(x). With no first layers, x goes straight to `last`. */
typedef struct {
    int64_t rows;
    hq_floats x, residual, y;
    hq_norm before, after;
    hq_layers first, last;
    hq_activation activation;
    float factor;
} hq_branch_job;

/* Projects before(x), [batch][tokens][in], to q, k and v, each [batch][heads][tokens][width]. q and k are
 * normed, and their first `turned` values rotated by tables of [batch or 1][tokens][turned]. */
typedef struct {
    int64_t batch, tokens, heads, key_heads, width, turned, table_batch;
    hq_floats x, cos, sin, query, key, value;
    hq_norm before, query_norm, key_norm;
    hq_layers layers;
    hq_rotary rotary;
} hq_heads_job;

/* y, [batch][tokens][heads][width], = softmax(cap * tanh(scale * q k' / cap) + mask) v. A cap of 0 is none.
 * The mask is [mask_batch][mask_heads][tokens][mask_keys], of floats or of booleans. */
typedef struct {
    int64_t batch, tokens, heads, key_heads, width, keys, mask_batch, mask_heads, mask_keys;
    const float *query;
    hq_floats key, value, mask;
    int mask_is_bool, is_causal;
    float scale, cap, *y;
    float if_no_key; /* the result for a query that sees no key: 0 as in SDPA, or NaN as in a plain softmax */
} hq_attend_job;

/* y = x @ weight' + bias, for a dense weight of [out][in]. */
typedef struct {
    int64_t rows, out, in;
    const float *x;
    hq_floats weight, bias, y;
} hq_dense_job;

/* y = norm(x), for rows as wide as the norm. */
typedef struct {
    int64_t rows;
    hq_floats x, y;
    hq_norm norm;
} hq_norm_job;

/* For each token, y = the sum over its chosen experts of share * last(activation(gate) * up), where `first` gives
 * gate and up, or only gate. */
typedef struct {
    hq_weight first, last;
    int64_t first_height, last_height, tokens, chosen, activation, int8;
    void *index;
    hq_floats shares, x, y;
} hq_mixture_job;

/* Each returns NULL, or what went wrong. */
const char *hq_branch(const hq_isa *isa, hq_pool pool, const hq_branch_job *job);
const char *hq_heads(const hq_isa *isa, hq_pool pool, const hq_heads_job *job);
const char *hq_attend(const hq_isa *isa, hq_pool pool, const hq_attend_job *job);
const char *hq_dense(const hq_isa *isa, hq_pool pool, const hq_dense_job *job);
const char *hq_normed(const hq_isa *isa, hq_pool pool, const hq_norm_job *job);
const char *hq_mixture(const hq_isa *isa, hq_pool pool, const hq_mixture_job *job);
/* Row i of the call's x meets expert index[i], which is `all->y_width` rows of the stack. */
const char *hq_experts(const hq_isa *isa, hq_pool pool, const hq_weight *stack, const int64_t *index, const hq_call *all);

#endif
