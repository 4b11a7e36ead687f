/* The vector operations that neon.c and i8mm.c share. */

typedef struct { uint8x16_t low, high; } bytes;
typedef struct { int32x4_t low, high; } dots;
typedef struct { float32x4_t low, high; } floats;

HQ_INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }

HQ_INLINE floats floats_load(const float *from) { return (floats){vld1q_f32(from), vld1q_f32(from + 4)}; }
HQ_INLINE void floats_store(float *to, floats v) { vst1q_f32(to, v.low), vst1q_f32(to + 4, v.high); }
HQ_INLINE floats floats_all(float value) { return (floats){vdupq_n_f32(value), vdupq_n_f32(value)}; }
HQ_INLINE floats floats_mul(floats a, floats b) { return (floats){vmulq_f32(a.low, b.low), vmulq_f32(a.high, b.high)}; }
HQ_INLINE floats floats_add(floats a, floats b) { return (floats){vaddq_f32(a.low, b.low), vaddq_f32(a.high, b.high)}; }
HQ_INLINE floats floats_sub(floats a, floats b) { return (floats){vsubq_f32(a.low, b.low), vsubq_f32(a.high, b.high)}; }
HQ_INLINE floats floats_fma(floats a, floats b, floats c) {
    return (floats){vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}
HQ_INLINE floats floats_from_i16(int16x8_t wide) {
    return (floats){vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))), vcvtq_f32_s32(vmovl_high_s16(wide))};
}
HQ_INLINE floats floats_from_u8(const uint8_t *from) { return floats_from_i16(vreinterpretq_s16_u16(vmovl_u8(vld1_u8(from)))); }
HQ_INLINE floats floats_from_i8(const uint8_t *from) { return floats_from_i16(vmovl_s8(vld1_s8((const int8_t *)from))); }
HQ_INLINE floats floats_from_nibbles(const uint8_t *from, int shift) {
    const uint8x8_t nibbles = shift ? vshr_n_u8(vld1_u8(from), 4) : vand_u8(vld1_u8(from), vdup_n_u8(15));
    return floats_from_i16(vreinterpretq_s16_u16(vmovl_u8(nibbles)));
}
HQ_INLINE floats floats_from_e8m0(const uint8_t *from) {
    const uint16x8_t halves = vmaxq_u16(vshll_n_u8(vld1_u8(from), 7), vdupq_n_u16(1 << 6)); /* 2^-127 is subnormal */
    return (floats){vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(halves), 16)),
                    vreinterpretq_f32_u32(vshll_high_n_u16(halves, 16))};
}
HQ_INLINE floats floats_from_f16(const uint16_t *from) {
    const float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(from));
    return (floats){vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}
HQ_INLINE floats floats_from_bf16(const uint16_t *from) {
    const uint16x8_t halves = vld1q_u16(from);
    return (floats){vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(halves), 16)),
                    vreinterpretq_f32_u32(vshll_high_n_u16(halves, 16))};
}
HQ_INLINE void floats_to_f16(uint16_t *to, floats v) {
    vst1q_u16(to, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(v.low), v.high)));
}

HQ_INLINE floats floats_min(floats a, floats b) { return (floats){vminq_f32(a.low, b.low), vminq_f32(a.high, b.high)}; }
HQ_INLINE floats floats_max(floats a, floats b) { return (floats){vmaxq_f32(a.low, b.low), vmaxq_f32(a.high, b.high)}; }
HQ_INLINE floats floats_div(floats a, floats b) { return (floats){vdivq_f32(a.low, b.low), vdivq_f32(a.high, b.high)}; }
HQ_INLINE float32x4_t half_to_exponent(float32x4_t v) { return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(v), 23)); }
HQ_INLINE floats floats_to_exponent(floats v) { return (floats){half_to_exponent(v.low), half_to_exponent(v.high)}; }
HQ_INLINE float32x4_t four_totals(const floats *v) {
    const float32x4_t first = vpaddq_f32(vaddq_f32(v[0].low, v[0].high), vaddq_f32(v[1].low, v[1].high));
    return vpaddq_f32(first, vpaddq_f32(vaddq_f32(v[2].low, v[2].high), vaddq_f32(v[3].low, v[3].high)));
}
HQ_INLINE floats floats_totals(const floats *v) { return (floats){four_totals(v), four_totals(v + 4)}; }
HQ_INLINE uint64_t floats_less(floats a, floats b) {
    static const uint16_t places[8] = {1, 2, 4, 8, 16, 32, 64, 128};
    const uint16x8_t less = vmovn_high_u32(vmovn_u32(vcltq_f32(a.low, b.low)), vcltq_f32(a.high, b.high));
    return vaddvq_u16(vandq_u16(less, vld1q_u16(places)));
}
HQ_INLINE floats floats_take(floats a, const int32_t *index) { /* each half of `a`, and of `index`, is the same */
    const uint32x4_t picks = vmlaq_n_u32(vdupq_n_u32(0x03020100), vreinterpretq_u32_s32(vld1q_s32(index)), 0x04040404);
    const float32x4_t half = vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(a.low), vreinterpretq_u8_u32(picks)));
    return (floats){half, half};
}
HQ_INLINE floats floats_zip(floats a, floats b, int half) {
    const float32x4_t x = half ? a.high : a.low, y = half ? b.high : b.low;
    return (floats){vzip1q_f32(x, y), vzip2q_f32(x, y)};
}

HQ_INLINE bytes bytes_load(const uint8_t *from) { return (bytes){vld1q_u8(from), vld1q_u8(from + 16)}; }
HQ_INLINE bytes bytes_or(bytes a, bytes b) { return (bytes){vorrq_u8(a.low, b.low), vorrq_u8(a.high, b.high)}; }
HQ_INLINE bytes bytes_xor(bytes a, bytes b) { return (bytes){veorq_u8(a.low, b.low), veorq_u8(a.high, b.high)}; }
HQ_INLINE bytes bytes_mask(bytes v, int mask) { return (bytes){v.low & (uint8_t)mask, v.high & (uint8_t)mask}; }
HQ_INLINE bytes bytes_shift(bytes v, int left) {
    const int8x16_t by = vdupq_n_s8((int8_t)left);
    return (bytes){vshlq_u8(v.low, by), vshlq_u8(v.high, by)};
}
HQ_INLINE bytes bytes_rows_back(bytes v, bytes before, int lag) {
    if (lag == 1) return (bytes){vextq_u8(before.high, v.low, 12), vextq_u8(v.low, v.high, 12)};
    if (lag == 2) return (bytes){vextq_u8(before.high, v.low, 8), vextq_u8(v.low, v.high, 8)};
    return lag == 4 ? (bytes){before.high, v.low} : (bytes){vextq_u8(before.low, before.high, 8), vextq_u8(before.high, v.low, 8)};
}
HQ_INLINE bytes bytes_choose(bytes a, bytes b, bytes plane, int bit) {
    const uint8x16_t mask = vdupq_n_u8((uint8_t)(1 << bit));
    return (bytes){vbslq_u8(vtstq_u8(plane.low, mask), b.low, a.low), vbslq_u8(vtstq_u8(plane.high, mask), b.high, a.high)};
}
HQ_INLINE uint8x16_t half_field(uint8x16_t v, int from, int to, int width) {
    if (from > to) v = v >> (uint8_t)(from - to);
    if (from < to) v = v << (uint8_t)(to - from);
    return to == 0 && from + width == 8 ? v : vandq_u8(v, vdupq_n_u8((uint8_t)(((1 << width) - 1) << to)));
}
HQ_INLINE bytes bytes_field(bytes v, int from, int to, int width) {
    return (bytes){half_field(v.low, from, to, width), half_field(v.high, from, to, width)};
}
HQ_INLINE float32x4_t half_input(uint8x16_t v, int64_t input) {
    const uint32x4_t shifted = vshlq_u32(vreinterpretq_u32_u8(v), vdupq_n_s32(-8 * (int)input));
    return vcvtq_f32_u32(vandq_u32(shifted, vdupq_n_u32(255)));
}
HQ_INLINE floats bytes_input(bytes v, int64_t input) {
    return (floats){half_input(v.low, input), half_input(v.high, input)};
}
HQ_INLINE bytes bytes_look_up(bytes v, bytes table) {
    return (bytes){vqtbl1q_u8(table.low, v.low), vqtbl1q_u8(table.low, v.high)};
}
HQ_INLINE float32x4_t half_level(uint8x16_t v, int input, const float *table) {
    const uint8_t *at = (const uint8_t *)table;
    const uint8x16x4_t levels = {{vld1q_u8(at), vld1q_u8(at + 16), vld1q_u8(at + 32), vld1q_u8(at + 48)}};
    const uint32x4_t codes = vandq_u32(vshlq_u32(vreinterpretq_u32_u8(v), vdupq_n_s32(-8 * input)), vdupq_n_u32(15));
    const uint32x4_t picks = vmlaq_n_u32(vdupq_n_u32(0x03020100), codes, 0x04040404);
    return vreinterpretq_f32_u8(vqtbl4q_u8(levels, vreinterpretq_u8_u32(picks)));
}
HQ_INLINE floats bytes_level(bytes v, int input, const float *table) {
    return (floats){half_level(v.low, input, table), half_level(v.high, input, table)};
}
HQ_INLINE void bytes_e4m3(bytes v, floats *levels) {
    /* Picks each input's bytes into the top of an fp16, and shifts the exponent into place. Index 255 gives zero. */
    static const uint16_t first_input[8] = {0x00ff, 0x04ff, 0x08ff, 0x0cff, 0x10ff, 0x14ff, 0x18ff, 0x1cff};
    const uint8x16x2_t rows = {{v.low, v.high}};
    for (int j = 0; j < 4; j++) {
        const uint16x8_t picks = vaddq_u16(vld1q_u16(first_input), vdupq_n_u16((uint16_t)(j << 8)));
        const int16x8_t wide = vreinterpretq_s16_u8(vqtbl2q_u8(rows, vreinterpretq_u8_u16(picks)));
        const float16x8_t halves = vreinterpretq_f16_s16(vandq_s16(vshrq_n_s16(wide, 1), vdupq_n_s16(-0x4080)));
        levels[j] = (floats){vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
    }
}

/* sdot reads codes as signed, so those of 8 bits are centred first; the seed centres the others.
 * Older compilers offer the intrinsic only when the whole build targets the extension. */
HQ_INLINE int32x4_t half_dot(int32x4_t sums, uint8x16_t codes, int32x4_t x, int bits) {
    if (bits == 8) codes = veorq_u8(codes, vdupq_n_u8(128));
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(x));
    return sums;
}
HQ_INLINE int32_t dots_seed(int32_t low, int32_t high, int code_bits, int bits) {
    return bits == 8 ? 0 : -(1 << (code_bits - 1)) * (low + high);
}
HQ_INLINE dots dots_start(int32_t seed) { return (dots){vdupq_n_s32(seed), vdupq_n_s32(seed)}; }
HQ_INLINE dots dots_add(dots sums, bytes codes, const int8_t *four, int bits) {
    const int32x4_t x = vdupq_n_s32(four_bytes(four));
    return (dots){half_dot(sums.low, codes.low, x, bits), half_dot(sums.high, codes.high, x, bits)};
}
HQ_INLINE floats dots_finish(dots sums, int bits) {
    (void)bits;
    return (floats){vcvtq_f32_s32(sums.low), vcvtq_f32_s32(sums.high)};
}
