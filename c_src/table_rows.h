/* The marks that say which rows of a chunk a rank has touched, and what becomes of the others. */

enum { MOST_MARK_BYTES = HVDC_CHUNK / 8 + 1 };

/* Room for a bit for each row that so many values can reach into. */
INLINE size_t marks_length(size_t width, size_t size) { return ((size - 1) / width + 9) / 8; }

INLINE size_t marks_start(const call *c, const chunk *k) {
    const hvdc_piece *p = k->piece;
    const size_t blocks = (p->size + HVDC_BLOCK - 1) / HVDC_BLOCK;
    return p->start + blocks * c->format->block_bytes +
           k->at / HVDC_CHUNK * marks_length(p->width, HVDC_CHUNK);
}

/* A loop over the rows of chunk `k`. Its row number `row` has the values [begin, end). */
#define EACH_ROW(k)                                                                          \
    for (size_t width = k->piece->width, row = 0, begin = 0,                                 \
                end = min_size(width - (k->piece->origin + k->at) % width, k->size);         \
         begin < k->size; row++, begin = end, end = min_size(end + width, k->size))

#define EACH_UNTOUCHED_ROW(k, marks) EACH_ROW(k) if (!(marks[row / 8] >> row % 8 & 1))

static void mark_rows(const call *c, const chunk *k, const float *x) {
    uint8_t *marks = memset(c->payload + marks_start(c, k), 0, marks_length(k->piece->width, k->size));
    EACH_ROW(k) {
        uint32_t bits = float_bits(x[begin]);
        if (!(bits & MAGNITUDE))
            for (size_t i = begin + 1; i < end; i++) bits |= float_bits(x[i]);
        marks[row / 8] |= (uint8_t)(((bits & MAGNITUDE) != 0) << row % 8);
    }
}

/* Write the union of all payloads' marks, and say whether it leaves a row untouched. */
static int join_marks(const call *c, const chunk *k, uint8_t *marks) {
    const uint8_t *first = c->payloads->bytes + marks_start(c, k);
    const size_t length = marks_length(k->piece->width, k->size);
    memset(marks, 0, length);
    for (size_t rank = 0; rank < c->payloads->count; rank++)
        for (size_t i = 0; i < length; i++) marks[i] |= first[rank * c->payloads->stride + i];
    EACH_UNTOUCHED_ROW(k, marks) return 1;
    return 0;
}

static void trim_idle(const call *c, const chunk *k, const float *x, float *residual) {
    BUFFER(idle);
    if (!KERNEL(where_zero, .x = x, .before = residual, .out = idle)) return;
    const double share = c->table->feedback_rate * k->tensor->residual_scale;
    const double fresh = c->kernels->squares(x, k->size);
    if (!(fresh > 0 && share * share * c->kernels->squares(idle, k->size) > 4 * fresh)) return;
    for (size_t i = 0; i < k->size; i++) residual[i] = x[i] == 0 ? 0 : residual[i];
}

static void drop_rows(const chunk *k, const uint8_t *marks, float *y, float *residual) {
    EACH_UNTOUCHED_ROW(k, marks) {
        for (size_t i = begin; residual && i < end; i++) residual[i] += y[i];
        memset(y + begin, 0, (end - begin) * sizeof *y);
    }
}

/* `kept` gets the residual that untouched rows have if nothing of them is sent. None is offered. */
static void set_aside(const chunk *k, const uint8_t *marks, float *y, float *residual, float *kept,
                      int zeroes_y) {
    const float scale = k->tensor->residual_scale;
    EACH_UNTOUCHED_ROW(k, marks) {
        for (size_t i = begin; residual && i < end; i++) kept[i] = y[i] + scale * residual[i];
        if (zeroes_y) memset(y + begin, 0, (end - begin) * sizeof *y);
        if (residual) memset(residual + begin, 0, (end - begin) * sizeof *y);
    }
}

static void put_back(const chunk *k, const uint8_t *marks, const float *kept, float *residual) {
    EACH_UNTOUCHED_ROW(k, marks) memcpy(residual + begin, kept + begin, (end - begin) * sizeof *kept);
}
