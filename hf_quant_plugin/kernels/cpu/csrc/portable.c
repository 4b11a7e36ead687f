/* Plain C, for any little-endian CPU. The loops have fixed lengths, so that compilers vectorise them. */
#define HQ_NO_UNROLL 1
#include "internal.h"

typedef struct { uint32_t row[8]; } bytes;
typedef struct { int32_t row[8]; } dots;
typedef struct { float row[8]; } floats;

#define EACH_ROW(type, value)                      \
    type result;                                   \
    for (int r = 0; r < 8; r++) result.row[r] = value; \
    return result

HQ_INLINE void prefetch(uintptr_t address) { (void)address; }

HQ_INLINE float from_f16(uint32_t half) {
    const uint32_t exponent = half & 0x7c00, shifted = (half & 0x7fff) << 13;
    const float magnitude = exponent == 0 ? (float)(half & 0x3ff) * 0x1p-24f
                                          : bits_float(shifted + (exponent == 0x7c00 ? 0x70000000u : 0x38000000u));
    return bits_float(float_bits(magnitude) | (half & 0x8000) << 16);
}

HQ_INLINE uint16_t to_f16(float value) {
    const uint32_t sign = float_bits(value) >> 16 & 0x8000, magnitude = float_bits(value) & 0x7fffffff;
    if (magnitude >= 0x47800000) return (uint16_t)(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
    /* Below 2^-14, adding 0.5 rounds to a multiple of 2^-24, which is the subnormal's mantissa. */
    if (magnitude < 0x38800000) return (uint16_t)(sign | (float_bits(bits_float(magnitude) + 0.5f) - 0x3f000000));
    return (uint16_t)(sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

HQ_INLINE floats floats_load(const float *from) { EACH_ROW(floats, from[r]); }
HQ_INLINE void floats_store(float *to, floats v) { memcpy(to, v.row, 32); }
HQ_INLINE floats floats_all(float value) { EACH_ROW(floats, value); }
HQ_INLINE floats floats_mul(floats a, floats b) { EACH_ROW(floats, a.row[r] * b.row[r]); }
HQ_INLINE floats floats_add(floats a, floats b) { EACH_ROW(floats, a.row[r] + b.row[r]); }
HQ_INLINE floats floats_sub(floats a, floats b) { EACH_ROW(floats, a.row[r] - b.row[r]); }
HQ_INLINE floats floats_fma(floats a, floats b, floats c) { EACH_ROW(floats, a.row[r] * b.row[r] + c.row[r]); }
HQ_INLINE floats floats_from_u8(const uint8_t *from) { EACH_ROW(floats, from[r]); }
HQ_INLINE floats floats_from_i8(const uint8_t *from) { EACH_ROW(floats, (int8_t)from[r]); }
HQ_INLINE floats floats_from_nibbles(const uint8_t *from, int shift) { EACH_ROW(floats, (float)(from[r] >> shift & 15)); }
HQ_INLINE floats floats_from_e8m0(const uint8_t *from) { EACH_ROW(floats, bits_float(from[r] ? (uint32_t)from[r] << 23 : 1u << 22)); }
HQ_INLINE floats floats_from_f16(const uint16_t *from) { EACH_ROW(floats, from_f16(from[r])); }
HQ_INLINE floats floats_from_bf16(const uint16_t *from) { EACH_ROW(floats, bits_float((uint32_t)from[r] << 16)); }
HQ_INLINE void floats_to_f16(uint16_t *to, floats v) {
    for (int r = 0; r < 8; r++) to[r] = to_f16(v.row[r]);
}

HQ_INLINE floats floats_min(floats a, floats b) { EACH_ROW(floats, a.row[r] < b.row[r] ? a.row[r] : b.row[r]); }
HQ_INLINE floats floats_max(floats a, floats b) { EACH_ROW(floats, a.row[r] > b.row[r] ? a.row[r] : b.row[r]); }
HQ_INLINE floats floats_div(floats a, floats b) { EACH_ROW(floats, a.row[r] / b.row[r]); }
HQ_INLINE floats floats_to_exponent(floats v) { EACH_ROW(floats, bits_float(float_bits(v.row[r]) << 23)); }
HQ_INLINE float total_of(const float *v) { return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])); }
HQ_INLINE floats floats_totals(const floats *v) { EACH_ROW(floats, total_of(v[r].row)); }
HQ_INLINE uint64_t floats_less(floats a, floats b) {
    uint32_t bits = 0;
    for (int r = 0; r < 8; r++) bits |= a.row[r] < b.row[r] ? 1u << r : 0;
    return bits;
}
HQ_INLINE floats floats_take(floats a, const int32_t *index) { EACH_ROW(floats, a.row[index[r]]); }
HQ_INLINE floats floats_zip(floats a, floats b, int half) { EACH_ROW(floats, (r % 2 ? b : a).row[4 * half + r / 2]); }

HQ_INLINE bytes bytes_load(const uint8_t *from) { EACH_ROW(bytes, ((const uint32_t *)from)[r]); }
HQ_INLINE bytes bytes_or(bytes a, bytes b) { EACH_ROW(bytes, a.row[r] | b.row[r]); }
HQ_INLINE bytes bytes_xor(bytes a, bytes b) { EACH_ROW(bytes, a.row[r] ^ b.row[r]); }
HQ_INLINE bytes bytes_mask(bytes v, int mask) { EACH_ROW(bytes, v.row[r] & (uint32_t)mask * plane_mask(1)); }
HQ_INLINE bytes bytes_shift(bytes v, int left) { EACH_ROW(bytes, left < 0 ? v.row[r] >> -left : v.row[r] << left); }
HQ_INLINE bytes bytes_rows_back(bytes v, bytes before, int lag) { EACH_ROW(bytes, (r < lag ? before : v).row[(r + 8 - lag) % 8]); }
HQ_INLINE bytes bytes_choose(bytes a, bytes b, bytes plane, int bit) {
    EACH_ROW(bytes, a.row[r] ^ ((a.row[r] ^ b.row[r]) & (plane.row[r] >> bit & plane_mask(1)) * 255));
}
HQ_INLINE bytes bytes_field(bytes v, int from, int to, int width) {
    EACH_ROW(bytes, (v.row[r] >> from & plane_mask(width)) << to);
}
HQ_INLINE floats bytes_input(bytes v, int64_t input) { EACH_ROW(floats, (float)(int32_t)(v.row[r] >> 8 * input & 255)); }
HQ_INLINE bytes bytes_look_up(bytes v, bytes table) {
    uint8_t *codes = (uint8_t *)v.row;
    for (int i = 0; i < 32; i++) codes[i] = ((const uint8_t *)table.row)[codes[i]];
    return v;
}
HQ_INLINE floats bytes_level(bytes v, int input, const float *table) { EACH_ROW(floats, table[v.row[r] >> 8 * input & 15]); }
HQ_INLINE void bytes_e4m3(bytes v, floats *levels) {
    for (int j = 0; j < 4; j++)
        for (int r = 0; r < 8; r++) levels[j].row[r] = from_f16((v.row[r] >> 8 * j & 128) << 8 | (v.row[r] >> 8 * j & 127) << 7);
}

#define ONE_WAY_TO_SUM 1
HQ_INLINE int32_t dots_seed(int32_t low, int32_t high, int code_bits, int bits) {
    (void)bits;
    return -(1 << (code_bits - 1)) * (low + high);
}
HQ_INLINE dots dots_start(int32_t seed) { EACH_ROW(dots, seed); }
HQ_INLINE dots dots_add(dots sums, bytes codes, const int8_t *four, int bits) {
    (void)bits;
#define PRODUCT(j) ((int32_t)(codes.row[r] >> 8 * j & 255) * four[j])
    EACH_ROW(dots, sums.row[r] + PRODUCT(0) + PRODUCT(1) + PRODUCT(2) + PRODUCT(3));
}
HQ_INLINE floats dots_finish(dots sums, int bits) {
    (void)bits;
    EACH_ROW(floats, (float)sums.row[r]);
}

#include "routines.h"
#include "vectors.h"
#include "viterbi.h"

const hq_products hq_portable_products = {prepare, multiply, dense_row, search, .pairs_slots = 0};
const hq_vectors hq_portable_vectors = VECTOR_ROUTINES;
