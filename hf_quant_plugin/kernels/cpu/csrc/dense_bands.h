/* A dense product with many rows of x, by the band products of attention_tiles.h. It is part of vectors.h. */

#define BAND_OUTPUTS 12

static int multiply_dense_rows(const hq_dense_job *job, int64_t first_row, int64_t rows, int64_t first, int64_t end) {
    const int64_t in = job->in;
    char *memory = malloc(4 * (size_t)((BAND + BAND_OUTPUTS) * in) + 64);
    if (!memory) return 0;
    float(*x)[BAND] = (float(*)[BAND])(memory + (64 - (uintptr_t)memory % 64)), *converted = (float *)(x + in);
    for (int64_t row = first_row; row < first_row + rows; row += BAND) {
        const int64_t count = hq_min(BAND, first_row + rows - row);
        for (int64_t k = 0; k < in; k++)
            for (int64_t r = 0; r < BAND; r++) x[k][r] = job->x[(row + hq_min(r, count - 1)) * in + k];
        for (int64_t output = first; output < end; output += BAND_OUTPUTS) {
            const int64_t outputs = hq_min(BAND_OUTPUTS, end - output);
            const int is_fp32 = job->weight.dtype == HQ_F32;
            float sums[BAND_OUTPUTS][BAND], bias[BAND_OUTPUTS] = {0}, y[BAND_OUTPUTS];
            if (!is_fp32) vector_read(job->weight, output * in, outputs * in, converted);
            if (job->bias.data) vector_read(job->bias, output, outputs, bias);
            multiply_band(is_fp32 ? (const float *)job->weight.data + output * in : converted, in, 1, x, in, NULL, sums, outputs);
            for (int64_t r = 0; r < count; r++) {
                for (int64_t i = 0; i < outputs; i++) y[i] = sums[i][r] + bias[i];
                vector_write(y, outputs, job->y, (row + r) * job->y_width + output);
            }
        }
    }
    free(memory);
    return 1;
}
