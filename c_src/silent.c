/* The kernels on silent weights, which have had no gradient on any rank. */
#include "table.h"

INLINE size_t bit_bytes(const chunk *k) { return (k->size + 31) / 32 * 4; }

INLINE int any_set(const uint8_t *bytes, size_t length) {
    uint8_t all = 0;
    for (size_t i = 0; i < length; i++) all |= bytes[i];
    return all != 0;
}

static int find_woken_chunk(const call *c, const chunk *k) {
    const hvdc_tensor *t = k->tensor;
    const uint8_t *silent = t->silent + k->offset / 8;
    uint8_t fresh[HVDC_CHUNK / 8] = {0}, moving[HVDC_CHUNK / 8] = {0};
    uint8_t *woken = t->woken + k->offset / 8;
    BUFFER(buffer);
    if (any_set(silent, bit_bytes(k))) {
        KERNEL(mark, .x = widened(c, k, t->gradient, t->dtype, buffer), .threshold = 1, .bytes = fresh);
        if (t->momentum) KERNEL(mark, .x = t->momentum + k->offset, .threshold = 1, .bytes = moving);
    }
    for (size_t i = 0; i < bit_bytes(k); i++) woken[i] = silent[i] & (fresh[i] | moving[i]);
    return any_set(woken, bit_bytes(k)) ? HVDC_WOKEN : 0;
}

static int zero_silent_chunk(const call *c, const chunk *k) {
    const hvdc_tensor *t = k->tensor;
    const uint8_t *silent = t->silent + k->offset / 8;
    if (!any_set(silent, bit_bytes(k))) return 0;
    BUFFER(buffer);
    float *y = (float *)widened(c, k, t->mean, t->dtype, buffer);
    float *second = from(c->table->second_residuals[k->row], k->at);
    KERNEL(zero_marked, .rows = silent, .out = y, .gain = 1 / c->table->factor,
           .residual = second ? second : from(t->residual, k->offset));
    if (t->dtype != HVDC_FLOAT32)
        KERNEL(narrow, .dtype = t->dtype, .x = y, .bytes = t->mean + 2 * k->offset);
    return 0;
}

int hvdc_find_woken(const hvdc_cpu *cpu, const hvdc_table *table) {
    return hvdc_each_chunk(cpu, (call){find_woken_chunk, .table = table});
}

void hvdc_zero_silent(const hvdc_cpu *cpu, const hvdc_table *table) {
    hvdc_each_chunk(cpu, (call){zero_silent_chunk, .table = table});
}
