/* The binding of trellis.c, as part of module.c. */

/* (bits, levels as int8) */
static PyObject *add_trellis(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    int64_t bits;
    void *levels;
    (void)module;
    if (!has_arguments(count, 2) || !read_int(args[0], "bits", 1, HQ_MOST_TRELLIS_BITS, &bits) ||
        !read_tensor(args[1], "levels", (int64_t)2 << bits, 1, &levels))
        return NULL;
    hq_fit_trellis(trellises + bits - 1, (int)bits, levels);
    return finish(NULL);
}

/* (isa, threads, bits, sequences, length, values, importance, codes, levels) */
static PyObject *search(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    hq_pool pool;
    hq_search_job job;
    int64_t bits;
    void *values, *importance, *codes, *levels;
    (void)module;
    if (!has_arguments(count, 9) || !read_context(args, &isa, &pool) || !read_int(args[2], "bits", 1, HQ_MOST_TRELLIS_BITS, &bits) ||
        !read_int(args[3], "sequences", 1, MAX_SIZE, &job.sequences) || !read_int(args[4], "length", 1, MAX_SIZE, &job.length))
        return NULL;
    const int64_t size = job.sequences * job.length;
    if (!read_tensor(args[5], "values", 4 * size, 4, &values) || !read_tensor(args[6], "importance", 4 * job.length, 4, &importance) ||
        !read_tensor(args[7], "codes", size, 1, &codes) || !read_tensor(args[8], "levels", 4 * size, 4, &levels))
        return NULL;
    job.trellis = trellises + bits - 1, job.values = values, job.importance = importance, job.codes = codes, job.levels = levels;
    RUN(hq_search)
    return finish(error);
}
