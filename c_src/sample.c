/* Sums of squares along the rows and columns of a mean, from a sample of their values. */
#include "table.h"

/* `size` values of the mean from its value `offset` on. */
INLINE const float *values_at(const call *c, const chunk *k, size_t offset, size_t size,
                              float *buffer) {
    const chunk run = {.offset = offset, .size = size};
    return widened(c, &run, k->tensor->mean, k->tensor->dtype, buffer);
}

static float row_sum(const call *c, const chunk *k, size_t row, size_t first, size_t samples) {
    const size_t width = k->piece->count, before_end = min_size(samples, width - first);
    float buffer[HVDC_SAMPLES], sum = 0;
    const float *x = values_at(c, k, row * width + first, before_end, buffer);
    for (size_t i = 0; i < before_end; i++) sum += x[i] * x[i];
    x = values_at(c, k, row * width, samples - before_end, buffer);
    for (size_t i = 0; i < samples - before_end; i++) sum += x[i] * x[i];
    return sum;
}

static int sample_chunk(const call *c, const chunk *k) {
    const hvdc_piece *p = k->piece;
    const size_t samples = min_size(p->count, HVDC_SAMPLES);
    const size_t first = (split_mix(p->seed, c->table->counter) >> 1) % p->count;
    BUFFER(buffer);
    BUFFER(sums);
    memset(sums, 0, k->size * sizeof *sums);
    for (size_t i = 0; p->width && i < k->size; i++) sums[i] = row_sum(c, k, k->at + i, first, samples);
    for (size_t n = 0; !p->width && n < samples; n++) {
        const size_t row = (first + n * p->count / samples) % p->count;
        KERNEL(add_squares, .x = values_at(c, k, row * p->size + k->at, k->size, buffer), .out = sums);
    }
    memcpy(c->payload + p->start + k->at * sizeof *sums, sums, k->size * sizeof *sums);
    return 0;
}

void hvdc_sample_squares(const hvdc_cpu *cpu, const hvdc_table *table, uint8_t *out) {
    hvdc_each_chunk(cpu, (call){sample_chunk, .table = table, .payload = out});
}
