/* Reads tuples, numbers and tensors of floats, as part of module.c. */

static PyObject *float_dtypes; /* torch's, in the order of hq_dtype */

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

static int read_flag(PyObject *object, int *flag) { return (*flag = PyObject_IsTrue(object)) >= 0; }

#define RUN(function)                  \
    const char *error;                 \
    Py_BEGIN_ALLOW_THREADS             \
    error = function(isa, pool, &job); \
    Py_END_ALLOW_THREADS

static PyObject *use_dtypes(PyObject *module, PyObject *dtypes) {
    PyObject *items[3];
    (void)module;
    if (!unpack(dtypes, "dtypes", 3, items)) return NULL;
    Py_INCREF(float_dtypes = dtypes);
    return finish(NULL);
}
