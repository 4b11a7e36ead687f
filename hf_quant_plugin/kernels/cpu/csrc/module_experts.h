/* The binding of experts.c, as part of module.c. */

/* A stack is two arguments: (weight, the outputs of one expert) */
static int read_stack(PyObject *const *args, hq_weight *w, int64_t *height) {
    return read_int(args[1], "height", 8, MAX_SIZE, height) && read_weight(args[0], *height, w);
}

/* (isa, threads, stack, index, x, y, rows, dtype, int8) */
static PyObject *experts(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    const char *error;
    hq_pool pool;
    hq_weight w;
    int64_t height, rows, dtype, int8;
    void *index, *x, *y;
    (void)module;
    if (!has_arguments(count, 10) || !read_context(args, &isa, &pool) || !read_stack(args + 2, &w, &height)) return NULL;
    args += 4;
    if (!read_int(args[3], "rows", 0, MAX_SIZE, &rows) || !read_int(args[4], "dtype", HQ_F32, HQ_BF16, &dtype) ||
        !read_int(args[5], "int8", 0, 1, &int8))
        return NULL;
    const int64_t size = hq_dtype_size((hq_dtype)dtype);
    if (!read_tensor(args[0], "index", 8 * rows, 8, &index) || !read_tensor(args[1], "x", rows * w.in * size, size, &x) ||
        !read_tensor(args[2], "y", rows * height * size, size, &y))
        return NULL;
    const hq_call call = {.rows = rows, .dtype = (hq_dtype)dtype, .x = x, .y = y, .int8 = (int)int8, .y_width = height};
    Py_BEGIN_ALLOW_THREADS
    error = hq_experts(isa, pool, &w, index, &call);
    Py_END_ALLOW_THREADS
    return finish(error);
}

/* (isa, threads, stacks, tokens, chosen, index, routing weights, x, y) */
static PyObject *mixture(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    hq_pool pool;
    hq_expert_stacks stacks;
    hq_mixture_job job = {.stacks = &stacks};
    PyObject *result = NULL;
    void *index;
    float *routing_weights, *x;
    watchlist w = {NULL, 0, 0};
    (void)module;
    if (has_arguments(count, 9) && read_context(args, &isa, &pool) && read_stacks(&w, args[2], &stacks) &&
        read_int(args[3], "tokens", 0, MAX_SIZE, &job.tokens) && read_int(args[4], "chosen", 1, 1 << 16, &job.chosen) &&
        read_tensor(args[5], "index", 8 * job.tokens * job.chosen, 8, &index) &&
        read_fp32(args[6], "routing weights", job.tokens * job.chosen, &routing_weights) &&
        read_fp32(args[7], "x", job.tokens * stacks.first.in, &x) &&
        read_fp32(args[8], "y", job.tokens * stacks.last_height, &job.y)) {
        job.index = index, job.routing_weights = routing_weights, job.x = x;
        RUN(hq_mixture)
        result = finish(error);
    }
    clear_watchlist(&w);
    return result;
}
