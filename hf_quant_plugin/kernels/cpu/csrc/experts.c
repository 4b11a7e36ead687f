/* Products with a stack of experts: one weight whose rows are `height` for each expert. */
#include <stdlib.h>

#include "internal.h"

static const void *advanced(const void *data, int64_t bytes) { return data ? (const char *)data + bytes : NULL; }

static hq_weight one_expert(const hq_weight *stack, int64_t height, int64_t expert) {
    const int64_t scales = expert * height * stack->groups;
    const int has_floats = !stack->codebook || stack->codebook->scale_code == HQ_SCALE_FLOAT;
    hq_weight w = *stack;
    w.out = height;
    w.codes = advanced(w.codes, expert * height / 8 * hq_ceil_div(w.in, 32) * 32 * w.bits);
    w.scale = advanced(w.scale, scales * (has_floats ? hq_dtype_size(w.scale_dtype) : 1));
    w.zero_point = advanced(w.zero_point, scales);
    w.float_zero = advanced(w.float_zero, scales * hq_dtype_size(w.zero_dtype));
    w.input_scale = advanced(w.input_scale, expert * 4 * w.in);
    w.column_scale = advanced(w.column_scale, expert * 4 * w.in);
    if (w.codebook) {
        const int64_t super_bytes = expert * height * w.supers * hq_dtype_size(w.codebook->super_dtype);
        w.offset = advanced(w.offset, scales * (has_floats ? hq_dtype_size(w.offset_dtype) : 1));
        w.super_scale = advanced(w.super_scale, super_bytes), w.super_offset = advanced(w.super_offset, super_bytes);
        w.scale_shift = advanced(w.scale_shift, expert * height * 4);
    }
    return w;
}

/* Neighbouring rows that chose one expert are one product, and products of as many rows share a round. */
const char *hq_experts(const hq_isa *isa, hq_pool pool, const hq_weight *stack, const int64_t *index,
                       const hq_call *all) {
    const int64_t size = hq_dtype_size(all->dtype), height = all->y_width;
    hq_weight weights[HQ_MOST_LAYERS];
    const hq_weight *pointers[HQ_MOST_LAYERS];
    hq_call calls[HQ_MOST_LAYERS];
    int count = 0;
    for (int64_t row = 0, end = 0; row < all->rows; row = end) {
        const int64_t expert = index[row];
        if (expert < 0 || expert >= stack->out / height) return "an index names no expert";
        for (end = row + 1; end < all->rows && index[end] == expert;) end++;
        if (count == HQ_MOST_LAYERS || (count && calls[0].rows != end - row)) {
            const char *error = hq_linears(isa, pool, pointers, calls, count);
            if (error) return error;
            count = 0;
        }
        weights[count] = one_expert(stack, height, expert), pointers[count] = weights + count;
        calls[count] = *all;
        calls[count].rows = end - row;
        calls[count].x = advanced(all->x, row * stack->in * size);
        calls[count++].y = (char *)all->y + row * height * size;
    }
    return count ? hq_linears(isa, pool, pointers, calls, count) : NULL;
}

const char *hq_mixture(const hq_isa *isa, hq_pool pool, const hq_mixture_job *job) {
    const int64_t rows = job->chosen, in = job->first.in, both = job->first_height, width = job->last.in, out = job->last_height;
    float *x = malloc(4 * (size_t)(rows * (in + both + width + out + 1)));
    if (!x) return "out of memory";
    float *projected = x + rows * in, *inner = projected + rows * both, *y = inner + rows * width, *shares = y + rows * out;
    const hq_call first = {.rows = rows, .dtype = HQ_F32, .x = x, .y = projected, .int8 = (int)job->int8, .y_width = both};
    const hq_call last = {.rows = rows, .dtype = HQ_F32, .x = inner, .y = y, .int8 = (int)job->int8, .y_width = out};
    const char *error = NULL;
    for (int64_t token = 0; token < job->tokens; token++) {
        const int64_t *index = (const int64_t *)job->index + token * rows;
        for (int64_t row = 0; row < rows; row++) isa->vector.read(job->x, token * in, in, x + row * in);
        if ((error = hq_experts(isa, pool, &job->first, index, &first))) break;
        for (int64_t row = 0; row < rows; row++) {
            const float *gate = projected + row * both;
            isa->vector.activate((hq_activation)job->activation, gate, both > width ? gate + width : NULL, width, inner + row * width);
        }
        if ((error = hq_experts(isa, pool, &job->last, index, &last))) break;
        isa->vector.read(job->shares, token * rows, rows, shares);
        for (int64_t i = 0; i < out; i++) y[i] *= shares[0];
        for (int64_t row = 1; row < rows; row++)
            for (int64_t i = 0; i < out; i++) y[i] += shares[row] * y[row * out + i];
        isa->vector.write(y, out, job->y, token * out);
    }
    free(x);
    return error;
}
