/* Works out the scale and offset of each group, for a weight with a codebook. routines.h includes it.
 * tensor/codebooks/scaled.py has the same formulas. They multiply in the same order, and so agree to the bit. */

/* Eight bytes of FP8 (E4M3). Moved into an fp16, a code's bits stand for its value / 256. */
HQ_INLINE floats floats_from_e4m3(const uint8_t *codes) {
    uint16_t halves[8];
    for (int r = 0; r < 8; r++) halves[r] = (uint16_t)((uint16_t)(int8_t)codes[r] << 7 & 0xbf80);
    return floats_mul(floats_from_f16(halves), floats_all(256.0f));
}

/* The first level of a tile's scales in one group. `at` counts groups from the start of the weight. */
HQ_INLINE floats scale_level(const hq_weight *w, int64_t at, hq_scale_code scale_code) {
    const uint8_t *codes = (const uint8_t *)w->scale + 8 * at;
    float values[8];
    switch (scale_code) {
    case HQ_SCALE_FLOAT: return group_floats(w->scale, w->scale_dtype, at);
    case HQ_SCALE_INT8: return floats_from_i8(codes);
    case HQ_SCALE_NIBBLES: return floats_from_nibbles(codes, 0);
    case HQ_SCALE_E4M3: return floats_from_e4m3(codes);
    case HQ_SCALE_E8M0: return floats_from_e8m0(codes);
    default:
        for (int r = 0; r < 8; r++) values[r] = w->codebook->scale_levels[codes[r]];
        return floats_load(values);
    }
}

HQ_INLINE floats offset_level(const hq_weight *w, int64_t at, hq_scale_code scale_code) {
    if (scale_code == HQ_SCALE_NIBBLES) return floats_from_nibbles((const uint8_t *)w->scale + 8 * at, 4);
    if (scale_code == HQ_SCALE_INT8) return floats_from_i8((const uint8_t *)w->offset + 8 * at);
    return group_floats(w->offset, w->offset_dtype, at);
}

HQ_INLINE void decode_groups_as(const hq_weight *w, int64_t tile, int64_t group, int64_t count, floats *scale,
                                floats *offset, hq_scale_code scale_code) {
    const hq_codebook *codebook = w->codebook;
    const int has_offset = scale_code <= HQ_SCALE_NIBBLES && codebook->has_offset;
    /* Sizes are below 2^31, and a 32-bit division is much the quicker on some CPUs. */
    const int64_t first = tile * w->groups + group, span = w->super_span;
    int64_t super = (uint32_t)group / (uint32_t)span;
    const floats shift = w->scale_shift ? floats_load(w->scale_shift + 8 * tile) : floats_all(0.0f);
    for (int64_t i = 0; i < count; super++) {
        const int64_t end = hq_min(count, (super + 1) * span - group), at = tile * w->supers + super;
        const floats one = floats_all(1.0f);
        const floats super_scale = w->super_scale ? group_floats(w->super_scale, codebook->super_dtype, at) : one;
        const floats super_offset = w->super_offset ? group_floats(w->super_offset, codebook->super_dtype, at) : one;
        for (; i < end; i++) {
            scale[i] = floats_mul(scale_level(w, first + i, scale_code), super_scale);
            if (scale_code == HQ_SCALE_TABLE) scale[i] = floats_fma(scale[i], one, shift);
            offset[i] = has_offset ? floats_mul(offset_level(w, first + i, scale_code), super_offset) : floats_all(0.0f);
        }
    }
}

/* Fills `scale` and `offset` for `count` groups of a tile, from `group` on. */
static void decode_groups(const hq_weight *w, int64_t tile, int64_t group, int64_t count, floats *scale, floats *offset) {
#define CASE(code) \
    case code: decode_groups_as(w, tile, group, count, scale, offset, code); break;
    switch (w->codebook->scale_code) {
        CASE(HQ_SCALE_FLOAT) CASE(HQ_SCALE_INT8) CASE(HQ_SCALE_NIBBLES) CASE(HQ_SCALE_E4M3) CASE(HQ_SCALE_E8M0)
        CASE(HQ_SCALE_TABLE)
    }
#undef CASE
}
