/* What each value of a block is multiplied by, before a rotation or after its inverse.
 *
 * That is its column's factor times its row's. Where each quarter of the block lies in one row, the
 * kernels read the columns' factors in place. For other blocks the products are written out.
 */

enum { QUARTER_SIZE = HVDC_BLOCK / 4 };

typedef struct {
    const float *columns[4];
    float rows[4];
} factors;

typedef struct {
    _Alignas(64) float values[HVDC_BLOCK + W];
} factor_room;

static const _Alignas(64) float ONES[QUARTER_SIZE] = {[0 ... QUARTER_SIZE - 1] = 1};

/* Write the factors of `size` values, from a row and a column on, and 1 for the padding. */
static void write_factors(const float *columns, size_t width, const float *rows, size_t row,
                          size_t column, size_t size, float *out) {
    for (size_t done = 0, length; done < size; done += length, row++, column = 0) {
        const float gain = rows ? rows[row] : 1;
        length = min_size(width - column, size - done);
        /* The last vector may reach into the next row, which then overwrites it. */
        UNROLL_4 for (size_t i = 0; i < length; i += W)
            store(out + done + i, load(columns + column + i, W) * gain, W);
    }
    for (size_t i = size; i < HVDC_BLOCK; i++) out[i] = 1;
}

/* For the block from value `at` on. `lines` are the matrix's scales or inverses. */
INLINE factors block_factors(const hvdc_matrix *m, const float *lines, size_t at, factor_room *room) {
    if (!m->width) return (factors){{ONES, ONES, ONES, ONES}, {1, 1, 1, 1}};
    const size_t width = m->width, filled = min_size(HVDC_BLOCK, m->size - at);
    size_t row = (m->origin + at) / width, column = (m->origin + at) % width;
    const int in_one_row = filled == HVDC_BLOCK && column + HVDC_BLOCK <= width;
    const float *rows = m->height && !in_one_row ? lines + width : NULL;
    factors f;
    if (in_one_row || (filled == HVDC_BLOCK && (width | column) % QUARTER_SIZE == 0)) {
        EACH_OF(4,
            f.columns[k] = lines + column;
            f.rows[k] = rows ? rows[row] : 1;
            if ((column += QUARTER_SIZE) == width) row++, column = 0;)
    } else {
        write_factors(lines, width, rows, row, column, filled, room->values);
        EACH_OF(4, f.columns[k] = room->values + k * QUARTER_SIZE; f.rows[k] = 1;)
    }
    return f;
}

/* For vector `base` + `step`, whose places within a quarter add up to less than a quarter. */
INLINE vf factor(const factors *f, unsigned base, unsigned step) {
    const unsigned quarter = base / QUARTER + step / QUARTER;
    return load(f->columns[quarter] + (base % QUARTER + step % QUARTER) * W, W) * f->rows[quarter];
}

INLINE factors scales_of(const hvdc_job *j, size_t block, factor_room *room) {
    return block_factors(&j->matrix, j->matrix.scales, block * HVDC_BLOCK, room);
}

INLINE factors inverses_of(const hvdc_job *j, size_t block, factor_room *room) {
    return block_factors(&j->matrix, j->matrix.inverses, block * HVDC_BLOCK, room);
}
