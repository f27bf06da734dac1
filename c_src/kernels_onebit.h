/* Rotated signs, the default codec. All of its work is fused into the passes of the transforms. */

#ifndef HAS_TRANSFORMED_SIGNS
/* `scale`, negated in each lane whose bit is set, after the stages within a vector. */
INLINE vf transformed_signs(unsigned bits, vf scale) {
    return lane_butterflies(signed_by(bits, scale));
}
#endif

/* A block on its way through the three phases below. */
typedef struct {
    vf y[VECTORS];
    float l1, inverse;
} rotated_block;

/* Add the residual, rotate, and write the signs. */
INLINE void rotate_block(const hvdc_job *j, const signs *s, const float *x, int feeds_back,
                         float *residual, const factors *inverses, uint8_t *codes, rotated_block *b) {
    const float residual_scale = j->residual_scale, feedback_rate = j->feedback_rate;
    vf *y = b->y, sums[LAST_RUNS];
    FIRST_PASSES(y,
        fetch_share(x, 0, base / 8, VECTORS / 8);
        EACH_OF(8,
            const vu bits = sign_bits(s, base, k);
            vf v = load(x + base * W + k * W, W);
            if (feeds_back) {
                const vf carried = residual_scale * load(residual + base * W + k * W, W);
                store(residual + base * W + k * W, v + carried, W);
                v += feedback_rate * carried;
            }
            r[k] = flip(v * factor(inverses, base, k), bits);)
        EACH_OF(8, r[k] = lane_butterflies(r[k]);));
    if (W < 8) memset(codes, 0, PLANE);
    /* The vectors of a last run are the ones that the first halvings of a block's sum add. */
    LAST_PASS(y,
        fetch_share(x, 1, run, LAST_RUNS);
        EACH_OF(LAST_RADIX,
            const unsigned i = run + k * LAST_RUNS;
            const uint16_t word = (uint16_t)top_bits((vu)r[k]);
            if (W >= 8)
                memcpy(codes + i * W / 8, &word, W / 8);
            else
                codes[i * W / 8] |= (uint8_t)(word << i * W % 8);
            y[i] = r[k];
            r[k] = absolute(r[k]);)
        sums[run] = halving_sum(r, LAST_RADIX);)
    b->l1 = lane_sum(halving_sum(sums, LAST_RUNS));
    b->inverse = 1 / b->l1; /* Squares alone could overflow or vanish. */
}

INLINE float unbiased_scale(const rotated_block *b) {
    return !isfinite(b->l1) ? NAN : b->l1 < TINY ? 0 : BLOCK_SUM(b->y[i] * b->inverse * b->y[i]);
}

/* Take what a receiver will decode out of the residual. */
INLINE void subtract_sent(const wire_block *sent, const signs *s, const factors *scales,
                          float *residual, rotated_block *b) {
    const vf scale = (vf)splat(float_bits(sent->scale));
    vf *y = b->y;
    FIRST_PASSES(y,
        fetch_share(residual, 0, base / 8, VECTORS / 8);
        EACH_OF(8, r[k] = transformed_signs(load_plane(sent->codes + base * W / 8, k), scale);));
    LAST_PASS(y,
        fetch_share(residual, 1, run, LAST_RUNS);
        EACH_OF(LAST_RADIX,
            const unsigned at = run * W + k * LAST_RUNS * W;
            const vf v = flip(r[k], sign_bits(s, run, k * LAST_RUNS)) * factor(scales, run, k * LAST_RUNS);
            store(residual + at, load(residual + at, W) - v, W);))
}

INLINE void encode_rotated(const hvdc_job *j, size_t first, size_t count, const float *x,
                           int feeds_back, float *residual) {
    for (size_t n = 0; n < count; n++) {
        wire_block *out = (wire_block *)(j->bytes + (first + n) * (sizeof(wire_block) + PLANE));
        float *own = feeds_back ? residual + n * HVDC_BLOCK : NULL;
        const signs s = draw_signs(j->key, j->first_block + first + n);
        rotated_block b;
        factor_room room;
        const factors inverses = inverses_of(j, first + n, &room);
        rotate_block(j, &s, x + n * HVDC_BLOCK, feeds_back, own, &inverses, out->codes, &b);
        if (!close_block(j->format, unbiased_scale(&b), own, out) || !feeds_back) continue;
        const factors scales = scales_of(j, first + n, &room);
        subtract_sent(out, &s, &scales, own, &b);
    }
}

static void encode_rotated_signs(const hvdc_job *j, size_t first, size_t count, size_t filled,
                                 const float *x, float *residual) {
    (void)filled;
    if (residual)
        encode_rotated(j, first, count, x, 1, residual);
    else
        encode_rotated(j, first, count, x, 0, NULL);
}

static int decode_rotated_signs(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    const float count = (float)j.count;
    int status = 0;
    vi top = {0};
    for (size_t at = begin; at < end; at += HVDC_BLOCK) {
        const size_t index = at / HVDC_BLOCK;
        const uint8_t *first = j.rows + index * (sizeof(wire_block) + PLANE);
        float tail[HVDC_BLOCK], *out = at + HVDC_BLOCK <= end ? j.out + at : tail;
        const signs s = draw_signs(j.key, j.first_block + index);
        vf y[VECTORS];
        factor_room room;
        const factors f = scales_of(job, index, &room);
        float scales[j.count];
        for (size_t row = 0; row < j.count; row++) {
            const float scale = ((const wire_block *)(first + row * j.stride))->scale;
            if (scale < 0) status |= HVDC_CORRUPT;
            scales[row] = scale / count;
        }
        FIRST_PASSES(y,
            const uint8_t *codes = first + sizeof(wire_block) + base * W / 8;
            vf scale = (vf)splat(float_bits(scales[0]));
            fetch_share(out, 0, base / 8, VECTORS / 8);
            if (j.count == 1) {
                EACH_OF(8, r[k] = transformed_signs(load_plane(codes, k), scale);)
            } else {
                EACH_OF(8, r[k] = signed_by(load_plane(codes, k), scale);)
                for (size_t row = 1; row < j.count; row++) {
                    scale = (vf)splat(float_bits(scales[row]));
                    EACH_OF(8, r[k] += signed_by(load_plane(codes + row * j.stride, k), scale);)
                }
                EACH_OF(8, r[k] = lane_butterflies(r[k]);)
            });
        LAST_PASS(y,
            fetch_share(out, 1, run, LAST_RUNS);
            EACH_OF(LAST_RADIX,
                const unsigned i = run * W + k * LAST_RUNS * W;
                const vf v = flip(r[k], sign_bits(&s, run, k * LAST_RUNS)) * factor(&f, run, k * LAST_RUNS);
                top = max_int(top, magnitude(v));
                store(out + i, v, W);))
        if (out == tail) memcpy(j.out + at, tail, (end - at) * sizeof(float));
    }
    return status | finite_status(top);
}
