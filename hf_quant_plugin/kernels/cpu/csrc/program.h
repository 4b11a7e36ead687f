/* A program is a list of steps, each half of a transformer block. Values within a step stay in fp32. */
#ifndef HQ_PROGRAM_H
#define HQ_PROGRAM_H

#include "attention.h"
#include "fused.h"

typedef struct {
    hq_weight w;
    hq_floats bias;
    const int32_t *order; /* the input that each column reads, or NULL */
    int int8;
    hq_adapter adapter;
    hq_floats dense; /* the weight of a layer that was left dense; `w` then has only its sizes */
} hq_layer;

/* Layers with one input. Their outputs lie side by side, `out` in all. */
#define HQ_MOST_LAYERS 3
typedef struct {
    hq_layer layer[HQ_MOST_LAYERS];
    int count;
    int64_t in, out;
} hq_layers;

/* Cross attention projects only queries in each step. Its keys and values come from a step of their own. */
typedef enum { HQ_QKV, HQ_QUERIES, HQ_KEYS_AND_VALUES } hq_projection;

/* Queries and keys are normed, and then their first `rotary_dim` values are rotated. */
typedef struct {
    hq_projection projection;
    int64_t heads, key_heads, width, rotary_dim;
    hq_rotary rotary;
    hq_norm query_norm, key_norm;
    hq_scores scores;
} hq_attention;

/* Scores each expert as softmax or sigmoid of x @ weight' + bias, and chooses those with the highest score plus
 * `choice_bias`. With several groups of experts, it chooses only within the `chosen_groups` whose two best add up
 * to most. The routing weights are the chosen scores, divided by their sum if `normalises`, times `factor`. */
typedef struct {
    int64_t experts, chosen, groups, chosen_groups;
    hq_floats weight, bias, choice_bias;
    int is_sigmoid, normalises;
    float factor;
} hq_router;

/* Any shared expert is the step's own MLP. It is multiplied by sigmoid(x @ shared_gate) if there is such a gate. */
typedef struct {
    hq_router router;
    hq_expert_stacks stacks;
    hq_floats shared_gate;
} hq_routed_experts;

typedef enum { HQ_MLP, HQ_ATTENTION, HQ_MIXTURE } hq_step_kind;

/* y = post(x + factor * after(f(before(x)))), or only f(x) if it does not add its input.
 * An MLP is last(activation(gate) * up), where `first` gives gate and up, or only gate.
 * Attention's `first` gives its projections, and `last` is its output layer. */
typedef struct {
    hq_step_kind kind;
    int64_t in, out;
    hq_norm before, after, post;
    float factor;
    int adds_input, ends_block;
    hq_layers first, last;
    hq_activation activation;
    hq_attention attention;
    hq_routed_experts mixture;
} hq_step;

/* What one attention step is given in one run. The step writes its own keys and values over the last of `kv`.
 * With no `kv`, it keeps them in scratch memory. */
typedef struct {
    hq_floats cos, sin; /* [batch or 1][tokens][rotary_dim] */
    int64_t table_batch;
    hq_mask mask, bias;
    hq_kv kv;
} hq_attention_inputs;

/* A program of one attention step can be run in parts, so that the caller can update a cache of its own between. */
typedef enum {
    HQ_WHOLE,
    HQ_PROJECT,     /* only writes `query`, and the keys and values */
    HQ_FROM_QUERY,  /* attends with `query`, and finishes */
    HQ_FROM_RESULT, /* takes `query` as the result of attention, and finishes */
} hq_phase;

typedef struct {
    const hq_step *steps;
    int64_t count, batch, tokens;
    const hq_attention_inputs *inputs; /* for each step */
    hq_floats x, y;                    /* [batch][tokens][in], and the same for each block's output in turn */
    hq_phase phase;
    float *query;   /* [batch][tokens][heads][width], for a run in parts */
    float *scratch; /* as many floats as hq_scratch_floats asks for */
} hq_run_job;

int64_t hq_scratch_floats(const hq_run_job *job);
const char *hq_run(const hq_isa *isa, hq_pool pool, const hq_run_job *job);

/* Writes one token's experts and routing weights. `scratch` has room for three floats for each expert. */
void hq_route(const hq_isa *isa, const hq_router *router, const float *x, int64_t in, float *scratch, int64_t *index,
              float *routing_weights);

#endif
