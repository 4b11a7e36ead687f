/* Reads the steps of a program, as part of module.c. cpu/steps.py has the tuples, whose fields are named there. */

/* A stack of experts has `height` outputs for each. For a single matrix, `height` is 0. */
static int read_packed(watchlist *w, PyObject *parameters, PyObject *state, int64_t height, hq_layer *layer) {
    PyObject *field[NAME_COUNT];
    long long dimensions;
    for (int name = GROUP_OFFSET; name < NAME_COUNT; name++)
        if (!watch(w, name < OUT_FEATURES ? parameters : state, names[name], name < OUT_FEATURES, field + name)) return 0;
    void *order;
    if (!read_fields(field, height, &layer->w) || !read_member(field[QWEIGHT], names[NDIM], 0, &dimensions) ||
        !require(dimensions == 4, "qweight is not in tiles") || !watch(w, state, names[INT8], 0, field + INT8) ||
        !read_flag(field[INT8], &layer->int8) || !watch_floats(w, parameters, names[BIAS], "bias", layer->w.out, &layer->bias) ||
        !watch(w, parameters, names[INPUT_ORDER], 1, field + INPUT_ORDER) ||
        !require(!height || field[INPUT_ORDER] == Py_None, "the experts' inputs are reordered") ||
        !read_optional(field[INPUT_ORDER], "input_order", 4 * layer->w.in, 4, &order))
        return 0;
    layer->order = order;
    return 1;
}

static int read_adapter(watchlist *w, PyObject *tuple, hq_layer *layer) {
    PyObject *items[5], *scale;
    hq_adapter *adapter = &layer->adapter;
    adapter->rank = 0;
    return tuple == Py_None ||
           (unpack(tuple, "an adapter", 5, items) && read_int(items[2], "an adapter's rank", 1, MAX_SIZE, &adapter->rank) &&
            watch_floats(w, items[0], names[WEIGHT], "lora_A", adapter->rank * layer->w.in, &adapter->a) &&
            watch_floats(w, items[1], names[WEIGHT], "lora_B", layer->w.out * adapter->rank, &adapter->b) &&
            require(adapter->a.data && adapter->b.data, "an adapter has no weight") && watch(w, items[3], items[4], 0, &scale) &&
            read_float(scale, &adapter->scale));
}

static int read_layer(watchlist *w, PyObject *tuple, hq_layer *layer) {
    PyObject *items[3];
    hq_weight *sizes = &layer->w;
    if (!unpack(tuple, "a layer", 3, items)) return 0;
    if (PyDict_Check(items[1])) return read_packed(w, items[0], items[1], 0, layer) && read_adapter(w, items[2], layer);
    return read_int(items[1], "out_features", 1, MAX_SIZE, &sizes->out) && read_int(items[2], "in_features", 1, MAX_SIZE, &sizes->in) &&
           watch_floats(w, items[0], names[WEIGHT], "a dense weight", sizes->out * sizes->in, &layer->dense) &&
           require(layer->dense.data != NULL, "a dense layer has no weight") &&
           watch_floats(w, items[0], names[BIAS], "bias", sizes->out, &layer->bias);
}

static int read_layers(watchlist *w, PyObject *tuple, Py_ssize_t most, hq_layers *layers) {
    const Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0 || !require(count <= most, "too many layers")) return 0;
    layers->count = (int)count, layers->in = layers->out = 0;
    for (int i = 0; i < count; i++) {
        hq_layer *layer = layers->layer + i;
        if (!read_layer(w, PyTuple_GetItem(tuple, i), layer) ||
            !require(layer->w.in == layers->layer[0].w.in, "the layers differ in their inputs"))
            return 0;
        layers->in = layer->w.in, layers->out += layer->w.out;
    }
    return 1;
}

static int read_norm(watchlist *w, PyObject *tuple, int64_t values, hq_norm *norm) {
    PyObject *items[7];
    norm->width = 0;
    return tuple == Py_None ||
           (unpack(tuple, "a norm", 7, items) && read_int(items[3], "a norm's width", 1, values, &norm->width) &&
            require(values % norm->width == 0, "a norm's width does not divide its input") &&
            watch_floats(w, items[0], items[1], "a norm's weight", norm->width, &norm->weight) &&
            watch_floats(w, items[0], items[2], "a norm's bias", norm->width, &norm->bias) && read_float(items[4], &norm->eps) &&
            read_float(items[5], &norm->offset) && read_flag(items[6], &norm->centre));
}

static int read_activation(PyObject *number, hq_activation *activation) {
    int64_t value;
    if (!read_int(number, "activation", HQ_SILU, HQ_QUICK_GELU, &value)) return 0;
    *activation = (hq_activation)value;
    return 1;
}

static int require_chain(int64_t gate_and_up, int64_t inner) {
    return require(inner && (gate_and_up == inner || gate_and_up == 2 * inner), "the layers do not chain");
}

static int read_mlp(watchlist *w, PyObject *tuple, hq_step *step) {
    PyObject *items[3];
    if (!unpack(tuple, "an MLP", 3, items) || !read_layers(w, items[0], 2, &step->first) ||
        !read_activation(items[1], &step->activation) || !read_layers(w, items[2], 1, &step->last))
        return 0;
    step->in = step->first.in, step->out = step->last.out;
    return require_chain(step->first.out, step->last.in);
}

static int read_scores(PyObject *tuple, hq_scores *scores) {
    PyObject *items[4];
    return unpack(tuple, "scores", 4, items) && read_float(items[0], &scores->scale) && read_float(items[1], &scores->cap) &&
           read_flag(items[2], &scores->is_causal) && read_float(items[3], &scores->if_no_key);
}

static int read_attention(watchlist *w, PyObject *tuple, hq_step *step) {
    PyObject *items[11];
    hq_attention *a = &step->attention;
    int64_t projection, rotary;
    if (!unpack(tuple, "attention", 11, items) || !read_int(items[0], "projection", HQ_QKV, HQ_KEYS_AND_VALUES, &projection) ||
        !read_layers(w, items[1], HQ_MOST_LAYERS, &step->first) || !read_layers(w, items[2], 1, &step->last) ||
        !read_int(items[3], "heads", 1, MAX_SIZE, &a->heads) || !read_int(items[4], "key_heads", 1, a->heads, &a->key_heads) ||
        !read_int(items[5], "head_dim", 1, MAX_SIZE, &a->width) || !read_scores(items[6], &a->scores) ||
        !read_norm(w, items[7], a->heads * a->width, &a->query_norm) || !read_norm(w, items[8], a->key_heads * a->width, &a->key_norm) ||
        !read_int(items[9], "rotary", HQ_HALVES, HQ_PAIRS_FROM_FIRST_HALF, &rotary) ||
        !read_int(items[10], "rotary_dim", 0, a->width, &a->rotary_dim))
        return 0;
    a->projection = (hq_projection)projection, a->rotary = (hq_rotary)rotary;
    step->in = step->first.in, step->out = step->last.out;
    const int64_t heads = (projection == HQ_KEYS_AND_VALUES ? 0 : a->heads) + (projection == HQ_QUERIES ? 0 : 2 * a->key_heads);
    return require(a->heads % a->key_heads == 0, "the key heads do not divide the heads") &&
           require(heads * a->width == step->first.out && a->heads * a->width == step->last.in, "the heads do not fit the layers");
}

static int read_stacks(watchlist *w, PyObject *tuple, hq_expert_stacks *stacks) {
    PyObject *items[3], *stack[2][3];
    hq_layer layers[2];
    int64_t heights[2];
    if (!unpack(tuple, "stacks", 3, items) || !read_activation(items[1], &stacks->activation)) return 0;
    for (int i = 0; i < 2; i++)
        if (!unpack(items[2 * i], "a stack", 3, stack[i]) || !read_int(stack[i][2], "height", 8, MAX_SIZE, heights + i) ||
            !read_packed(w, stack[i][0], stack[i][1], heights[i], layers + i))
            return 0;
    stacks->first = layers[0].w, stacks->last = layers[1].w, stacks->int8 = layers[0].int8;
    stacks->first_height = heights[0], stacks->last_height = heights[1];
    return require(layers[0].int8 == layers[1].int8, "the stacks differ in int8_activations") &&
           require(layers[0].w.out / heights[0] == layers[1].w.out / heights[1], "the stacks differ in their experts") &&
           require_chain(heights[0], layers[1].w.in);
}

static int read_entry(watchlist *w, PyObject *tuple, const char *name, int64_t count, hq_floats *values) {
    PyObject *items[2];
    *values = (hq_floats){NULL, HQ_F32};
    return tuple == Py_None || (unpack(tuple, name, 2, items) && watch_floats(w, items[0], items[1], name, count, values) &&
                                require(values->data != NULL, "a router's tensor is gone"));
}

static int read_router(watchlist *w, PyObject *tuple, int64_t in, hq_router *router) {
    PyObject *items[9];
    return unpack(tuple, "a router", 9, items) && require(items[0] != Py_None, "a router has no weight") &&
           read_entry(w, items[0], "the router's weight", router->experts * in, &router->weight) &&
           read_entry(w, items[1], "the router's bias", router->experts, &router->bias) &&
           read_entry(w, items[2], "the router's bias for choosing", router->experts, &router->choice_bias) &&
           read_flag(items[3], &router->is_sigmoid) && read_int(items[4], "groups", 1, router->experts, &router->groups) &&
           require(router->experts % router->groups == 0, "the groups do not divide the experts") &&
           read_int(items[5], "chosen groups", 1, router->groups, &router->chosen_groups) &&
           read_int(items[6], "chosen experts", 1, router->experts, &router->chosen) && read_flag(items[7], &router->normalises) &&
           read_float(items[8], &router->factor);
}

static int read_mixture(watchlist *w, PyObject *tuple, hq_step *step) {
    PyObject *items[4];
    hq_routed_experts *m = &step->mixture;
    if (!unpack(tuple, "a mixture", 4, items) || !read_stacks(w, items[1], &m->stacks)) return 0;
    const int64_t in = step->in = m->stacks.first.in, out = step->out = m->stacks.last_height;
    m->router.experts = m->stacks.first.out / m->stacks.first_height;
    return read_router(w, items[0], in, &m->router) && (items[2] == Py_None || read_mlp(w, items[2], step)) &&
           require(step->in == in && step->out == out, "the shared expert has other sizes than the rest") &&
           read_entry(w, items[3], "the shared expert's gate", in, &m->shared_gate);
}

static int read_residual(watchlist *w, PyObject *tuple, hq_step *step) {
    PyObject *items[4];
    step->adds_input = tuple != Py_None;
    return tuple == Py_None ||
           (unpack(tuple, "a residual", 4, items) && require(step->in == step->out, "the residual has another width") &&
            read_norm(w, items[0], step->in, &step->before) && read_norm(w, items[1], step->out, &step->after) &&
            read_float(items[2], &step->factor) && read_norm(w, items[3], step->out, &step->post));
}

/* `step` holds zeros. */
static int read_step(watchlist *w, PyObject *tuple, hq_step *step) {
    static int (*const read_body[])(watchlist *, PyObject *, hq_step *) = {read_mlp, read_attention, read_mixture};
    PyObject *items[4];
    int64_t kind;
    if (!unpack(tuple, "a step", 4, items) || !read_int(items[0], "a step's kind", HQ_MLP, HQ_MIXTURE, &kind)) return 0;
    step->kind = (hq_step_kind)kind;
    return read_body[kind](w, items[1], step) && read_residual(w, items[2], step) && read_flag(items[3], &step->ends_block);
}
