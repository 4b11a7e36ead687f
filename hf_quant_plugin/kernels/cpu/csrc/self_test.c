/* Checks an instruction set against the portable kernel, so that a fault in a compiler, an emulator or a CPU does
 * not give wrong numbers in silence. */
#include <math.h>

#include "internal.h"

enum { OUT = 24, IN = 128, GROUP = 64, ROWS = 9, HEADS = 2, WIDTH = 64, KEYS = 50 };

typedef struct {
    uint32_t codes[OUT * IN / 4];
    float scales[OUT * IN / GROUP], x[ROWS * IN], keys[KEYS * WIDTH];
} problem;

static uint32_t next_random(uint32_t *state) { return *state = *state * 1664525u + 1013904223u; }

static void fill_floats(float *values, size_t bytes, uint32_t *state) {
    for (size_t i = 0; i < bytes / 4; i++) values[i] = (float)(next_random(state) >> 8) / (1 << 23) - 1;
}

static int agree(const float *found, const float *expected, int64_t count) {
    float largest = 0;
    for (int64_t i = 0; i < count; i++) largest = fmaxf(largest, fabsf(expected[i]));
    for (int64_t i = 0; i < count; i++)
        if (!(fabsf(found[i] - expected[i]) <= 1e-4f * largest)) return 0;
    return 1;
}

static int products_agree(const hq_isa *const *isas, const problem *p, int bits, int64_t rows, int int8) {
    const hq_weight w = {.out = OUT, .in = IN, .group_size = GROUP, .groups = IN / GROUP, .bits = bits,
                         .codes = (const uint8_t *)p->codes, .scale = p->scales, .scale_dtype = HQ_F32, .gain = 1};
    float y[2][ROWS * OUT];
    for (int i = 0; i < 2; i++) {
        const hq_call call = {.rows = rows, .dtype = HQ_F32, .x = p->x, .y = y[i], .int8 = int8};
        if (hq_linear(isas[i], (hq_pool){NULL, 1}, &w, &call)) return 0;
    }
    return agree(y[0], y[1], rows * OUT);
}

/* The portable kernel writes the keys for both, as the last bit of a rotation may change a code. */
static int attention_agrees(const hq_isa *const *isas, const problem *p, int64_t tokens, hq_row_format format) {
    float rows[KEYS * WIDTH], y[2][ROWS * HEADS * WIDTH];
    for (int64_t key = 0; key < KEYS; key++) {
        memcpy(y[0], p->keys + key * WIDTH, 4 * WIDTH);
        hq_portable.vectors->store_row(y[0], WIDTH, format, (char *)rows + key * hq_row_bytes(format, WIDTH));
    }
    for (int i = 0; i < 2; i++) {
        const hq_attend_job job = {.batch = 1, .tokens = tokens, .heads = HEADS, .key_heads = 1, .width = WIDTH, .query = y[i],
                                   .kv = {(char *)rows, (char *)rows, format, KEYS, KEYS}, .scores = {.scale = 0.5f, .cap = 4}};
        memcpy(y[i], p->x, sizeof y[i]);
        if (hq_attend(isas[i], (hq_pool){NULL, 1}, &job)) return 0;
    }
    return agree(y[0], y[1], tokens * HEADS * WIDTH);
}

static int activations_agree(const hq_isa *const *isas, const problem *p, hq_activation activation) {
    float y[2][IN];
    for (int i = 0; i < 2; i++) isas[i]->vectors->activate(activation, p->x, p->keys, IN, y[i]);
    return agree(y[0], y[1], IN);
}

int hq_agrees_with_portable(const hq_isa *isa) {
    const hq_isa *const isas[2] = {isa, &hq_portable};
    uint32_t state = 1;
    problem p;
    int agrees = 1;
    if (isa == &hq_portable) return 1;
    for (int i = 0; i < OUT * IN / 4; i++) p.codes[i] = next_random(&state) >> 16, p.codes[i] |= next_random(&state) & 0xffff0000;
    fill_floats(p.scales, sizeof p.scales, &state), fill_floats(p.x, sizeof p.x, &state), fill_floats(p.keys, sizeof p.keys, &state);
    for (int64_t rows = 1; rows <= ROWS; rows += ROWS - 1) {
        for (int bits = 1; bits <= 8; bits++) agrees &= products_agree(isas, &p, bits, rows, 1);
        agrees &= products_agree(isas, &p, 4, rows, 0);
        for (int format = HQ_ROW_F32; format <= HQ_ROW_INT4; format++) agrees &= attention_agrees(isas, &p, rows, (hq_row_format)format);
    }
    for (int activation = HQ_SILU; activation <= HQ_QUICK_GELU; activation++) agrees &= activations_agree(isas, &p, (hq_activation)activation);
    return agrees;
}
