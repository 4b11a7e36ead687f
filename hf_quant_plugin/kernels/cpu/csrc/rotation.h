/* The Hadamard rotation of tensor/rotation.py, as part of values.h. */

/* Sylvester's matrix of 64 is that of 8 within each vector, and then across eight vectors. */
HQ_INLINE void rotate_block(float *values) {
#define P 0.125f
#define M -0.125f
    static const float signs[8][8] = {{P, P, P, P, P, P, P, P}, {P, M, P, M, P, M, P, M}, {P, P, M, M, P, P, M, M},
                                      {P, M, M, P, P, M, M, P}, {P, P, P, P, M, M, M, M}, {P, M, P, M, M, P, M, P},
                                      {P, P, M, M, M, M, P, P}, {P, M, M, P, M, P, P, M}};
#undef P
#undef M
    floats vectors[8];
    HQ_UNROLL
    for (int v = 0; v < 8; v++) {
        vectors[v] = floats_mul(floats_load(signs[0]), floats_all(values[8 * v]));
        HQ_UNROLL
        for (int j = 1; j < 8; j++) vectors[v] = floats_fma(floats_load(signs[j]), floats_all(values[8 * v + j]), vectors[v]);
    }
    HQ_UNROLL
    for (int span = 1; span < 8; span *= 2) {
        HQ_UNROLL
        for (int v = 0; v < 8; v++) {
            if (v & span) continue;
            const floats first = vectors[v], second = vectors[v + span];
            vectors[v] = floats_add(first, second), vectors[v + span] = floats_sub(first, second);
        }
    }
    HQ_UNROLL
    for (int v = 0; v < 8; v++) floats_store(values + 8 * v, vectors[v]);
}

static void rotate_short_block(float *values, int size) {
    for (int span = 1; span < size; span *= 2)
        for (int i = 0; i < size; i++) {
            if (i & span) continue;
            const float first = values[i] * 0.70710678f, second = values[i + span] * 0.70710678f;
            values[i] = first + second, values[i + span] = first - second;
        }
}

/* Rotates in place: whole blocks, and then what is left in falling powers of two. */
static void rotate(float *values, int64_t count) {
    for (; count >= HQ_ROTATION; count -= HQ_ROTATION, values += HQ_ROTATION) rotate_block(values);
    for (int size = HQ_ROTATION / 2; count && size; size /= 2)
        if (count & size) rotate_short_block(values, size), values += size;
}
