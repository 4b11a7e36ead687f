/* The Viterbi search for trellis codes, compiled once for each instruction set after routines.h.
 *
 * A state is the last six path bits, newest lowest. States s and s + 32 both lead to 2s and 2s + 1, and those four
 * branches use two subsets of the levels. The including file also defines:
 *
 *   floats_min
 *   floats_less   sets bit i of its result if a[i] < b[i]
 *   floats_take   picks floats by eight indices below 4; both halves of the floats, and of the indices, are equal
 *   floats_zip    alternates the floats of two vectors, from their first or second half */

/* The cost of a state that no path has reached yet. */
#define UNREACHED 1e30f
/* Costs are lowered this often, so that a long sequence loses no precision. */
#define STEPS_BETWEEN_LOWERING 64

/* Levels are whole numbers, so within half a unit the nearest ones are the same. A NaN gets the first cell. */
HQ_INLINE int cell_of(float value) {
    const float place = 2.0f * value + HQ_CELLS / 2, above = place > 0.0f ? place : 0.0f;
    return (int)(above < HQ_CELLS - 1 ? above : HQ_CELLS - 1);
}

/* Extends the best path to each state by one value, whose `errors` are by subset.
 * Bit 32b + s of the result is set if state 2s + b came from s + 32. */
HQ_INLINE uint64_t extend_paths(floats *costs, floats errors) {
    /* The subset of the branch from s to 2s, for eight states. Bit 3 of s flips its low bit. */
    static const int32_t subsets[4][8] = {
        {0, 2, 1, 3, 0, 2, 1, 3}, {1, 3, 0, 2, 1, 3, 0, 2}, {2, 0, 3, 1, 2, 0, 3, 1}, {3, 1, 2, 0, 3, 1, 2, 0}};
    floats next[8];
    uint64_t decisions = 0;
    HQ_UNROLL
    for (int v = 0; v < 4; v++) {
        const floats same = floats_take(errors, subsets[v % 2]), other = floats_take(errors, subsets[v % 2 + 2]);
        const floats even[2] = {floats_add(costs[v], same), floats_add(costs[v + 4], other)};
        const floats odd[2] = {floats_add(costs[v], other), floats_add(costs[v + 4], same)};
        decisions |= floats_less(even[1], even[0]) << 8 * v | floats_less(odd[1], odd[0]) << (32 + 8 * v);
        const floats best_even = floats_min(even[1], even[0]), best_odd = floats_min(odd[1], odd[0]);
        next[2 * v] = floats_zip(best_even, best_odd, 0), next[2 * v + 1] = floats_zip(best_even, best_odd, 1);
    }
    HQ_UNROLL
    for (int v = 0; v < 8; v++) costs[v] = next[v];
    return decisions;
}

/* Returns the cheapest last state, and leaves the way back from it in `decisions`. */
static uint32_t find_paths(const hq_search_job *job, const float *values, uint64_t *decisions) {
    float table[64];
    for (int state = 0; state < 64; state++) table[state] = state ? UNREACHED : 0.0f;
    for (int64_t begin = 0; begin < job->length; begin += STEPS_BETWEEN_LOWERING) {
        const int64_t end = hq_min(begin + STEPS_BETWEEN_LOWERING, job->length);
        floats costs[8];
        HQ_UNROLL
        for (int v = 0; v < 8; v++) costs[v] = floats_sub(floats_load(table + 8 * v), floats_all(table[0]));
        for (int64_t i = begin; i < end; i++) {
            const floats gaps = floats_sub(floats_load(job->trellis->nearest_level[cell_of(values[i])]), floats_all(values[i]));
            decisions[i] = extend_paths(costs, floats_mul(floats_mul(gaps, gaps), floats_all(job->importance[i])));
        }
        HQ_UNROLL
        for (int v = 0; v < 8; v++) floats_store(table + 8 * v, costs[v]);
    }
    uint32_t best = 0;
    for (uint32_t state = 1; state < 64; state++)
        if (table[state] < table[best]) best = state;
    return best;
}

static void search(const hq_search_job *job, int64_t sequence, uint64_t *decisions) {
    const float *values = job->values + sequence * job->length;
    uint8_t *codes = job->codes + sequence * job->length;
    float *levels = job->levels + sequence * job->length;
    uint32_t state = find_paths(job, values, decisions);
    for (int64_t i = job->length; i--;) {
        const uint32_t window = state | (uint32_t)(decisions[i] >> (32 * (state & 1) + state / 2) & 1) << 6;
        const uint32_t subset = 2 * ((window ^ window >> 1 ^ window >> 6) & 1) + ((window >> 2 ^ window >> 4) & 1);
        const int cell = cell_of(values[i]);
        codes[i] = (uint8_t)(job->trellis->nearest_index[cell][subset] / 4 * 2 + (window & 1));
        levels[i] = job->trellis->nearest_level[cell][subset];
        state = window / 2;
    }
}
