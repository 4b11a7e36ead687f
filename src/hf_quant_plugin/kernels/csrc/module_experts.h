/* The binding for a stack of experts: one weight whose rows are `height` for each expert. Part of module.c. */

static const void *advanced(const void *data, int64_t bytes) { return data ? (const char *)data + bytes : NULL; }

static hq_weight one_expert(const hq_weight *stack, int64_t height, int64_t expert) {
    const int64_t scales = expert * height * hq_ceil_div(stack->in, stack->group_size);
    hq_weight w = *stack;
    w.out = height;
    w.codes = advanced(w.codes, expert * tile_bytes(&w));
    w.scale = advanced(w.scale, scales * hq_dtype_size(w.scale_dtype));
    w.zero_point = advanced(w.zero_point, scales);
    w.float_zero = advanced(w.float_zero, scales * hq_dtype_size(w.zero_dtype));
    w.input_scale = advanced(w.input_scale, expert * 4 * w.in);
    return w;
}

/* Neighbouring rows that chose one expert are one product, and products of as many rows share a round. */
static const char *run_experts(const hq_isa *isa, hq_pool pool, const hq_weight *stack, const int64_t *index,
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

/* (weight arguments with no input_scale, height, input_scale [experts][in], index, x, y, rows, dtype, int8) */
static PyObject *experts(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    const char *error;
    hq_pool pool;
    hq_weight w;
    int64_t height, rows, dtype, int8;
    void *input_scale, *index, *x, *y;
    (void)module;
    if (!has_arguments(count, WEIGHT_ARGUMENTS + 8) || !read_weight(args, &isa, &pool, &w)) return NULL;
    args += WEIGHT_ARGUMENTS;
    if (!read_int(args[0], "height", 8, w.out, &height) || !read_int(args[5], "rows", 0, MAX_SIZE, &rows) ||
        !read_int(args[6], "dtype", HQ_F32, HQ_BF16, &dtype) || !read_int(args[7], "int8", 0, 1, &int8))
        return NULL;
    if (height % 8 || w.out % height) return finish("experts must be whole tiles");
    const int64_t size = hq_dtype_size((hq_dtype)dtype);
    if (!read_optional(args[1], "input_scale", w.out / height * 4 * w.in, 4, &input_scale) ||
        !read_tensor(args[2], "index", 8 * rows, 8, &index) || !read_tensor(args[3], "x", rows * w.in * size, size, &x) ||
        !read_tensor(args[4], "y", rows * height * size, size, &y))
        return NULL;
    w.input_scale = input_scale;
    const hq_call call = {.rows = rows, .dtype = (hq_dtype)dtype, .x = x, .y = y, .int8 = (int)int8, .y_width = height};
    Py_BEGIN_ALLOW_THREADS
    error = run_experts(isa, pool, &w, index, &call);
    Py_END_ALLOW_THREADS
    return finish(error);
}
