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

/* (isa, threads, first stack, last stack, activation, int8, tokens, chosen, index, shares, x, y) */
static PyObject *mixture(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    hq_pool pool;
    hq_mixture_job job;
    (void)module;
    if (!has_arguments(count, 14) || !read_context(args, &isa, &pool) ||
        !read_stack(args + 2, &job.first, &job.first_height) || !read_stack(args + 4, &job.last, &job.last_height) ||
        !require(job.first_height == job.last.in || job.first_height == 2 * job.last.in, "the stacks do not chain"))
        return NULL;
    args += 6;
    if (!read_int(args[0], "activation", HQ_SILU, HQ_RELU2, &job.activation) || !read_int(args[1], "int8", 0, 1, &job.int8) ||
        !read_int(args[2], "tokens", 0, MAX_SIZE, &job.tokens) || !read_int(args[3], "chosen", 1, 1 << 16, &job.chosen) ||
        !read_tensor(args[4], "index", 8 * job.tokens * job.chosen, 8, &job.index) ||
        !read_floats(args[5], "shares", job.tokens * job.chosen, &job.shares) ||
        !read_floats(args[6], "x", job.tokens * job.first.in, &job.x) ||
        !read_floats(args[7], "y", job.tokens * job.last_height, &job.y))
        return NULL;
    RUN(hq_mixture)
    return finish(error);
}
