/* Chooses a token's experts, by the formulas of hq_router. */
#include <math.h>

#include "internal.h"
#include "program.h"

/* Returns the place of the highest value, and takes it out of the running. A NaN is highest, as in torch.topk. */
static int64_t take_best(float *values, int64_t count) {
    int64_t best = 0;
    for (int64_t i = 1; i < count && !isnan(values[best]); i++)
        if (!(values[i] <= values[best])) best = i;
    values[best] = -INFINITY;
    return best;
}

static void to_scores(const hq_router *router, float *values) {
    float top = -INFINITY, sum = 0;
    if (router->is_sigmoid) {
        for (int64_t i = 0; i < router->experts; i++) values[i] = 1 / (1 + expf(-values[i]));
        return;
    }
    for (int64_t i = 0; i < router->experts; i++) top = values[i] > top ? values[i] : top;
    for (int64_t i = 0; i < router->experts; i++) sum += values[i] = expf(values[i] - top);
    for (int64_t i = 0; i < router->experts; i++) values[i] /= sum;
}

static float sum_of_best_two(const float *values, int64_t count) {
    float best = -INFINITY, second = -INFINITY;
    for (int64_t i = 0; i < count; i++) second = fmaxf(second, fminf(best, values[i])), best = fmaxf(best, values[i]);
    return best + second;
}

static void rule_out_groups(const hq_router *router, float *ranks, float *group_ranks) {
    const int64_t size = router->experts / router->groups;
    for (int64_t group = 0; group < router->groups; group++) group_ranks[group] = sum_of_best_two(ranks + group * size, size);
    for (int64_t i = 0; i < router->chosen_groups; i++) take_best(group_ranks, router->groups);
    for (int64_t i = 0; i < router->experts; i++)
        if (group_ranks[i / size] != -INFINITY) ranks[i] = -INFINITY;
}

void hq_route(const hq_isa *isa, const hq_router *router, const float *x, int64_t in, float *scratch, int64_t *index,
              float *routing_weights) {
    const int64_t experts = router->experts;
    float *scores = scratch, *ranks = scores + experts, *spare = ranks + experts, sum = 0;
    isa->vectors->dots(x, router->weight, 0, experts, in, scores);
    if (router->bias.data) {
        isa->vectors->read(router->bias, 0, experts, spare);
        isa->vectors->add_scaled(scores, spare, 1, experts);
    }
    to_scores(router, scores);
    memcpy(ranks, scores, 4 * (size_t)experts);
    if (router->choice_bias.data) {
        isa->vectors->read(router->choice_bias, 0, experts, spare);
        isa->vectors->add_scaled(ranks, spare, 1, experts);
    }
    if (router->chosen_groups < router->groups) rule_out_groups(router, ranks, spare);
    for (int64_t i = 0; i < router->chosen; i++) sum += routing_weights[i] = scores[index[i] = take_best(ranks, experts)];
    const float factor = router->normalises ? router->factor / (sum + 1e-20f) : router->factor;
    for (int64_t i = 0; i < router->chosen; i++) routing_weights[i] *= factor;
}
