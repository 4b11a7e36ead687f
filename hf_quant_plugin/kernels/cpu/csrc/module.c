/* The Python binding. It reads each tensor's address and size from the tensor itself, and checks
 * every size before any work starts. It does not link to torch. */
#include <Python.h>

#include <string.h>

#include "program.h"

/* Sizes stay far enough below 2^31 for int32 positions, and their products below 2^63. */
#define MAX_SIZE ((int64_t)1 << 28)

/* Set at import, and only read after that. */
static const hq_isa *isas[HQ_MOST_ISAS];
static int isa_count;
static hq_pool shared_pool;
enum {
    DATA_PTR, NBYTES, IS_CPU, IS_CONTIGUOUS, DTYPE, NDIM, CDATA, UNTYPED_STORAGE, WEIGHT, INPUT_ORDER, BIAS, INT8, UNIFORM, TRELLIS, EXTRA,
    /* The fields of a weight: the tensors that a codebook may add, its other tensors, then the rest. */
    GROUP_OFFSET, SUPER_SCALE, SUPER_OFFSET, SCALE_SHIFT, COLUMN_SCALE,
    QWEIGHT, SCALE, ZERO_POINT, INPUT_SCALE, OUT_FEATURES, IN_FEATURES, BITS, GROUP_SIZE, GAIN, CODEBOOK, NAME_COUNT
};
static const char *const spellings[NAME_COUNT] = {
    "data_ptr", "nbytes", "is_cpu", "is_contiguous", "dtype", "ndim", "_cdata", "untyped_storage", "weight", "input_order",
    "bias", "int8_activations", "uniform", "trellis", "extra", "group_offset", "super_scale", "super_offset", "scale_shift", "column_scale",
    "qweight", "scale", "zero_point", "input_scale", "out_features", "in_features", "bits", "group_size", "gain", "codebook"};
static PyObject *names[NAME_COUNT];

/* Each reader returns 0 with an exception set, so that they chain with &&. */
static int read_int(PyObject *object, const char *name, int64_t least, int64_t most, int64_t *value) {
    *value = PyLong_AsLongLong(object);
    if (*value == -1 && PyErr_Occurred()) return 0;
    if (*value >= least && *value <= most) return 1;
    PyErr_Format(PyExc_ValueError, "%s is %lld; the CPU kernel takes %lld to %lld", name, (long long)*value,
                 (long long)least, (long long)most);
    return 0;
}

static int read_member(PyObject *tensor, PyObject *name, int call, long long *value) {
    PyObject *member = call ? PyObject_CallMethodObjArgs(tensor, name, NULL) : PyObject_GetAttr(tensor, name);
    if (!member) return 0;
    *value = PyLong_AsLongLong(member);
    Py_DECREF(member);
    return *value != -1 || !PyErr_Occurred();
}

static int read_tensor(PyObject *tensor, const char *name, int64_t bytes, int64_t alignment, void **data) {
    long long is_cpu, is_contiguous, size, address;
    if (!read_member(tensor, names[IS_CPU], 0, &is_cpu) || !read_member(tensor, names[IS_CONTIGUOUS], 1, &is_contiguous) ||
        !read_member(tensor, names[NBYTES], 0, &size) || !read_member(tensor, names[DATA_PTR], 1, &address))
        return 0;
    *data = (void *)(uintptr_t)address;
    if (size != bytes)
        PyErr_Format(PyExc_ValueError, "%s has %lld bytes; the sizes given need %lld", name, size, (long long)bytes);
    else if (!is_cpu || !is_contiguous || (bytes && !address) || address % alignment)
        PyErr_Format(PyExc_ValueError, "%s must be a contiguous, aligned tensor in CPU memory", name);
    else
        return 1;
    return 0;
}

static int read_optional(PyObject *tensor, const char *name, int64_t bytes, int64_t alignment, void **data) {
    *data = NULL;
    return tensor == Py_None || read_tensor(tensor, name, bytes, alignment, data);
}

static int has_arguments(Py_ssize_t given, Py_ssize_t needed) {
    if (given != needed) PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", needed, given);
    return given == needed;
}

static int read_pool(PyObject *threads, hq_pool *pool) {
    *pool = shared_pool;
    return read_int(threads, "threads", 1, MAX_SIZE, &pool->threads);
}

/* (isa, threads) */
static int read_context(PyObject *const *args, const hq_isa **isa, hq_pool *pool) {
    int64_t index;
    if (!read_int(args[0], "isa", 0, isa_count - 1, &index)) return 0;
    *isa = isas[index];
    return read_pool(args[1], pool);
}

static int require(int condition, const char *fault) {
    if (!condition) PyErr_SetString(PyExc_ValueError, fault);
    return condition;
}

static PyObject *finish(const char *error) {
    if (error) return PyErr_Format(PyExc_RuntimeError, "CPU kernel: %s", error);
    Py_INCREF(Py_None);
    return Py_None;
}

#include "module_weight.h"

/* (isa, threads, weight, x, bias, y, rows, dtype, int8) */
static PyObject *linear(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    const char *error;
    hq_pool pool;
    hq_weight w;
    int64_t rows, dtype, int8;
    void *x, *bias, *y;
    (void)module;
    if (!has_arguments(count, 9) || !read_context(args, &isa, &pool) || !read_weight(args[2], 0, &w)) return NULL;
    args += 3;
    if (!read_int(args[3], "rows", 0, MAX_SIZE, &rows) || !read_int(args[4], "dtype", HQ_F32, HQ_BF16, &dtype) ||
        !read_int(args[5], "int8", 0, 1, &int8))
        return NULL;
    const int64_t size = hq_dtype_size((hq_dtype)dtype);
    if (!read_tensor(args[0], "x", rows * w.in * size, size, &x) ||
        !read_optional(args[1], "bias", w.out * size, size, &bias) ||
        !read_tensor(args[2], "y", rows * w.out * size, size, &y))
        return NULL;
    const hq_call call = {.rows = rows, .dtype = (hq_dtype)dtype, .x = x, .bias = bias, .y = y, .int8 = (int)int8};
    Py_BEGIN_ALLOW_THREADS
    error = hq_linear(isa, pool, &w, &call);
    Py_END_ALLOW_THREADS
    return finish(error);
}

/* (isa, threads, weight, index, dense, count) */
static PyObject *rows(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const hq_isa *isa;
    const char *error;
    hq_pool pool;
    hq_weight w;
    int64_t wanted;
    void *index, *dense;
    (void)module;
    if (!has_arguments(count, 6) || !read_context(args, &isa, &pool) || !read_weight(args[2], 0, &w)) return NULL;
    args += 3;
    if (!read_int(args[2], "count", 0, MAX_SIZE, &wanted) || !read_tensor(args[0], "index", 8 * wanted, 8, &index) ||
        !read_tensor(args[1], "dense", 4 * wanted * w.in, 4, &dense))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = hq_rows(isa, pool, &w, index, wanted, dense);
    Py_END_ALLOW_THREADS
    return finish(error);
}

/* (threads, stream, tiles, out, in, bits, is_trellis, to_tiles) */
static PyObject *repack(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    const char *error;
    hq_pool pool;
    hq_weight w;
    int64_t is_trellis, to_tiles;
    void *stream, *tiles;
    (void)module;
    if (!has_arguments(count, 8) || !read_pool(args[0], &pool) || !read_shape(args + 3, &w) ||
        !read_int(args[6], "is_trellis", 0, w.bits <= HQ_MOST_TRELLIS_BITS, &is_trellis) ||
        !read_int(args[7], "to_tiles", 0, 1, &to_tiles) ||
        !read_tensor(args[1], "stream", 4 * w.out * hq_ceil_div(w.in * w.bits, 32), 4, &stream) ||
        !read_tensor(args[2], "tiles", tile_bytes(&w), 4, &tiles))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = hq_repack(pool, w.out, w.in, w.bits, (int)is_trellis, stream, tiles, (int)to_tiles);
    Py_END_ALLOW_THREADS
    return finish(error);
}

static PyObject *use_pool(PyObject *module, PyObject *address) {
    void *function = PyLong_AsVoidPtr(address);
    (void)module;
    if (PyErr_Occurred()) return NULL;
    shared_pool.run = (int32_t(*)(int64_t, int64_t, int64_t, hq_range_fn, void *))(uintptr_t)function;
    return finish(NULL);
}

#include "module_floats.h"

#include "module_watch.h"

#include "module_steps.h"

#include "module_program.h"

#include "module_fused.h"

#include "module_experts.h"

#include "module_trellis.h"

#define FAST(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL

static PyMethodDef methods[] = {
    {"linear", FAST(linear), "Writes x @ weight.T + bias into y."},
    {"rows", FAST(rows), "Writes the chosen rows of the weight into dense, in fp32."},
    {"experts", FAST(experts), "Writes each row of x times the expert that it chose into y."},
    {"repack", FAST(repack), "Converts between the bit stream and tiles."},
    {"mixture", FAST(mixture), "Writes the weighted sum of each token's experts into y."},
    {"normed", FAST(normed), "Writes a norm of x into y."},
    {"bind", bind_steps, METH_O, "Returns a program for a tuple of steps."},
    {"run", FAST(run), "Runs a program, and returns True; or returns False if it must be bound again."},
    {"are_same", FAST(are_same), "Returns whether some dicts hold the given values, and some objects have the given sizes."},
    {"dense", FAST(dense), "Writes x @ weight.T + bias into y, for a dense weight."},
    {"add_codebook", FAST(add_codebook), "Describes a codebook to the kernel."},
    {"add_trellis", FAST(add_trellis), "Gives the kernel the levels of one width of trellis codes."},
    {"search", FAST(search), "Writes the best trellis codes for some sequences, and their levels."},
    {"use_dtypes", use_dtypes, METH_O, "Takes torch's fp32, fp16 and bf16."},
    {"use_pool", use_pool, METH_O, "Takes the address of torch_parallel_for."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_cpu", .m_size = -1, .m_methods = methods};

/* Fills `isas` with the instruction sets that run and pass their test, and lists the names of those that pass and fail. */
static int find_isas(PyObject *module) {
    PyObject *passed = PyList_New(0), *failed = PyList_New(0);
    int is_done = passed && failed;
    isa_count = 0;
    for (int i = 0; is_done && hq_isa_at(i); i++) {
        const int agrees = hq_agrees_with_portable(hq_isa_at(i));
        PyObject *name = PyUnicode_FromString(hq_isa_name(hq_isa_at(i)));
        is_done = name && PyList_Append(agrees ? passed : failed, name) == 0;
        Py_XDECREF(name);
        if (agrees) isas[isa_count++] = hq_isa_at(i);
    }
    is_done = is_done && PyModule_AddObjectRef(module, "ISAS", passed) == 0 && PyModule_AddObjectRef(module, "FAILED_ISAS", failed) == 0;
    Py_XDECREF(passed);
    Py_XDECREF(failed);
    return is_done;
}

PyMODINIT_FUNC PyInit__cpu(void) {
    for (int i = 0; i < NAME_COUNT; i++)
        if (!(names[i] = PyUnicode_InternFromString(spellings[i]))) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && !find_isas(module)) Py_CLEAR(module);
    return module;
}
