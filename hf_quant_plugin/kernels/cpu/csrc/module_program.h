/* The binding of program.h, as part of module.c. cpu/program.py has the tuples that it reads. */

#define PROGRAM_NAME "hf_quant_plugin.program"
/* A program keeps this much scratch memory between runs, which is enough to decode. A prompt's is freed. */
#define MOST_KEPT_FLOATS ((int64_t)1 << 17)

typedef struct {
    watchlist watched;
    float *scratch; /* NULL while a run has it */
    int64_t scratch_floats, count, blocks;
    hq_step steps[];
} program;

static void free_program(program *p) {
    clear_watchlist(&p->watched);
    PyMem_Free(p->scratch);
    PyMem_Free(p);
}

static void free_capsule(PyObject *capsule) { free_program(PyCapsule_GetPointer(capsule, PROGRAM_NAME)); }

static PyObject *bind_steps(PyObject *module, PyObject *steps) {
    const Py_ssize_t count = PyTuple_Size(steps);
    (void)module;
    if (count < 0 || !require(count > 0, "a program has no steps")) return NULL;
    program *p = PyMem_Calloc(1, sizeof(program) + (size_t)count * sizeof(hq_step));
    if (!p) return PyErr_NoMemory();
    int is_read = 1;
    for (p->blocks = 1; is_read && p->count < count; p->count++) {
        hq_step *step = p->steps + p->count;
        is_read = read_step(&p->watched, PyTuple_GetItem(steps, p->count), step) &&
                  require(count == 1 || (step->in == p->steps->in && step->out == step->in), "the steps differ in width");
        p->blocks += step->ends_block && p->count + 1 < count;
    }
    PyObject *capsule = is_read ? PyCapsule_New(p, PROGRAM_NAME, free_capsule) : NULL;
    if (!capsule) free_program(p);
    return capsule;
}

/* None, or (tensor, is_bool, batch, heads, tokens, columns) */
static int read_mask(PyObject *tuple, const hq_run_job *job, int64_t heads, int64_t keys, hq_mask *mask) {
    PyObject *items[6];
    int64_t samples, own_heads, tokens, columns;
    if (tuple == Py_None) return 1;
    if (!unpack(tuple, "a mask", 6, items) || !read_flag(items[1], &mask->is_bool) ||
        !read_int(items[2], "a mask's batch size", 1, job->batch, &samples) || !read_int(items[3], "a mask's heads", 1, heads, &own_heads) ||
        !read_int(items[4], "a mask's rows", 1, job->tokens, &tokens) || !read_int(items[5], "a mask's length", keys, MAX_SIZE, &columns) ||
        !require((samples == 1 || samples == job->batch) && (own_heads == 1 || own_heads == heads) && (tokens == 1 || tokens == job->tokens),
                 "a mask does not broadcast to the scores"))
        return 0;
    const int64_t size = times(samples * own_heads, tokens * columns);
    if (mask->is_bool ? !read_tensor(items[0], "a mask", size, 1, &mask->values.data) : !read_floats(items[0], "a mask", size, &mask->values))
        return 0;
    mask->token_stride = tokens > 1 ? columns : 0, mask->head_stride = own_heads > 1 ? tokens * columns : 0;
    mask->sample_stride = samples > 1 ? own_heads * tokens * columns : 0;
    return 1;
}

static int read_kv(PyObject *tuple, const hq_run_job *job, const hq_attention *attention, hq_kv *kv) {
    PyObject *items[6];
    int64_t format, begin, end;
    void *keys, *values;
    kv->count = job->tokens;
    if (tuple == Py_None) return require(attention->projection == HQ_QKV && job->phase == HQ_WHOLE, "there are no keys");
    const int writes = attention->projection != HQ_QUERIES && job->phase <= HQ_PROJECT;
    if (!unpack(tuple, "keys and values", 6, items) || !read_int(items[2], "the keys' format", HQ_ROW_F32, HQ_ROW_INT4, &format) ||
        !read_int(items[3], "capacity", 1, MAX_SIZE, &kv->capacity) || !read_int(items[4], "the first key", 0, kv->capacity, &begin) ||
        !read_int(items[5], "the end of the keys", begin + (writes ? job->tokens : 1), kv->capacity, &end))
        return 0;
    kv->format = (hq_row_format)format, kv->count = end - begin;
    const int64_t row_bytes = hq_row_bytes(kv->format, attention->width), alignment = format == HQ_ROW_F32 ? 4 : 2;
    const int64_t bytes = times(job->batch * attention->key_heads, kv->capacity * row_bytes);
    if (!read_tensor(items[0], "the keys", bytes, alignment, &keys) || !read_tensor(items[1], "the values", bytes, alignment, &values)) return 0;
    kv->keys = (char *)keys + begin * row_bytes, kv->values = (char *)values + begin * row_bytes;
    return 1;
}

/* None, or (cos, sin, their batch size) */
static int read_tables(PyObject *tuple, const hq_run_job *job, int64_t rotary_dim, hq_attention_inputs *inputs) {
    PyObject *items[3];
    if (!rotary_dim || job->phase > HQ_PROJECT) return 1;
    return unpack(tuple, "rotary tables", 3, items) && read_int(items[2], "the tables' batch size", 1, job->batch, &inputs->table_batch) &&
           require(inputs->table_batch == 1 || inputs->table_batch == job->batch, "the rotary tables have another batch size") &&
           read_floats(items[0], "cos", inputs->table_batch * job->tokens * rotary_dim, &inputs->cos) &&
           read_floats(items[1], "sin", inputs->table_batch * job->tokens * rotary_dim, &inputs->sin);
}

/* `tuple` has (tables, mask, bias, kv) for each attention step. */
static int read_inputs(PyObject *tuple, const hq_run_job *job, hq_attention_inputs *inputs) {
    Py_ssize_t given = 0;
    for (int64_t i = 0; i < job->count; i++) {
        if (job->steps[i].kind != HQ_ATTENTION) continue;
        const hq_attention *attention = &job->steps[i].attention;
        PyObject *items[4], *own = PyTuple_GetItem(tuple, given++);
        if (!own || !unpack(own, "attention's inputs", 4, items) || !read_tables(items[0], job, attention->rotary_dim, inputs + i) ||
            !require(attention->projection != HQ_KEYS_AND_VALUES || job->phase == HQ_PROJECT, "there are no queries"))
            return 0;
        if (job->phase == HQ_FROM_RESULT) continue;
        if (!read_kv(items[3], job, attention, &inputs[i].kv) || !read_mask(items[1], job, attention->heads, inputs[i].kv.count, &inputs[i].mask) ||
            !read_mask(items[2], job, attention->heads, inputs[i].kv.count, &inputs[i].bias) ||
            !require(!inputs[i].bias.is_bool, "the position bias is not of floats"))
            return 0;
    }
    return 1;
}

/* (x, y, batch, tokens, phase, query) */
static int read_run(PyObject *const *args, const program *p, hq_run_job *job) {
    const hq_step *first = p->steps;
    int64_t phase;
    if (!read_int(args[2], "batch", 0, MAX_SIZE, &job->batch) || !read_int(args[3], "tokens", 0, MAX_SIZE, &job->tokens) ||
        !require(job->batch * job->tokens <= MAX_SIZE, "too many rows") || !read_int(args[4], "phase", HQ_WHOLE, HQ_FROM_RESULT, &phase) ||
        !require(phase == HQ_WHOLE || (p->count == 1 && first->kind == HQ_ATTENTION), "only attention runs in parts"))
        return 0;
    const int64_t rows = job->batch * job->tokens;
    const int has_query = phase != HQ_WHOLE && first->attention.projection != HQ_KEYS_AND_VALUES;
    job->steps = p->steps, job->count = p->count, job->phase = (hq_phase)phase;
    return read_floats(args[0], "x", rows * first->in, &job->x) &&
           (phase == HQ_PROJECT || read_floats(args[1], "y", times(p->blocks, rows * first->out), &job->y)) &&
           (!has_query || read_fp32(args[5], "query", rows * first->last.in, &job->query));
}

/* A second thread that finds the program's scratch memory taken makes its own. */
static const char *run_with_scratch(const hq_isa *isa, hq_pool pool, program *p, hq_run_job *job) {
    int64_t floats = hq_scratch_floats(job) + 16;
    float *memory = p->scratch;
    const char *error;
    if (memory && p->scratch_floats >= floats)
        p->scratch = NULL, floats = p->scratch_floats;
    else if (!(memory = PyMem_Malloc(4 * (size_t)floats)))
        return "out of memory";
    job->scratch = memory + (64 - (uintptr_t)memory % 64) / 4;
    Py_BEGIN_ALLOW_THREADS
    error = hq_run(isa, pool, job);
    Py_END_ALLOW_THREADS
    PyMem_Free(floats <= MOST_KEPT_FLOATS ? p->scratch : memory);
    if (floats <= MOST_KEPT_FLOATS) p->scratch = memory, p->scratch_floats = floats;
    return error;
}

/* (isa, threads, program, inputs, x, y, batch, tokens, phase, query) */
static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    hq_pool pool;
    hq_run_job job = {.query = NULL};
    program *p;
    (void)module;
    if (!has_arguments(count, 10) || !read_context(args, &isa, &pool) || !(p = PyCapsule_GetPointer(args[2], PROGRAM_NAME))) return NULL;
    if (!is_unchanged(&p->watched)) Py_RETURN_FALSE;
    hq_attention_inputs *inputs = PyMem_Calloc((size_t)p->count, sizeof *inputs);
    if (!(job.inputs = inputs)) return PyErr_NoMemory();
    const int is_read = read_run(args + 4, p, &job) && read_inputs(args[3], &job, inputs);
    const char *error = is_read ? run_with_scratch(isa, pool, p, &job) : NULL;
    PyMem_Free(inputs);
    if (!is_read) return NULL;
    if (error) return finish(error);
    Py_RETURN_TRUE;
}
