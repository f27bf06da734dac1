/* The schemes that send some of a piece's values. They choose among a whole piece, so threads take
 * a piece each if there are enough, and otherwise share each piece's passes over memory. */
#include "internal.h"

static const hvdc_format FLOATS = {.scheme = HVDC_CAST, .dtype = HVDC_FLOAT32};

typedef struct {
    hvdc_cpu cpu; /* for the work within a piece */
    const hvdc_format *format;
    const hvdc_table *table;
    const hvdc_payloads *payloads;
    uint8_t *payload;
    uint64_t *scratch;
    size_t words; /* of scratch for each thread */
} call;

/* One thread's scratch. `dense` comes last, since its pages are seldom needed. */
typedef struct {
    int64_t *positions;
    float *values, *sent, *dense;
    uint64_t *search;
} workspace;

INLINE size_t search_words(const hvdc_format *f, const hvdc_piece *p) {
    return f->scheme == HVDC_TOP ? hvdc_top_scratch(p->size, p->count) : 0;
}

static workspace lay_out(const hvdc_format *f, const hvdc_piece *p, uint64_t *scratch) {
    float *values = (float *)(scratch + p->count);
    uint64_t *search = scratch + 2 * p->count;
    return (workspace){(int64_t *)scratch, values, values + p->count,
                       (float *)(search + search_words(f, p)), search};
}

static size_t words_a_thread(const hvdc_format *f, const hvdc_table *table) {
    size_t most = 0;
    for (const hvdc_piece *p = table->pieces; p < table->pieces + table->count; p++) {
        const size_t words = 2 * p->count + search_words(f, p) + (p->size + 1) / 2;
        most = words > most ? words : most;
    }
    return most;
}

INLINE int threads_take_pieces(const hvdc_cpu *cpu, const hvdc_table *table) {
    return table->count >= 4 * (size_t)cpu->threads;
}

size_t hvdc_scratch_words(const hvdc_cpu *cpu, const hvdc_format *format, const hvdc_table *table) {
    if (!is_sparse(format)) return 0;
    return words_a_thread(format, table) * (threads_take_pieces(cpu, table) ? (size_t)cpu->threads : 1);
}

/* A table of one row, whose payload starts at byte 0. `piece` gets the row. */
static hvdc_table only(const hvdc_table *table, size_t row, hvdc_piece *piece) {
    hvdc_table one = *table;
    *piece = table->pieces[row];
    piece->start = piece->first_chunk = 0;
    one.pieces = piece;
    one.count = 1;
    if (one.checksums) one.checksums += row;
    return one;
}

static void draw(const hvdc_piece *p, uint64_t counter, int64_t *positions) {
    const uint64_t key = split_mix(p->seed, counter);
    hvdc_random_positions(key, key % p->size, p->size, p->count, positions);
}

/* Send the values of `total` at the chosen positions. A residual keeps only their rounding. */
static void send(const call *c, const hvdc_piece *p, workspace w, const float *total,
                 float *residual, int status) {
    const hvdc_format *f = c->format;
    const size_t k = p->count;
    uint8_t *bytes = c->payload + p->start;
    for (size_t i = 0; i < k; i++) w.values[i] = total[w.positions[i]];
    if (f->scheme == HVDC_TOP) {
        hvdc_pack_positions(w.positions, p->size, k, bytes + k * width_of(f->dtype));
    } else {
        const float gain = (float)((double)p->size / (double)k);
        for (size_t i = 0; f->rescale && !residual && i < k; i++) w.values[i] *= gain;
        if (status) w.values[0] = NAN; /* The sample must not hide an overflow elsewhere. */
    }
    hvdc_narrow(&c->cpu, f->dtype, w.values, k, bytes);
    if (!residual) return;
    hvdc_mean(&c->cpu, f->dtype, &(hvdc_payloads){bytes, 0, 1}, 0, k, w.sent);
    for (size_t i = 0; i < k; i++) residual[w.positions[i]] = w.values[i] - w.sent[i];
}

static void encode_row(const call *c, const hvdc_table *table, size_t row, workspace w) {
    const hvdc_piece *p = table->pieces + row;
    const hvdc_tensor *t = table->tensors + p->tensor;
    const int top = c->format->scheme == HVDC_TOP, plain = t->dtype == HVDC_FLOAT32 && !t->momentum;
    float *residual = t->residual ? t->residual + p->offset : NULL;
    const float *x = plain ? (const float *)t->gradient + p->offset : w.dense;
    hvdc_piece piece;
    hvdc_table one = only(table, row, &piece);
    int status = 0;
    if (top && plain) { /* The search adds the residual in its own pass. */
        hvdc_top_positions(&c->cpu, x, residual, t->residual_scale, p->size, p->count, w.search,
                           w.positions);
        if (one.checksums || one.squares) hvdc_checksum(&c->cpu, &one);
    } else {
        status = hvdc_accumulate(&c->cpu, &one);
        one.checksums = NULL;
        one.squares = NULL;
        if (!residual && !plain) hvdc_encode(&c->cpu, &FLOATS, &one, (uint8_t *)w.dense, NULL);
        if (top)
            hvdc_top_positions(&c->cpu, residual ? residual : x, NULL, 0, p->size, p->count,
                               w.search, w.positions);
        else
            draw(p, table->counter, w.positions);
    }
    send(c, p, w, residual ? residual : x, residual, status);
}

/* Write the mean of the payloads to `y`. */
static int scatter(const call *c, const hvdc_piece *p, workspace w, float *y) {
    const hvdc_payloads *in = c->payloads;
    const int dtype = c->format->dtype;
    const size_t k = p->count;
    int status = 0;
    memset(y, 0, p->size * sizeof *y);
    if (c->format->scheme == HVDC_RANDOM) {
        draw(p, c->table->counter, w.positions);
        status = hvdc_mean(&c->cpu, dtype, in, p->start, k, w.values);
        for (size_t i = 0; i < k; i++) y[w.positions[i]] = w.values[i];
        return status;
    }
    for (size_t r = 0; r < in->count; r++) {
        const uint8_t *bytes = in->bytes + r * in->stride + p->start;
        if (hvdc_unpack_positions(bytes + k * width_of(dtype), p->size, k, w.positions))
            return HVDC_CORRUPT;
        status |= hvdc_mean(&c->cpu, dtype, &(hvdc_payloads){bytes, 0, 1}, 0, k, w.values);
        for (size_t i = 0; i < k; i++) y[w.positions[i]] += w.values[i] / (float)in->count;
    }
    return status;
}

static int decode_row(const call *c, size_t row, workspace w) {
    hvdc_piece piece;
    const hvdc_table one = only(c->table, row, &piece);
    const hvdc_tensor *t = one.tensors + piece.tensor;
    const int plain = t->dtype == HVDC_FLOAT32 && !t->weight && one.factor == 1;
    float *y = plain ? (float *)t->mean + piece.offset : w.dense;
    const int status = scatter(c, c->table->pieces + row, w, y);
    if (plain) return status;
    return status | hvdc_decode(&c->cpu, &FLOATS, &one, &(hvdc_payloads){(uint8_t *)y, 0, 1}, NULL);
}

static int recode_row(const call *c, size_t row, workspace w) {
    hvdc_piece piece = c->table->pieces[row];
    const int status = scatter(c, &piece, w, w.dense);
    const hvdc_tensor mean = {.gradient = (const uint8_t *)w.dense, .dtype = HVDC_FLOAT32,
                              .residual = second_residual(c->table, row),
                              .residual_scale = c->table->tensors[piece.tensor].residual_scale};
    piece.tensor = piece.offset = 0;
    encode_row(c, &(hvdc_table){&mean, &piece, 1, .counter = c->table->counter + 1}, 0, w);
    return status & HVDC_CORRUPT;
}

static int run_rows(const void *argument, size_t begin, size_t end, int thread) {
    const call *c = argument;
    int status = 0;
    for (size_t row = begin; row < end; row++) {
        const workspace w =
            lay_out(c->format, c->table->pieces + row, c->scratch + (size_t)thread * c->words);
        if (!c->payloads)
            encode_row(c, c->table, row, w);
        else
            status |= c->payload ? recode_row(c, row, w) : decode_row(c, row, w);
    }
    return status;
}

int hvdc_code_sparse(const hvdc_cpu *cpu, const hvdc_format *format, const hvdc_table *table,
                     const hvdc_payloads *payloads, uint8_t *payload, uint64_t *scratch) {
    const hvdc_cpu serial = {cpu->isa, 1};
    const int by_piece = threads_take_pieces(cpu, table);
    const call c = {by_piece ? serial : *cpu, format, table, payloads, payload, scratch,
                    words_a_thread(format, table)};
    return hvdc_spread(by_piece ? cpu : &serial, run_rows, &c, table->count, 1);
}
