/* Sketch: the signs of the first `levels` rotated values of a block, after a bfloat16 scale.
 *
 * The rotation does the two stages between a block's quarters first, and its inverse does them
 * last. So the other seven are needed only in the quarters that are sent.
 */

enum { SKETCH_HEAD = 2 }; /* The bytes of a sketch's scale. */

INLINE void transform_quarter(vf *y) {
    EACH_OF(QUARTER, y[k] = lane_butterflies(y[k]);)
    butterflies(y, QUARTER);
}

/* For each vector of the last quarter that is sent, the lanes that are. */
INLINE void mask_last_quarter(const hvdc_format *f, vu *masks) {
    const int kept = (f->levels - 1) % QUARTER_SIZE + 1;
    vi lanes;
    UNROLL for (int lane = 0; lane < W; lane++) lanes[lane] = lane;
    for (int k = 0; k < QUARTER; k++) masks[k] = (vu)(lanes + k * W < kept);
}

INLINE vf if_sent(vf v, const vu *masks, int quarters, unsigned i) {
    return (int)(i / QUARTER) == quarters - 1 ? (vf)((vu)v & masks[i % QUARTER]) : v;
}

/* The inverse rotation of `y` is stored in `out`, or else taken out of it. Gives its magnitudes. */
INLINE vi turn_back(vf *y, int quarters, const signs *s, const factors *scales, float *out,
                    int subtracts) {
    vi top = {0};
    UNROLL_1 for (int q = 0; q < quarters; q++) {
        fetch_share(out, 0, (unsigned)q, 4);
        transform_quarter(y + q * QUARTER);
    }
    for (int q = quarters; q < 4; q++) fetch_share(out, 0, (unsigned)q, 4);
    UNROLL_1 for (unsigned run = 0; run < QUARTER; run++) {
        vf r[4];
        fetch_share(out, 1, run, QUARTER);
        EACH_OF(4, r[k] = (int)k < quarters ? y[run + k * QUARTER] : (vf){0};)
        butterflies(r, 4);
        EACH_OF(4,
            const unsigned at = run * W + k * QUARTER * W;
            const vf v = flip(r[k], sign_bits(s, run, k * QUARTER)) * factor(scales, run, k * QUARTER);
            top = max_int(top, magnitude(v));
            store(out + at, subtracts ? load(out + at, W) - v : v, W);)
    }
    return top;
}

/* Add the residual, and rotate as far as it is sent. */
INLINE void turn(const hvdc_job *j, int quarters, const signs *s, const float *x, int feeds_back,
                 float *residual, const factors *inverses, vf *y) {
    const float gain = j->gain, residual_scale = j->residual_scale;
    const float feedback_rate = j->feedback_rate;
    UNROLL_1 for (unsigned run = 0; run < QUARTER; run++) {
        vf r[4];
        fetch_share(x, 0, run, QUARTER);
        EACH_OF(4,
            const unsigned at = run * W + k * QUARTER * W;
            const vf own = load(x + at, W);
            vf v = gain * own;
            if (feeds_back) {
                const vf carried = residual_scale * load(residual + at, W);
                store(residual + at, own + carried, W);
                v += feedback_rate * carried;
            }
            r[k] = flip(v * factor(inverses, run, k * QUARTER), sign_bits(s, run, k * QUARTER));)
        butterflies(r, 4);
        EACH_OF(4, if ((int)k < quarters) y[run + k * QUARTER] = r[k];)
    }
    UNROLL_1 for (int q = 0; q < quarters; q++) {
        fetch_share(x, 1, (unsigned)q, 4);
        transform_quarter(y + q * QUARTER);
    }
    for (int q = quarters; q < 4; q++) fetch_share(x, 1, (unsigned)q, 4);
}

/* The nearest bfloat16 to the scale at which the decoded block is unbiased. */
INLINE float sketch_scale(const vf *y, int quarters, int kept) {
    const int count = quarters * QUARTER;
    const float l1 = BLOCK_SUM(i < count ? absolute(y[i]) : (vf){0}), inverse = 1 / l1;
    if (!isfinite(l1)) return NAN;
    if (l1 < TINY) return 0;
    const float scale = BLOCK_SUM(i < count ? y[i] * inverse * y[i] : (vf){0}) / (float)kept;
    const uint32_t bits = float_bits(scale);
    return bits_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u);
}

/* Copy between a block's signs and a whole plane, with no call and no byte beyond their end. */
INLINE void copy_signs(uint8_t *to, const uint8_t *from, size_t length) {
    if (length < 8) {
        UNROLL for (size_t at = 0; at < 7; at++)
            if (at < length) to[at] = from[at];
        return;
    }
    UNROLL for (size_t at = 0; at < PLANE; at += 8)
        if (at < length) memcpy(to + min_size(at, length - 8), from + min_size(at, length - 8), 8);
}

INLINE void encode_sketch_block(const hvdc_job *j, int quarters, const vu *masks, size_t index,
                                const float *x, int feeds_back, float *residual) {
    const signs s = draw_signs(j->key, j->first_block + index);
    const size_t length = j->format->block_bytes;
    uint8_t *out = j->bytes + index * length, plane[PLANE] = {0};
    vf y[VECTORS];
    factor_room room;
    const factors inverses = inverses_of(j, index, &room);
    turn(j, quarters, &s, x, feeds_back, residual, &inverses, y);
    EACH_OF(QUARTER, const unsigned i = (unsigned)(quarters - 1) * QUARTER + k;
                     y[i] = if_sent(y[i], masks, quarters, i);)
    const float scale = sketch_scale(y, quarters, j->format->levels);
    UNROLL for (int g = 0; g < quarters * GROUPS / 4; g++)
        store_plane(plane, g, y + g * GROUP, 31);
    if (!(scale > 0)) memset(plane, 0, PLANE);
    const uint16_t head = (uint16_t)(float_bits(scale) >> 16);
    memcpy(out, &head, SKETCH_HEAD);
    copy_signs(out + SKETCH_HEAD, plane, length - SKETCH_HEAD);
    if (feeds_back && isnan(scale)) {
        memset(residual, 0, HVDC_BLOCK * sizeof *residual);
    } else if (feeds_back) {
        const vu size = splat(float_bits(scale)), sign = splat(scale > 0 ? SIGN_BIT : 0);
        EACH_OF((unsigned)quarters * QUARTER,
            y[k] = if_sent((vf)(((vu)y[k] & sign) | size), masks, quarters, k);)
        const factors scales = scales_of(j, index, &room);
        turn_back(y, quarters, &s, &scales, residual, 1);
    }
}

/* Run the statements with the constant `quarters`, which is how many have values that are sent. */
#define BY_QUARTERS(f, ...)                                     \
    switch (((f)->levels - 1) / QUARTER_SIZE) {             \
    case 0: { enum { quarters = 1 }; __VA_ARGS__ break; }       \
    case 1: { enum { quarters = 2 }; __VA_ARGS__ break; }       \
    case 2: { enum { quarters = 3 }; __VA_ARGS__ break; }       \
    default: { enum { quarters = 4 }; __VA_ARGS__ }             \
    }

static void encode_sketch(const hvdc_job *j, size_t first, size_t count, size_t filled,
                          const float *x, float *residual) {
    (void)filled;
    vu masks[QUARTER];
    mask_last_quarter(j->format, masks);
    BY_QUARTERS(j->format,
        for (size_t n = 0; n < count; n++)
            encode_sketch_block(j, quarters, masks, first + n, x + n * HVDC_BLOCK, residual != NULL,
                                residual ? residual + n * HVDC_BLOCK : NULL);)
}

/* The mean of the payloads' block number `index`, still rotated. */
INLINE int sum_sketches(const hvdc_job *j, int quarters, const vu *masks, size_t index, vf *y) {
    const size_t length = j->format->block_bytes;
    uint8_t plane[PLANE] = {0};
    int status = 0;
    for (size_t row = 0; row < j->count; row++) {
        const uint8_t *in = j->rows + row * j->stride + index * length;
        const float scale = bits_float((in[0] | (uint32_t)in[1] << 8) << 16);
        const vf share = (vf)splat(float_bits(scale / (float)j->count));
        if (scale < 0) status |= HVDC_CORRUPT;
        copy_signs(plane, in + SKETCH_HEAD, length - SKETCH_HEAD);
        EACH_OF((unsigned)quarters * QUARTER,
            const vf v = if_sent(signed_by(load_plane(plane, k), share), masks, quarters, k);
            y[k] = row ? y[k] + v : v;)
    }
    return status;
}

static int decode_sketch(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    vu masks[QUARTER];
    vi top = {0};
    int status = 0;
    mask_last_quarter(j.format, masks);
    for (size_t at = begin; at < end; at += HVDC_BLOCK) {
        float tail[HVDC_BLOCK], *out = at + HVDC_BLOCK <= end ? j.out + at : tail;
        const signs s = draw_signs(j.key, j.first_block + at / HVDC_BLOCK);
        vf y[VECTORS];
        factor_room room;
        const factors scales = scales_of(job, at / HVDC_BLOCK, &room);
        BY_QUARTERS(j.format,
            status |= sum_sketches(&j, quarters, masks, at / HVDC_BLOCK, y);
            top = max_int(top, turn_back(y, quarters, &s, &scales, out, 0));)
        if (out == tail) memcpy(j.out + at, tail, (end - at) * sizeof(float));
    }
    return status | finite_status(top);
}
