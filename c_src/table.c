/* The kernels that code a table. Each chunk goes through widening, momentum, coding, decay and
 * narrowing while it is in the first-level cache. */
#include "table.h"
#include "table_rows.h"

#define FLOAT16_OVERFLOW 65520.0f

static int run_chunks(const void *argument, size_t begin, size_t end, int thread) {
    const call *c = argument;
    const hvdc_piece *pieces = c->table->pieces;
    size_t row = 0;
    int status = 0;
    (void)thread;
    for (size_t number = begin; number < end; number++) {
        while (row + 1 < c->table->count && pieces[row + 1].first_chunk <= number) row++;
        const hvdc_piece *piece = pieces + row;
        const size_t at = (number - piece->first_chunk) * HVDC_CHUNK;
        const size_t size = min_size(HVDC_CHUNK, piece->size - at);
        status |= c->function(
            c, &(chunk){c->table->tensors + piece->tensor, piece, row, at, piece->offset + at, size});
    }
    return status;
}

int hvdc_each_chunk(const hvdc_cpu *cpu, call c) {
    if (!c.table->count) return 0;
    const hvdc_piece *last = c.table->pieces + c.table->count - 1;
    const size_t chunks = last->first_chunk + (last->size + HVDC_CHUNK - 1) / HVDC_CHUNK;
    c.kernels = hvdc_kernels_of(cpu);
    return hvdc_spread(cpu, run_chunks, &c, chunks, THREAD_GRAIN / HVDC_CHUNK);
}

/* ---- Reading gradients and writing means ---- */

static const float *read_gradient(const call *c, const chunk *k, float *buffer) {
    const hvdc_tensor *t = k->tensor;
    const float *g = widened(c, k, t->gradient, t->dtype, buffer);
    if (!t->momentum) return g;
    KERNEL(nesterov, .x = g, .gain = 1, .before = t->momentum + k->offset,
           .momentum_scale = t->momentum_scale,
           .mu = c->table->mu, .after = t->next_momentum + k->offset, .out = buffer);
    return buffer;
}

static void add_squares(const call *c, const chunk *k) {
    BUFFER(buffer);
    const float *g = widened(c, k, k->tensor->gradient, k->tensor->dtype, buffer);
    const double own = c->kernels->squares(g, k->size);
    double *total = c->table->squares, seen, sum;
    __atomic_load(total, &seen, __ATOMIC_RELAXED);
    do sum = seen + own;
    while (!__atomic_compare_exchange(total, &seen, &sum, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

static int checksum_chunk(const call *c, const chunk *k) {
    if (c->table->squares) add_squares(c, k);
    if (!c->table->checksums) return 0;
    const size_t width = width_of(k->tensor->dtype);
    const uint64_t sum = c->kernels->checksum(k->tensor->gradient + width * k->offset, width * k->size);
    __atomic_fetch_add(c->table->checksums + k->row, split_mix(sum, k->at), __ATOMIC_RELAXED);
    return 0;
}

/* Turn the decoded values `y`, which may be the mean's own memory, into the mean. */
static int write_mean(const call *c, const chunk *k, float *y) {
    const hvdc_tensor *t = k->tensor;
    const hvdc_table *table = c->table;
    BUFFER(buffer);
    int status = 0;
    if (table->factor != 1 || t->dtype == HVDC_FLOAT16)
        status = KERNEL(multiply, .out = y, .gain = table->factor,
                        .threshold = float_bits(t->dtype == HVDC_FLOAT16 ? FLOAT16_OVERFLOW : INFINITY));
    if (t->weight) {
        const float *w = widened(c, k, t->weight, t->weight_dtype, buffer);
        if (t->decay)
            KERNEL(nesterov, .x = w, .gain = t->decay_rate, .before = t->decay + k->offset,
                   .momentum_scale = table->mu, .mu = table->mu, .add = table->loss_scale,
                   .after = buffer, .out = y);
        else
            KERNEL(add, .x = w, .gain = t->decay_rate, .out = y);
    }
    if (t->dtype != HVDC_FLOAT32)
        KERNEL(narrow, .dtype = t->dtype, .x = y, .bytes = t->mean + 2 * k->offset);
    return status;
}

/* ---- Coding ---- */

INLINE size_t payload_start(const hvdc_format *f, const chunk *k) {
    if (f->scheme == HVDC_CAST) return k->piece->start + k->at * width_of(f->dtype);
    return k->piece->start + k->at / HVDC_BLOCK * f->block_bytes;
}

INLINE uint64_t key_of(const hvdc_format *f, const chunk *k, uint64_t counter) {
    return split_mix(k->piece->seed, f->kept_share < 1 ? counter / 2 * 2 : counter);
}

INLINE hvdc_matrix matrix_of(const chunk *k) {
    const hvdc_piece *p = k->piece;
    return (hvdc_matrix){k->tensor->scales, k->tensor->inverses, p->width, p->height,
                         p->origin + k->at, p->size - k->at};
}

static void encode_values(const call *c, const chunk *k, const float *x, float *residual,
                          uint64_t counter, int padded) {
    const hvdc_format *f = c->format;
    uint8_t *bytes = c->payload + payload_start(f, k);
    if (f->scheme != HVDC_CAST) {
        KERNEL(encode, .format = f, .matrix = matrix_of(k), .key = key_of(f, k, counter),
               .gain = counter % 2 ? f->kept_share : 1,
               .first_block = k->piece->first_block + k->at / HVDC_BLOCK, .x = x,
               .residual = residual, .residual_scale = k->tensor->residual_scale,
               .feedback_rate = c->table->feedback_rate, .bytes = bytes, .padded = padded);
    } else if (residual) {
        BUFFER(sent);
        KERNEL(accumulate, .x = x, .residual = residual,
               .residual_scale = k->tensor->residual_scale);
        KERNEL(narrow, .dtype = f->dtype, .x = residual, .bytes = bytes);
        KERNEL(mean, .dtype = f->dtype, .rows = bytes, .count = 1, .out = sent);
        KERNEL(add, .x = sent, .gain = -1, .out = residual);
    } else {
        KERNEL(narrow, .dtype = f->dtype, .x = x, .bytes = bytes);
    }
}

static int decode_values(const call *c, const chunk *k, float *y) {
    const hvdc_format *f = c->format;
    const hvdc_piece *piece = k->piece;
    const hvdc_payloads *in = c->payloads;
    if (f->scheme == HVDC_LOW_RANK)
        return KERNEL(expand, .rows = in->bytes + piece->start, .count = (size_t)f->rank,
                      .height = (piece->size + piece->count - 1) / piece->count,
                      .width = piece->count, .origin = k->at,
                      .residual = from(k->tensor->residual, k->offset), .out = y);
    const uint8_t *rows = in->bytes + payload_start(f, k);
    if (f->scheme == HVDC_CAST)
        return KERNEL(mean, .dtype = f->dtype, .rows = rows, .stride = in->stride,
                      .count = in->count, .out = y);
    return KERNEL(decode, .format = f, .matrix = matrix_of(k), .key = key_of(f, k, c->table->counter),
                  .first_block = piece->first_block + k->at / HVDC_BLOCK, .rows = rows,
                  .stride = in->stride, .count = in->count, .out = y);
}

static int encode_chunk(const call *c, const chunk *k) {
    BUFFER(buffer);
    const float *x = read_gradient(c, k, buffer);
    float *residual = from(k->tensor->residual, k->offset);
    if (k->piece->width && residual && c->table->counter / 2 % HVDC_TRIM_STEPS == 0)
        trim_idle(c, k, x, residual);
    encode_values(c, k, x, residual, c->table->counter, 0);
    if (k->piece->width) mark_rows(c, k, x);
    return checksum_chunk(c, k);
}

static int recode_chunk(const call *c, const chunk *k) {
    BUFFER(y);
    /* Cut off from its padding, a last block would leave the directions that are kept. */
    const int padded = c->format->kept_share < 1;
    chunk whole = *k;
    if (padded) whole.size = (k->size + HVDC_BLOCK - 1) / HVDC_BLOCK * HVDC_BLOCK;
    const int status = decode_values(c, &whole, y);
    float *residual = from(second_residual(c->table, k->row), k->at);
    uint8_t *marks = k->piece->width ? c->payload + marks_start(c, k) : NULL;
    const int has_untouched = marks && join_marks(c, k, marks);
    BUFFER(kept);
    /* Without its untouched rows, a sketch's mean would leave those directions too. */
    if (has_untouched) set_aside(k, marks, y, residual, kept, !padded);
    encode_values(c, k, y, residual, c->table->counter + 1, padded);
    if (has_untouched && residual) put_back(k, marks, kept, residual);
    return status & HVDC_CORRUPT;
}

static int decode_chunk(const call *c, const chunk *k) {
    BUFFER(buffer);
    const hvdc_tensor *t = k->tensor;
    uint8_t marks[MOST_MARK_BYTES];
    const int has_untouched = k->piece->width && join_marks(c, k, marks);
    if (!t->mean && !has_untouched && c->format->scheme != HVDC_LOW_RANK) return 0;
    float *y = t->mean && t->dtype == HVDC_FLOAT32 ? (float *)t->mean + k->offset : buffer;
    const int status = decode_values(c, k, y);
    /* The second stage has kept what the first one sent of those rows. */
    if (has_untouched) drop_rows(k, marks, y, c->table->counter % 2 ? NULL : from(t->residual, k->offset));
    return t->mean ? status | write_mean(c, k, y) : status;
}

static int accumulate_chunk(const call *c, const chunk *k) {
    BUFFER(buffer);
    const int status = KERNEL(accumulate, .x = read_gradient(c, k, buffer),
                              .residual_scale = k->tensor->residual_scale,
                              .residual = from(k->tensor->residual, k->offset));
    return status | checksum_chunk(c, k);
}

static int advance_decay_chunk(const call *c, const chunk *k) {
    const hvdc_tensor *t = k->tensor;
    const float mu = c->table->mu;
    BUFFER(buffer);
    if (!t->weight || !t->decay) return 0;
    return KERNEL(nesterov, .x = widened(c, k, t->weight, t->weight_dtype, buffer),
                  .gain = c->undo ? -t->decay_rate / mu : t->decay_rate,
                  .momentum_scale = c->undo ? 1 / mu : mu, .before = t->decay + k->offset,
                  .after = t->decay + k->offset, .out = buffer);
}

/* ---- The public functions ---- */

int hvdc_encode(const hvdc_cpu *cpu, const hvdc_format *format, const hvdc_table *table,
                uint8_t *payload, uint64_t *scratch) {
    if (is_sparse(format)) return hvdc_code_sparse(cpu, format, table, NULL, payload, scratch);
    return hvdc_each_chunk(cpu, (call){encode_chunk, .table = table, .format = format, .payload = payload});
}

int hvdc_recode(const hvdc_cpu *cpu, const hvdc_format *format, const hvdc_table *table,
                const hvdc_payloads *payloads, uint8_t *reply, uint64_t *scratch) {
    if (is_sparse(format)) return hvdc_code_sparse(cpu, format, table, payloads, reply, scratch);
    return hvdc_each_chunk(cpu, (call){recode_chunk, .table = table, .format = format,
                                  .payloads = payloads, .payload = reply});
}

int hvdc_decode(const hvdc_cpu *cpu, const hvdc_format *format, const hvdc_table *table,
                const hvdc_payloads *payloads, uint64_t *scratch) {
    if (is_sparse(format)) return hvdc_code_sparse(cpu, format, table, payloads, NULL, scratch);
    return hvdc_each_chunk(cpu, (call){decode_chunk, .table = table, .format = format, .payloads = payloads});
}

int hvdc_accumulate(const hvdc_cpu *cpu, const hvdc_table *table) {
    return hvdc_each_chunk(cpu, (call){accumulate_chunk, .table = table});
}

void hvdc_checksum(const hvdc_cpu *cpu, const hvdc_table *table) {
    hvdc_each_chunk(cpu, (call){checksum_chunk, .table = table});
}

void hvdc_advance_decay(const hvdc_cpu *cpu, const hvdc_table *table, int undo) {
    hvdc_each_chunk(cpu, (call){advance_decay_chunk, .table = table, .undo = undo});
}
