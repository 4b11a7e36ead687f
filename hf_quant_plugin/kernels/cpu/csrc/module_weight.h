/* Reads a weight and its codebook from Python's objects, as part of module.c. */

#define MAX_CODEBOOKS 64

/* Filled at import, and only read after that. */
static hq_codebook codebooks[MAX_CODEBOOKS];
static hq_trellis trellises[HQ_MOST_TRELLIS_BITS];
static PyObject *codebook_numbers; /* a dict: name -> place in `codebooks` */

/* (name, level kind, zero, scale code, has_offset, super dtype or -1, levels, scale levels) */
static PyObject *add_codebook(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    int64_t kind, zero, scale_code, has_offset, super_dtype;
    void *levels, *scale_levels;
    (void)module;
    if (!has_arguments(count, 8) || !(codebook_numbers || (codebook_numbers = PyDict_New())) ||
        !read_int(args[1], "level kind", HQ_LEVELS_INTEGER, HQ_LEVELS_E4M3, &kind) ||
        !read_int(args[2], "zero", 0, 255, &zero) ||
        !read_int(args[3], "scale code", HQ_SCALE_FLOAT, HQ_SCALE_TABLE, &scale_code) ||
        !read_int(args[4], "has_offset", 0, kind == HQ_LEVELS_INTEGER && scale_code <= HQ_SCALE_NIBBLES, &has_offset) ||
        !read_int(args[5], "super dtype", -1, HQ_F16, &super_dtype) ||
        !read_tensor(args[6], "levels", 4 * 256, 4, &levels) || !read_tensor(args[7], "scale levels", 4 * 256, 4, &scale_levels))
        return NULL;
    if (PyDict_GetItem(codebook_numbers, args[0])) return finish(NULL);
    const Py_ssize_t place = PyDict_Size(codebook_numbers);
    if (!require(place < MAX_CODEBOOKS, "too many codebooks")) return NULL;
    hq_codebook *codebook = codebooks + place;
    *codebook = (hq_codebook){.level_kind = (hq_level_kind)kind, .zero = (int)zero, .scale_code = (hq_scale_code)scale_code,
                              .has_offset = (int)has_offset, .has_supers = super_dtype >= 0,
                              .super_dtype = super_dtype == HQ_F16 ? HQ_F16 : HQ_F32};
    memcpy(codebook->levels, levels, sizeof codebook->levels);
    memcpy(codebook->scale_levels, scale_levels, sizeof codebook->scale_levels);
    hq_fit_byte_levels(codebook);
    PyObject *number = PyLong_FromSsize_t(place);
    const int failed = !number || PyDict_SetItem(codebook_numbers, args[0], number) < 0;
    Py_XDECREF(number);
    return failed ? NULL : finish(NULL);
}

/* Leaves NULL for the uniform codebook. An unknown one may have tensors that this kernel would pass over. */
static int read_codebook(PyObject *name, hq_weight *w) {
    w->codebook = NULL, w->trellis = NULL;
    if (name == names[UNIFORM] || PyObject_RichCompareBool(name, names[UNIFORM], Py_EQ) == 1) return 1;
    if (PyObject_RichCompareBool(name, names[TRELLIS], Py_EQ) == 1) {
        if (!require(w->bits <= HQ_MOST_TRELLIS_BITS && trellises[w->bits - 1].byte_bits, "bits does not fit the codebook")) return 0;
        w->trellis = trellises + w->bits - 1;
        return 1;
    }
    PyObject *number = codebook_numbers ? PyDict_GetItem(codebook_numbers, name) : NULL;
    if (!number) {
        PyErr_Format(PyExc_ValueError, "The CPU kernel does not take the %R codebook", name);
        return 0;
    }
    w->codebook = codebooks + PyLong_AsSsize_t(number);
    const hq_level_kind kind = w->codebook->level_kind;
    return require(kind == HQ_LEVELS_INTEGER || w->bits == (kind == HQ_LEVELS_TABLE ? 4 : 8), "bits does not fit the codebook");
}

/* (out, in, bits) */
static int read_shape(PyObject *const *args, hq_weight *w) {
    int64_t bits;
    if (!read_int(args[0], "out_features", 1, MAX_SIZE, &w->out) ||
        !read_int(args[1], "in_features", 1, MAX_SIZE, &w->in) || !read_int(args[2], "bits", 1, 8, &bits))
        return 0;
    w->bits = (int)bits;
    return 1;
}

static int64_t tile_bytes(const hq_weight *w) { return hq_ceil_div(w->out, 8) * hq_ceil_div(w->in, 32) * 32 * w->bits; }

static int64_t padded_rows(const hq_weight *w) { return hq_ceil_div(w->out, 8) * 8; }

/* Reads a tensor of `count` values of `size` bytes, which must be there if `is_needed`, and otherwise None. */
static int read_part(PyObject *const *field, int name, int is_needed, int64_t count, int64_t size, const void **data) {
    void *address = NULL;
    if (is_needed != (field[name] != Py_None)) {
        PyErr_Format(PyExc_ValueError, "%s %s this codebook", spellings[name], is_needed ? "is needed by" : "is no part of");
        return 0;
    }
    const int is_read = read_optional(field[name], spellings[name], count * size, size, &address);
    *data = address;
    return is_read;
}

static int read_bytes_of(PyObject *tensor, long long *bytes) {
    *bytes = 0;
    return tensor == Py_None || read_member(tensor, names[NBYTES], 0, bytes);
}

/* Reads a value for each group. Floats are held as bytes, so their size tells their dtype. */
static int read_group_values(PyObject *const *field, int name, int is_needed, int is_float, const hq_weight *w,
                             const void **data, hq_dtype *dtype) {
    const int64_t count = padded_rows(w) * w->groups;
    long long bytes;
    if (!read_bytes_of(field[name], &bytes)) return 0;
    *dtype = bytes == 4 * count ? HQ_F32 : HQ_F16;
    return read_part(field, name, is_needed, count, is_float ? hq_dtype_size(*dtype) : 1, data);
}

static int read_zero_points(PyObject *const *field, hq_weight *w) {
    long long bytes;
    const void *data;
    if (!read_bytes_of(field[ZERO_POINT], &bytes)) return 0;
    const int is_float = bytes != padded_rows(w) * w->groups, is_needed = !w->codebook && !w->trellis && field[ZERO_POINT] != Py_None;
    if (!read_group_values(field, ZERO_POINT, is_needed, is_float, w, &data, &w->zero_dtype)) return 0;
    w->zero_point = is_float ? NULL : data, w->float_zero = is_float ? data : NULL;
    return 1;
}

static int read_scales(PyObject *const *field, hq_weight *w) {
    static const hq_codebook uniform = {.scale_code = HQ_SCALE_FLOAT};
    const hq_codebook *codebook = w->codebook ? w->codebook : &uniform;
    const int is_float = codebook->scale_code == HQ_SCALE_FLOAT;
    const int64_t rows = padded_rows(w), super_size = hq_dtype_size(codebook->super_dtype);
    const void *shift;
    long long super_bytes;
    if (!read_bytes_of(field[SUPER_SCALE], &super_bytes)) return 0;
    w->supers = super_bytes < rows * super_size ? 1 : super_bytes / (rows * super_size);
    w->super_span = w->groups / w->supers;
    const int has_own_offset = codebook->has_offset && codebook->scale_code != HQ_SCALE_NIBBLES;
    if (!require(w->groups % w->supers == 0, "super_scale does not share out the groups") ||
        !read_group_values(field, SCALE, 1, is_float, w, &w->scale, &w->scale_dtype) ||
        !read_group_values(field, GROUP_OFFSET, has_own_offset, is_float, w, &w->offset, &w->offset_dtype) ||
        !read_part(field, SUPER_SCALE, codebook->has_supers, rows * w->supers, super_size, &w->super_scale) ||
        !read_part(field, SUPER_OFFSET, codebook->has_supers && codebook->has_offset, rows * w->supers, super_size,
                   &w->super_offset) ||
        !read_part(field, SCALE_SHIFT, codebook->scale_code == HQ_SCALE_TABLE, rows, 4, &shift))
        return 0;
    w->scale_shift = shift;
    return 1;
}

/* `field` is indexed by the names from GROUP_OFFSET on. A stack has an input scale for each `height` outputs;
 * for a single matrix, `height` is 0. */
static int read_fields(PyObject *const *field, int64_t height, hq_weight *w) {
    void *codes, *input_scale;
    const void *column_scale;
    if (!read_shape(field + OUT_FEATURES, w) || !read_codebook(field[CODEBOOK], w) ||
        !read_int(field[GROUP_SIZE], "group_size", 1, w->in, &w->group_size) ||
        !require(!height || (height % 8 == 0 && w->out % height == 0), "experts must be whole tiles"))
        return 0;
    w->groups = hq_ceil_div(w->in, w->group_size);
    const int64_t matrices = height ? w->out / height : 1;
    if (!read_tensor(field[QWEIGHT], "qweight", tile_bytes(w), 4, &codes) || !read_scales(field, w) ||
        !read_zero_points(field, w) ||
        !read_optional(field[INPUT_SCALE], "input_scale", matrices * 4 * w->in, 4, &input_scale) ||
        !read_part(field, COLUMN_SCALE, w->trellis != NULL, matrices * w->in, 4, &column_scale) ||
        !require(!w->trellis || (input_scale && w->groups == 1), "trellis codes have an input scale, and one group"))
        return 0;
    w->codes = codes, w->input_scale = input_scale, w->column_scale = column_scale;
    w->gain = (float)PyFloat_AsDouble(field[GAIN]);
    return !PyErr_Occurred();
}

/* Reads a ResidentWeight by the names of its fields. It is a named tuple, so it keeps them alive for the call. */
static int read_weight(PyObject *weight, int64_t height, hq_weight *w) {
    PyObject *field[NAME_COUNT], *extra;
    if (!require(PyTuple_Check(weight), "the weight must be a ResidentWeight") ||
        !(extra = PyObject_GetAttr(weight, names[EXTRA])))
        return 0;
    int name = QWEIGHT, is_read = require(PyDict_Check(extra), "extra must be a dict");
    for (int each = GROUP_OFFSET; is_read && each < QWEIGHT; each++)
        if (!(field[each] = PyDict_GetItem(extra, names[each]))) field[each] = Py_None;
    while (is_read && name < NAME_COUNT && (field[name] = PyObject_GetAttr(weight, names[name]))) name++;
    is_read = name == NAME_COUNT && read_fields(field, height, w);
    while (name > QWEIGHT) Py_DECREF(field[--name]);
    Py_DECREF(extra);
    return is_read;
}
