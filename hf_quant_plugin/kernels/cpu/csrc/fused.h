/* The small operations of a transformer, which the steps of program.h are made of. */
#ifndef HQ_FUSED_H
#define HQ_FUSED_H

#include "kernel.h"

/* On each run of `width` values; a width of 0 is no norm. The weight is `offset + weight`. */
typedef struct {
    int64_t width;
    hq_floats weight, bias;
    float eps, offset;
    int centre;
} hq_norm;

typedef enum { HQ_SILU, HQ_GELU_TANH, HQ_GELU, HQ_RELU, HQ_RELU2, HQ_QUICK_GELU } hq_activation;
typedef enum { HQ_HALVES, HQ_PAIRS, HQ_PAIRS_FROM_FIRST_HALF } hq_rotary;

/* y = x @ weight' + bias, for a dense weight of [out][in]. */
typedef struct {
    int64_t rows, out, in;
    const float *x;
    hq_floats weight, bias, y;
    int64_t y_width; /* of which the first `out` are written */
} hq_dense_job;

/* y = norm(x), for rows as wide as the norm. */
typedef struct {
    int64_t rows;
    hq_floats x, y;
    hq_norm norm;
} hq_norm_job;

/* Two stacks, whose rows are `height` for each expert. An expert computes last(activation(gate) * up), where
 * `first` gives gate and up, or only gate. */
typedef struct {
    hq_weight first, last;
    int64_t first_height, last_height;
    hq_activation activation;
    int int8;
} hq_expert_stacks;

/* For each token, y = the sum of its chosen experts, each times its routing weight. */
typedef struct {
    const hq_expert_stacks *stacks;
    int64_t tokens, chosen;
    const int64_t *index;         /* [tokens][chosen] */
    const float *routing_weights; /* [tokens][chosen] */
    const float *x;
    float *y;
} hq_mixture_job;

/* Each returns NULL, or what went wrong. */
const char *hq_dense(const hq_isa *isa, hq_pool pool, const hq_dense_job *job);
const char *hq_normed(const hq_isa *isa, hq_pool pool, const hq_norm_job *job);
const char *hq_mixture(const hq_isa *isa, hq_pool pool, const hq_mixture_job *job);
/* Row i of the call's x meets expert index[i], which is `all->y_width` rows of the stack. */
const char *hq_experts(const hq_isa *isa, hq_pool pool, const hq_weight *stack, const int64_t *index, const hq_call *all);

#endif
