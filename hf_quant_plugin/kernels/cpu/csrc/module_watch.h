/* Remembers what was read from dicts, as part of module.c. A program keeps the addresses of its weights, so before
 * each run it checks that every dict holds the same objects, and every tensor the same memory. */

typedef struct {
    PyObject *dict, *key, *value; /* `value` is NULL if the dict had none */
    int is_tensor;
    long long address, bytes;
    long long headers[2]; /* where torch keeps its own records of a tensor and its storage; only for prefetching */
} watched;

typedef struct {
    watched *entries;
    Py_ssize_t count, room;
} watchlist;

static void clear_watchlist(watchlist *w) {
    while (w->count) {
        const watched *each = w->entries + --w->count;
        Py_DECREF(each->dict);
        Py_DECREF(each->key);
        Py_XDECREF(each->value);
    }
    PyMem_Free(w->entries);
}

static int read_memory(PyObject *tensor, long long *address, long long *bytes) {
    return read_member(tensor, names[DATA_PTR], 1, address) && read_member(tensor, names[NBYTES], 0, bytes);
}

static int read_headers(PyObject *tensor, long long *headers) {
    PyObject *storage = PyObject_CallMethodObjArgs(tensor, names[UNTYPED_STORAGE], NULL);
    if (!storage || !read_member(tensor, names[CDATA], 0, headers) || !read_member(storage, names[CDATA], 0, headers + 1)) PyErr_Clear();
    Py_XDECREF(storage);
    return 1;
}

/* Reads dict[key]. An absent entry reads as None, and so does any entry whose key is None. */
static int watch(watchlist *w, PyObject *dict, PyObject *key, int is_tensor, PyObject **value) {
    *value = Py_None;
    if (key == Py_None) return 1;
    if (!require(PyDict_Check(dict), "parameters must come in a dict")) return 0;
    if (w->count == w->room) {
        watched *larger = PyMem_Realloc(w->entries, (size_t)(2 * w->room + 64) * sizeof(watched));
        if (!larger) return PyErr_NoMemory() != NULL;
        w->entries = larger, w->room = 2 * w->room + 64;
    }
    watched *each = w->entries + w->count++;
    *each = (watched){.dict = dict, .key = key, .value = PyDict_GetItem(dict, key)};
    Py_INCREF(dict);
    Py_INCREF(key);
    Py_XINCREF(each->value);
    if (each->value) *value = each->value;
    each->is_tensor = is_tensor && *value != Py_None;
    return !each->is_tensor || (read_memory(*value, &each->address, &each->bytes) && read_headers(*value, each->headers));
}

static int watch_floats(watchlist *w, PyObject *dict, PyObject *key, const char *name, int64_t count, hq_floats *values) {
    PyObject *tensor;
    return watch(w, dict, key, 1, &tensor) && read_optional_floats(tensor, name, count, values);
}

/* The weights have pushed all these objects out of the CPU's caches, so waiting for memory is most of a check. */
#define LOOKAHEAD 12
#ifdef __GNUC__
#define PREFETCH(address) __builtin_prefetch((const void *)(uintptr_t)(address))
#else
#define PREFETCH(address) (void)(address)
#endif

static void prefetch_entry(const watched *each) {
    PREFETCH(each->dict);
    if (!each->is_tensor) return;
    PREFETCH(each->value);
    for (int line = 0; line < 192; line += 64) PREFETCH(each->headers[0] + line);
    PREFETCH(each->headers[1]), PREFETCH(each->headers[1] + 64);
}

static int is_unchanged(const watchlist *w) {
    for (const watched *each = w->entries; each < w->entries + w->count; each++) {
        long long address, bytes;
        if (w->entries + w->count - each > LOOKAHEAD) prefetch_entry(each + LOOKAHEAD);
        if (PyDict_GetItem(each->dict, each->key) != each->value) return 0;
        if (!each->is_tensor) continue;
        if (!read_memory(each->value, &address, &bytes)) return PyErr_Clear(), 0;
        if (address != each->address || bytes != each->bytes) return 0;
    }
    return 1;
}

/* For the guard of fusion/runtime/guard.py: (dicts, keys, values, sized objects, their sizes), each a tuple. */
static PyObject *are_same(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (!has_arguments(count, 5)) return NULL;
    const Py_ssize_t entries = PyTuple_Size(args[0]), sized = PyTuple_Size(args[3]);
    if (!require(entries >= 0 && PyTuple_Size(args[1]) == entries && PyTuple_Size(args[2]) == entries && sized >= 0 &&
                     PyTuple_Size(args[4]) == sized, "expected tuples of equal lengths"))
        return NULL;
    for (Py_ssize_t i = 0; i < sized; i++) {
        if (i + LOOKAHEAD < sized) PREFETCH(PyTuple_GetItem(args[3], i + LOOKAHEAD));
        if (PyObject_Size(PyTuple_GetItem(args[3], i)) != PyLong_AsSsize_t(PyTuple_GetItem(args[4], i))) return PyErr_Clear(), PyBool_FromLong(0);
    }
    for (Py_ssize_t i = 0; i < entries; i++)
        if (PyDict_GetItem(PyTuple_GetItem(args[0], i), PyTuple_GetItem(args[1], i)) != PyTuple_GetItem(args[2], i)) Py_RETURN_FALSE;
    Py_RETURN_TRUE;
}
