/* What each value of a block is multiplied by, before a rotation or after its inverse. */

typedef struct {
    _Alignas(64) float values[HVDC_BLOCK + W];
} factor_room;

static const _Alignas(64) float ONES[HVDC_BLOCK] = {[0 ... HVDC_BLOCK - 1] = 1};

/* For the block from value `at` on. `lines` are the matrix's scales or inverses. Padding gets 1. */
static const float *block_factors(const hvdc_matrix *m, const float *lines, size_t at,
                                  factor_room *room) {
    if (!m->width) return ONES;
    const size_t width = m->width, filled = min_size(HVDC_BLOCK, m->size - at);
    size_t row = (m->origin + at) / width, column = (m->origin + at) % width;
    if (filled == HVDC_BLOCK && column + HVDC_BLOCK <= width) return lines + column;
    const float *rows = m->height ? lines + width : NULL;
    for (size_t done = 0, length; done < filled; done += length, row++, column = 0) {
        const float gain = rows ? rows[row] : 1;
        length = min_size(width - column, filled - done);
        /* The last vector may reach into the next row, which then overwrites it. */
        UNROLL_4 for (size_t i = 0; i < length; i += W)
            store(room->values + done + i, load(lines + column + i, W) * gain, W);
    }
    if (filled < HVDC_BLOCK) memcpy(room->values + filled, ONES, (HVDC_BLOCK - filled) * sizeof(float));
    return room->values;
}

INLINE const float *scales_of(const hvdc_job *j, size_t block, factor_room *room) {
    return block_factors(&j->matrix, j->matrix.scales, block * HVDC_BLOCK, room);
}

INLINE const float *inverses_of(const hvdc_job *j, size_t block, factor_room *room) {
    return block_factors(&j->matrix, j->matrix.inverses, block * HVDC_BLOCK, room);
}
