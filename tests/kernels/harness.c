/* Runs the kernel with no Python, for other compilers and CPUs. It reads problems from the file named
 * first and writes results to the second; test_toolchains.py has the other half. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

static FILE *input;

static void *next_buffer(void) {
    int64_t size;
    if (fread(&size, 8, 1, input) != 1) exit(0);
    void *buffer = size ? malloc((size_t)size) : NULL;
    if (size && fread(buffer, (size_t)size, 1, input) != 1) exit(2);
    return buffer;
}

/* Reads what `add_codebook` takes, and the codebook's tensors. A uniform weight has none of it. */
static void read_codebook(hq_weight *w) {
    static hq_codebook codebook;
    const int64_t *n = next_buffer();
    if (!n) return;
    codebook = (hq_codebook){.level_kind = n[0], .zero = (int)n[1], .scale_code = n[2], .has_offset = (int)n[3],
                             .has_supers = n[4] >= 0, .super_dtype = n[4] == HQ_F16 ? HQ_F16 : HQ_F32};
    memcpy(codebook.levels, next_buffer(), sizeof codebook.levels);
    memcpy(codebook.scale_levels, next_buffer(), sizeof codebook.scale_levels);
    hq_fit_byte_levels(&codebook);
    w->codebook = &codebook, w->supers = n[5], w->super_span = w->groups / w->supers, w->offset_dtype = w->scale_dtype;
    w->offset = next_buffer(), w->super_scale = next_buffer(), w->super_offset = next_buffer();
    w->scale_shift = next_buffer();
}

/* Reads the levels and the column scales of a weight with trellis codes. Another weight has neither. */
static void read_trellis(hq_weight *w) {
    static hq_trellis trellis;
    const int8_t *levels = next_buffer();
    if (!levels) return;
    hq_fit_trellis(&trellis, w->bits, levels);
    w->trellis = &trellis, w->column_scale = next_buffer();
}

/* Searches for the codes of one sequence of values, and writes them. */
static int write_search(const hq_isa *isa, hq_pool pool, const hq_weight *w, FILE *output) {
    hq_search_job job = {w->trellis, 1, w->in, .codes = malloc(w->in), .levels = malloc(4 * w->in)};
    job.values = next_buffer(), job.importance = next_buffer();
    return !hq_search(isa, pool, &job) && fwrite(job.codes, w->in, 1, output);
}

int main(int count, char **paths) {
    if (count != 3 || !(input = fopen(paths[1], "rb"))) return 2;
    FILE *output = fopen(paths[2], "wb");
    const hq_isa *isa = hq_isa_at(0);
    const hq_pool pool = {NULL, 1};
    puts(hq_isa_name(isa));
    if (!hq_agrees_with_portable(isa)) return 1; /* which covers attention and the activations */
    for (;;) {
        const int64_t *n = next_buffer();
        hq_weight w = {.out = n[0], .in = n[1], .bits = (int)n[2], .group_size = n[3], .scale_dtype = n[4], .gain = 1};
        w.groups = hq_ceil_div(w.in, w.group_size);
        hq_call call = {.rows = n[5], .dtype = n[6], .int8 = (int)n[7]};
        uint32_t *stream = next_buffer(), *tiles = malloc(hq_ceil_div(w.out, 8) * hq_ceil_div(w.in, 32) * 32 * w.bits);
        w.codes = (uint8_t *)tiles;
        w.scale = next_buffer(), w.zero_point = next_buffer(), w.input_scale = next_buffer();
        call.x = next_buffer(), call.bias = next_buffer();
        read_codebook(&w), read_trellis(&w);
        const size_t size = call.rows * w.out * hq_dtype_size(call.dtype);
        const int64_t last_row = w.out - 1;
        float *dense = malloc(4 * w.in);
        call.y = malloc(size);
        if (hq_repack(pool, w.out, w.in, w.bits, w.trellis != NULL, stream, tiles, 1) || hq_linear(isa, pool, &w, &call) ||
            hq_rows(isa, pool, &w, &last_row, 1, dense))
            return 1;
        fwrite(call.y, size, 1, output);
        fwrite(dense, 4, w.in, output);
        if (w.trellis && !write_search(isa, pool, &w, output)) return 1;
    }
}
