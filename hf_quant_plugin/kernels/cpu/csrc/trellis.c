/* Prepares a trellis's tables, and spreads its search over the pool. */
#include <math.h>
#include <stdlib.h>

#include "internal.h"

/* Searching for one code costs about this many multiply-adds. */
#define SEARCH_WORK 256.0

void hq_fit_trellis(hq_trellis *trellis, int bits, const int8_t *levels) {
    const int count = 2 << bits;
    trellis->byte_bits = bits <= 4 ? 7 : 8;
    for (int i = 0; i < 4 * 32; i++) /* a narrow code leaves bits of the nibble undefined, so its levels repeat */
        trellis->byte_levels[i / 32][i % 32] = (uint8_t)(levels[(i / 32 * 16 + i % 16) % count] + (1 << (trellis->byte_bits - 1)));
    for (int cell = 0; cell < HQ_CELLS; cell++) {
        const float value = ((float)(cell - HQ_CELLS / 2) + 0.5f) / 2;
        for (int subset = 0; subset < 4; subset++) {
            int best = subset;
            for (int i = subset; i < count; i += 4)
                if (fabsf(value - levels[i]) < fabsf(value - levels[best])) best = i;
            trellis->nearest_index[cell][subset] = (uint8_t)best;
            trellis->nearest_level[cell][subset] = trellis->nearest_level[cell][subset + 4] = levels[best];
        }
    }
}

typedef struct {
    const hq_isa *isa;
    const hq_search_job *job;
    uint64_t *decisions; /* [parts][length] */
    int64_t parts;
} search;

static void search_part(const void *context, int64_t part) {
    const search *s = context;
    for (int64_t sequence = part; sequence < s->job->sequences; sequence += s->parts)
        s->isa->products->search(s->job, sequence, s->decisions + part * s->job->length);
}

const char *hq_search(const hq_isa *isa, hq_pool pool, const hq_search_job *job) {
    const int64_t parts = hq_min(job->sequences, 4 * pool.threads);
    const search s = {isa, job, malloc((size_t)(parts * job->length) * sizeof(uint64_t)), parts};
    if (!s.decisions) return "out of memory";
    const char *error = hq_for_each(pool, parts, (double)job->sequences * (double)job->length * SEARCH_WORK, search_part, &s);
    free(s.decisions);
    return error;
}
