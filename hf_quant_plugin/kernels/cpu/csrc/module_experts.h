/* The binding of experts.c, as part of module.c. */

/* (weight arguments with no input_scale, height, input_scale [experts][in]) */
#define STACK_ARGUMENTS (WEIGHT_ARGUMENTS + 2)

static int read_stack(PyObject *const *args, const hq_isa **isa, hq_pool *pool, hq_weight *w, int64_t *height) {
    void *input_scale;
    if (!read_weight(args, isa, pool, w) || !read_int(args[WEIGHT_ARGUMENTS], "height", 8, w->out, height) ||
        !require(*height % 8 == 0 && w->out % *height == 0, "experts must be whole tiles") ||
        !read_optional(args[WEIGHT_ARGUMENTS + 1], "input_scale", w->out / *height * 4 * w->in, 4, &input_scale))
        return 0;
    w->input_scale = input_scale;
    return 1;
}

/* (stack arguments, index, x, y, rows, dtype, int8) */
static PyObject *experts(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    const char *error;
    hq_pool pool;
    hq_weight w;
    int64_t height, rows, dtype, int8;
    void *index, *x, *y;
    (void)module;
    if (!has_arguments(count, STACK_ARGUMENTS + 6) || !read_stack(args, &isa, &pool, &w, &height)) return NULL;
    args += STACK_ARGUMENTS;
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

/* (stack arguments twice, activation, int8, tokens, chosen, index, shares, x, y) */
static PyObject *mixture(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    hq_pool pool;
    hq_mixture_job job;
    (void)module;
    if (!has_arguments(count, 2 * STACK_ARGUMENTS + 8) || !read_stack(args, &isa, &pool, &job.first, &job.first_height) ||
        !read_stack(args + STACK_ARGUMENTS, &isa, &pool, &job.last, &job.last_height) ||
        !require(job.first_height == job.last.in || job.first_height == 2 * job.last.in, "the stacks do not chain"))
        return NULL;
    args += 2 * STACK_ARGUMENTS;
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
