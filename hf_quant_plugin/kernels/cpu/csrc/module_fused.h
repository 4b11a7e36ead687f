/* The binding of fused.h, as part of module.c. cpu/fused.py has the tuples that it reads. Layers and norms
 * arrive as their parameter dicts and are read on every call, so that no address is ever kept. */

static PyObject *float_dtypes; /* torch's, in the order of hq_dtype */

/* What a call reads from dicts. Holding them keeps their memory if another thread replaces one. */
typedef struct {
    PyObject *objects[64];
    int count;
} held;

static PyObject *release(held *h, PyObject *result) {
    while (h->count) Py_DECREF(h->objects[--h->count]);
    return result;
}

static PyObject *hold(held *h, PyObject *object) {
    return object ? h->objects[h->count++] = object : NULL;
}

/* An absent entry reads as None. */
static PyObject *entry(held *h, PyObject *dict, PyObject *key) {
    PyObject *value = key == Py_None ? NULL : PyDict_GetItem(dict, key);
    if (!value) return Py_None;
    Py_INCREF(value);
    return hold(h, value);
}

static int unpack(PyObject *tuple, const char *name, Py_ssize_t size, PyObject **items) {
    if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != size) {
        PyErr_Format(PyExc_TypeError, "%s must be a tuple of %zd", name, size);
        return 0;
    }
    for (Py_ssize_t i = 0; i < size; i++) items[i] = PyTuple_GetItem(tuple, i);
    return 1;
}

static int read_float(PyObject *object, float *value) {
    *value = (float)PyFloat_AsDouble(object);
    return !PyErr_Occurred();
}

/* Multiplies sizes, short of overflow. */
static int64_t times(int64_t a, int64_t b) {
    const int64_t most = MAX_SIZE * MAX_SIZE;
    return b && a > most / b ? most : a * b;
}

static int read_floats(PyObject *tensor, const char *name, int64_t count, hq_floats *values) {
    PyObject *dtype = PyObject_GetAttr(tensor, names[DTYPE]);
    if (!dtype) return 0;
    int found = 0;
    while (found <= HQ_BF16 && !(float_dtypes && PyTuple_GetItem(float_dtypes, found) == dtype)) found++;
    Py_DECREF(dtype);
    if (found > HQ_BF16) {
        PyErr_Format(PyExc_ValueError, "%s must be fp32, fp16 or bf16", name);
        return 0;
    }
    values->dtype = (hq_dtype)found;
    return read_tensor(tensor, name, count * hq_dtype_size(values->dtype), hq_dtype_size(values->dtype), &values->data);
}

static int read_optional_floats(PyObject *tensor, const char *name, int64_t count, hq_floats *values) {
    *values = (hq_floats){NULL, HQ_F32};
    return tensor == Py_None || read_floats(tensor, name, count, values);
}

static int read_fp32(PyObject *tensor, const char *name, int64_t count, float **data) {
    hq_floats values;
    if (!read_floats(tensor, name, count, &values)) return 0;
    *data = values.data;
    return require(values.dtype == HQ_F32, "a tensor between the steps must be fp32");
}

/* (parameters, the attributes of its QuantState) */
static int read_layer(held *h, PyObject *tuple, hq_layer *layer) {
    PyObject *dicts[2], *field[NAME_COUNT];
    long long dimensions;
    int64_t int8;
    void *order;
    if (!unpack(tuple, "a layer", 2, dicts) || !require(PyDict_Check(dicts[0]) && PyDict_Check(dicts[1]), "bad layer"))
        return 0;
    for (int name = GROUP_OFFSET; name < OUT_FEATURES; name++) field[name] = entry(h, dicts[0], names[name]);
    for (int name = OUT_FEATURES; name < NAME_COUNT; name++)
        if (!require((field[name] = PyDict_GetItem(dicts[1], names[name])) != NULL, "bad layer")) return 0;
    PyObject *rounds = PyDict_GetItem(dicts[1], names[INT8]);
    if (!read_fields(field, 0, &layer->w) || !read_member(field[QWEIGHT], names[NDIM], 0, &dimensions) ||
        !require(dimensions == 4, "qweight is not in tiles") || !require(rounds != NULL, "bad layer") ||
        !read_int(rounds, "int8", 0, 1, &int8) ||
        !read_optional_floats(entry(h, dicts[0], names[BIAS]), "bias", layer->w.out, &layer->bias) ||
        !read_optional(entry(h, dicts[0], names[INPUT_ORDER]), "input_order", 4 * layer->w.in, 4, &order))
        return 0;
    layer->int8 = (int)int8, layer->order = order;
    int outside = 0;
    for (int64_t i = 0; order && i < layer->w.in; i++) outside |= (uint32_t)layer->order[i] >= (uint32_t)layer->w.in;
    return require(!outside, "input_order is out of range");
}

static int read_layers(held *h, PyObject *tuple, Py_ssize_t least, Py_ssize_t most, hq_layers *layers) {
    const Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0 || !require(least <= count && count <= most, "too many or too few layers")) return 0;
    layers->count = (int)count, layers->out = 0;
    for (int i = 0; i < count; i++) {
        if (!read_layer(h, PyTuple_GetItem(tuple, i), layers->layer + i) ||
            !require(layers->layer[i].w.in == layers->layer[0].w.in, "the layers differ in their inputs"))
            return 0;
        layers->out += layers->layer[i].w.out;
    }
    return 1;
}

/* None, or (parameters, weight's name, bias's name, width, eps, offset, centre) */
static int read_norm(held *h, PyObject *tuple, int64_t values, hq_norm *norm) {
    PyObject *items[7];
    int64_t centre;
    norm->width = 0;
    if (tuple == Py_None) return 1;
    if (!unpack(tuple, "a norm", 7, items) || !require(PyDict_Check(items[0]), "bad norm") ||
        !read_int(items[3], "a norm's width", 1, values, &norm->width) || !read_int(items[6], "centre", 0, 1, &centre))
        return 0;
    norm->centre = (int)centre;
    return require(values % norm->width == 0, "a norm's width does not divide its input") &&
           read_optional_floats(entry(h, items[0], items[1]), "a norm's weight", norm->width, &norm->weight) &&
           read_optional_floats(entry(h, items[0], items[2]), "a norm's bias", norm->width, &norm->bias) &&
           read_float(items[4], &norm->eps) && read_float(items[5], &norm->offset);
}

#define RUN(function)                      \
    const char *error;                     \
    Py_BEGIN_ALLOW_THREADS                 \
    error = function(isa, pool, &job);     \
    Py_END_ALLOW_THREADS

/* (isa, threads, x, rows, branch, residual, y) */
static PyObject *branch(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    hq_pool pool;
    hq_branch_job job;
    PyObject *spec[6];
    int64_t activation;
    held h = {.count = 0};
    (void)module;
    if (!has_arguments(count, 7) || !read_context(args, &isa, &pool) || !unpack(args[4], "branch", 6, spec) ||
        !read_int(args[3], "rows", 0, MAX_SIZE, &job.rows) || !read_layers(&h, spec[0], 0, 2, &job.first) ||
        !read_int(spec[1], "activation", HQ_SILU, HQ_RELU2, &activation) ||
        !read_layers(&h, spec[2], 1, 1, &job.last))
        return release(&h, NULL);
    const int64_t inner = job.last.layer[0].w.in, in = job.first.count ? job.first.layer[0].w.in : inner;
    job.activation = (hq_activation)activation;
    if (!require(!job.first.count || job.first.out == inner || job.first.out == 2 * inner, "the layers do not chain") ||
        !read_norm(&h, spec[3], in, &job.before) || !read_norm(&h, spec[4], job.last.out, &job.after) ||
        !read_float(spec[5], &job.factor) || !read_floats(args[2], "x", job.rows * in, &job.x) ||
        !read_optional_floats(args[5], "the residual", job.rows * job.last.out, &job.residual) ||
        !read_floats(args[6], "y", job.rows * job.last.out, &job.y))
        return release(&h, NULL);
    RUN(hq_branch)
    return release(&h, finish(error));
}

/* (isa, threads, x, batch, tokens, heads, table_batch, cos, sin, query, key, value) */
static PyObject *heads(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    hq_pool pool;
    hq_heads_job job;
    PyObject *spec[9];
    int64_t rotary;
    held h = {.count = 0};
    (void)module;
    if (!has_arguments(count, 12) || !read_context(args, &isa, &pool) || !unpack(args[5], "heads", 9, spec) ||
        !read_int(args[3], "batch", 0, MAX_SIZE, &job.batch) || !read_int(args[4], "tokens", 0, MAX_SIZE, &job.tokens) ||
        !require(job.batch * job.tokens <= MAX_SIZE, "too many rows") ||
        !read_int(args[6], "table_batch", 0, MAX_SIZE, &job.table_batch) ||
        !require(job.table_batch == 1 || job.table_batch == job.batch, "the rotary tables have another batch size") ||
        !read_layers(&h, spec[1], 1, HQ_MOST_LAYERS, &job.layers) ||
        !read_int(spec[4], "heads", 1, MAX_SIZE, &job.heads) || !read_int(spec[5], "key_heads", 1, MAX_SIZE, &job.key_heads) ||
        !read_int(spec[6], "width", 1, MAX_SIZE, &job.width) ||
        !require((job.heads + 2 * job.key_heads) * job.width == job.layers.out, "the heads do not fit the layers") ||
        !read_int(spec[7], "rotary", HQ_HALVES, HQ_PAIRS_FROM_FIRST_HALF, &rotary) ||
        !read_int(spec[8], "turned", 0, job.width, &job.turned))
        return release(&h, NULL);
    const int64_t rows = job.batch * job.tokens, in = job.layers.layer[0].w.in;
    const int64_t table = job.table_batch * job.tokens * job.turned, keys = job.key_heads * job.width;
    job.rotary = (hq_rotary)rotary;
    if (!read_norm(&h, spec[0], in, &job.before) || !read_norm(&h, spec[2], job.heads * job.width, &job.query_norm) ||
        !read_norm(&h, spec[3], keys, &job.key_norm) || !read_floats(args[2], "x", rows * in, &job.x) ||
        (job.turned && (!read_floats(args[7], "cos", table, &job.cos) || !read_floats(args[8], "sin", table, &job.sin))) ||
        !read_floats(args[9], "query", rows * job.heads * job.width, &job.query) ||
        !read_floats(args[10], "key", rows * keys, &job.key) || !read_floats(args[11], "value", rows * keys, &job.value))
        return release(&h, NULL);
    RUN(hq_heads)
    return release(&h, finish(error));
}

/* (isa, threads, query, key, value, y, batch, heads, tokens, width, key_heads, keys, scale, cap, is_causal,
 *  mask, mask_is_bool, mask_batch, mask_heads, mask_keys, if_no_key) */
static PyObject *attend(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    hq_pool pool;
    hq_attend_job job = {.mask = {NULL, HQ_F32}};
    int64_t is_causal, is_bool = 0;
    float *query;
    (void)module;
    if (!has_arguments(count, 21) || !read_context(args, &isa, &pool) || !read_int(args[6], "batch", 0, MAX_SIZE, &job.batch) ||
        !read_int(args[7], "heads", 1, MAX_SIZE, &job.heads) || !read_int(args[8], "tokens", 1, MAX_SIZE, &job.tokens) ||
        !read_int(args[9], "width", 1, MAX_SIZE, &job.width) || !read_int(args[10], "key_heads", 1, job.heads, &job.key_heads) ||
        !require(job.heads % job.key_heads == 0, "the key heads do not divide the heads") ||
        !read_int(args[11], "keys", 1, MAX_SIZE, &job.keys) || !read_float(args[12], &job.scale) ||
        !read_float(args[13], &job.cap) || !read_int(args[14], "is_causal", 0, 1, &is_causal) ||
        !read_float(args[20], &job.if_no_key))
        return NULL;
    const int64_t queries = times(job.batch * job.heads, job.tokens * job.width);
    const int64_t keys = times(job.batch * job.key_heads, job.keys * job.width);
    if (!read_fp32(args[2], "query", queries, &query) || !read_floats(args[3], "key", keys, &job.key) ||
        !read_floats(args[4], "value", keys, &job.value) || !read_fp32(args[5], "y", queries, &job.y) ||
        !require(times(job.batch * job.heads, job.keys) < MAX_SIZE * MAX_SIZE, "too many scores"))
        return NULL;
    if (args[15] != Py_None) {
        if (!read_int(args[16], "mask_is_bool", 0, 1, &is_bool) || !read_int(args[17], "mask_batch", 1, MAX_SIZE, &job.mask_batch) ||
            !read_int(args[18], "mask_heads", 1, job.heads, &job.mask_heads) ||
            !read_int(args[19], "the attention mask's length", job.keys, MAX_SIZE, &job.mask_keys))
            return NULL;
        const int64_t size = times(job.mask_batch * job.mask_heads, job.tokens * job.mask_keys);
        if (is_bool ? !read_tensor(args[15], "mask", size, 1, &job.mask.data) : !read_floats(args[15], "mask", size, &job.mask))
            return NULL;
    }
    job.query = query, job.is_causal = (int)is_causal, job.mask_is_bool = (int)is_bool;
    RUN(hq_attend)
    return finish(error);
}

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
    job.x = x;
    RUN(hq_dense)
    return finish(error);
}

/* (isa, threads, x, rows, norm, y) */
static PyObject *normed(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    hq_pool pool;
    hq_norm_job job;
    PyObject *spec[7];
    int64_t width;
    held h = {.count = 0};
    (void)module;
    if (!has_arguments(count, 6) || !read_context(args, &isa, &pool) || !read_int(args[3], "rows", 0, MAX_SIZE, &job.rows) ||
        !unpack(args[4], "a norm", 7, spec) || !read_int(spec[3], "a norm's width", 1, MAX_SIZE, &width) ||
        !read_norm(&h, args[4], width, &job.norm) || !read_floats(args[2], "x", job.rows * width, &job.x) ||
        !read_floats(args[5], "y", job.rows * width, &job.y))
        return release(&h, NULL);
    RUN(hq_normed)
    return release(&h, finish(error));
}

static PyObject *use_dtypes(PyObject *module, PyObject *dtypes) {
    PyObject *items[3];
    (void)module;
    if (!unpack(dtypes, "dtypes", 3, items)) return NULL;
    Py_INCREF(float_dtypes = dtypes);
    return finish(NULL);
}
