/* Remembers what was read from dicts, as part of module.c. A program keeps the addresses of its weights, so before
 * each run it checks that every dict holds the same objects, and every tensor the same memory. */

typedef struct {
    PyObject *dict, *key, *value; /* `value` is NULL if the dict had none */
    int is_tensor;
    long long address, bytes;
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
    return !each->is_tensor || read_memory(*value, &each->address, &each->bytes);
}

static int watch_floats(watchlist *w, PyObject *dict, PyObject *key, const char *name, int64_t count, hq_floats *values) {
    PyObject *tensor;
    return watch(w, dict, key, 1, &tensor) && read_optional_floats(tensor, name, count, values);
}

static int is_unchanged(const watchlist *w) {
    for (const watched *each = w->entries; each < w->entries + w->count; each++) {
        long long address, bytes;
        if (PyDict_GetItem(each->dict, each->key) != each->value) return 0;
        if (!each->is_tensor) continue;
        if (!read_memory(each->value, &address, &bytes)) return PyErr_Clear(), 0;
        if (address != each->address || bytes != each->bytes) return 0;
    }
    return 1;
}
