/* Takes a block's coding noise out of Adam's second moment. */

INLINE vf at_least(vf v, float least) {
    return (vf)choose(v < least, splat(float_bits(least)), (vu)v);
}

INLINE void denoise_block(const hvdc_job *j, const float *x, float *moment) {
    const float noise = j->gain * block_squares(x);
    vf y[VECTORS];
    EACH_IN_BLOCK(
        if (!k) prefetch(x + i * W);
        y[i] = at_least(load(moment + i * W, W) - noise, 0);)
    const float least = j->momentum_scale * BLOCK_SUM(y[i]);
    if (!isfinite(noise + least)) return;
    EACH_IN_BLOCK(
        if (!k) prefetch(moment + i * W);
        store(moment + i * W, at_least(y[i], least), W);)
}

static int denoise(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    size_t at = begin;
    for (; at + HVDC_BLOCK <= end; at += HVDC_BLOCK) denoise_block(&j, j.x + at, j.out + at);
    if (at == end) return 0;

    const size_t size = (end - at) * sizeof(float);
    float x[HVDC_BLOCK] = {0}, moment[HVDC_BLOCK] = {0};
    memcpy(x, j.x + at, size);
    memcpy(moment, j.out + at, size);
    denoise_block(&j, x, moment);
    memcpy(j.out + at, moment, size);
    return 0;
}
