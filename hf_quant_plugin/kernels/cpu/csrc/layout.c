/* Moves codes between a checkpoint's bit stream and tiles. Loops over a tile's rows vectorise. */
#include "internal.h"

typedef struct {
    int64_t out, words, blocks;
    int bits, is_trellis, to_tiles;
    uint32_t *stream, *tiles;
} repack;

/* Where bit `bit` of a trellis code lies at a step: in which vector of the block, and how far up in each byte. */
HQ_INLINE int is_in_field(int bits, int bit) { return bits >= 3 && (bit == 1 || bit == 2); }
HQ_INLINE int trellis_vector(int bits, int bit, int step) { return is_in_field(bits, bit) ? 1 + step % 2 : bit; }
HQ_INLINE int trellis_shift(int bits, int bit, int step) { return is_in_field(bits, bit) ? step / 2 * 2 + bit - 1 : step; }

HQ_INLINE uint32_t trellis_step_codes(const uint32_t *words, int bits, int step) {
    uint32_t codes = 0;
    HQ_UNROLL
    for (int bit = 0; bit < bits; bit++)
        codes |= (words[8 * trellis_vector(bits, bit, step)] >> trellis_shift(bits, bit, step) & plane_mask(1)) << bit;
    return codes;
}

HQ_INLINE void block_to_tile(uint32_t stream[9][8], uint32_t *block, int bits, int is_trellis) {
    const uint32_t one = (1u << bits) - 1, two = (1u << 2 * bits) - 1;
    uint32_t planes[8][8] = {{0}};
    HQ_UNROLL
    for (int step = 0; step < 8; step++) {
        const int word = 4 * step * bits / 32, shift = 4 * step * bits % 32;
        for (int r = 0; r < 8; r++) {
            uint32_t codes = stream[word][r] >> shift;
            if (shift + 4 * bits > 32) codes |= stream[word + 1][r] << (32 - shift) % 32;
            codes = (codes & two) | (codes >> 2 * bits & two) << 16;
            codes = (codes & one * 0x10001u) | (codes >> bits & one * 0x10001u) << 8;
            HQ_UNROLL
            for (int bit = 0; bit < bits; bit++)
                if (is_trellis) planes[trellis_vector(bits, bit, step)][r] |= (codes >> bit & plane_mask(1)) << trellis_shift(bits, bit, step);
            HQ_UNROLL
            for (int width = 8; width; width /= 2)
                if (bits & width && !is_trellis)
                    planes[plane_vector(bits, width, step)][r] |=
                        (codes >> plane_start(bits, width) & plane_mask(width)) << plane_shift(width, step);
        }
    }
    memcpy(block, planes, 32 * (size_t)bits);
}

HQ_INLINE void block_to_stream(uint32_t stream[9][8], const uint32_t *block, int bits, int is_trellis) {
    HQ_UNROLL
    for (int step = 0; step < 8; step++) {
        const int word = 4 * step * bits / 32, shift = 4 * step * bits % 32;
        for (int r = 0; r < 8; r++) {
            uint32_t codes = is_trellis ? trellis_step_codes(block + r, bits, step) : step_codes(block + r, bits, step);
            codes = (codes & 0x00ff00ffu) | (codes >> 8 & 0x00ff00ffu) << bits;
            codes = (codes & 0xffffu) | (codes >> 16) << 2 * bits;
            stream[word][r] |= codes << shift;
            if (shift + 4 * bits > 32) stream[word + 1][r] |= codes >> (32 - shift) % 32;
        }
    }
}

HQ_INLINE void repack_block(const repack *job, uint32_t *at, uint32_t *block, int64_t rows, int64_t words, int bits) {
    uint32_t stream[9][8] = {{0}};
    if (job->to_tiles) {
        for (int64_t i = 0; i < words; i++)
            for (int64_t r = 0; r < rows; r++) stream[i][r] = at[r * job->words + i];
        if (bits <= HQ_MOST_TRELLIS_BITS && job->is_trellis)
            block_to_tile(stream, block, bits, 1);
        else
            block_to_tile(stream, block, bits, 0);
    } else {
        if (bits <= HQ_MOST_TRELLIS_BITS && job->is_trellis)
            block_to_stream(stream, block, bits, 1);
        else
            block_to_stream(stream, block, bits, 0);
        for (int64_t i = 0; i < words; i++)
            for (int64_t r = 0; r < rows; r++) at[r * job->words + i] = stream[i][r];
    }
}

HQ_INLINE void repack_tile_as(const repack *job, int64_t tile, int bits) {
    const int64_t rows = hq_min(8, job->out - 8 * tile);
    for (int64_t b = 0; b < job->blocks; b++) {
        uint32_t *at = job->stream + 8 * tile * job->words + b * bits;
        uint32_t *block = job->tiles + (tile * job->blocks + b) * bits * 8;
        const int64_t words = hq_min(bits, job->words - b * bits);
        if (rows == 8 && words == bits) /* constant bounds for the common case */
            repack_block(job, at, block, 8, bits, bits);
        else
            repack_block(job, at, block, rows, words, bits);
    }
}

static void repack_tile(const void *context, int64_t tile) {
    const repack *job = context;
#define CALL(bits) repack_tile_as(job, tile, bits)
    HQ_FOR_BITS(job->bits, CALL)
#undef CALL
}

const char *hq_repack(hq_pool pool, int64_t out, int64_t in, int bits, int is_trellis, uint32_t *stream, uint32_t *tiles,
                      int to_tiles) {
    const repack job = {out, hq_ceil_div(in * bits, 32), hq_ceil_div(in, 32), bits, is_trellis, to_tiles, stream, tiles};
    return hq_for_each(pool, hq_ceil_div(out, 8), (double)out * (double)in, repack_tile, &job);
}
