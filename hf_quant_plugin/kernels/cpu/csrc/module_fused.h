/* The binding of fused.c, as part of module.c. */

/* (isa, threads, x, weight, bias, y, rows, out, in) */
static PyObject *dense(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    hq_pool pool;
    hq_dense_job job;
    float *x;
    (void)module;
    if (!has_arguments(count, 9) || !read_context(args, &isa, &pool) || !read_int(args[6], "rows", 0, MAX_SIZE, &job.rows) ||
        !read_int(args[7], "out_features", 1, MAX_SIZE, &job.out) || !read_int(args[8], "in_features", 1, MAX_SIZE, &job.in) ||
        !read_fp32(args[2], "x", job.rows * job.in, &x) || !read_floats(args[3], "weight", job.out * job.in, &job.weight) ||
        !read_optional_floats(args[4], "bias", job.out, &job.bias) || !read_floats(args[5], "y", job.rows * job.out, &job.y))
        return NULL;
    job.x = x, job.y_width = job.out;
    RUN(hq_dense)
    return finish(error);
}

/* (isa, threads, x, rows, norm, y) */
static PyObject *normed(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    hq_pool pool;
    hq_norm_job job;
    PyObject *spec[7], *result = NULL;
    int64_t width;
    watchlist w = {NULL, 0, 0};
    (void)module;
    if (has_arguments(count, 6) && read_context(args, &isa, &pool) && read_int(args[3], "rows", 0, MAX_SIZE, &job.rows) &&
        unpack(args[4], "a norm", 7, spec) && read_int(spec[3], "a norm's width", 1, MAX_SIZE, &width) &&
        read_norm(&w, args[4], width, &job.norm) && read_floats(args[2], "x", job.rows * width, &job.x) &&
        read_floats(args[5], "y", job.rows * width, &job.y)) {
        RUN(hq_normed)
        result = finish(error);
    }
    clear_watchlist(&w);
    return result;
}
