/* Kernels that treat each value alone. */

/* Run the statements for each vector of [begin, end): `m` values from index `i`. */
#define EACH_VECTOR(begin, end, ...)     \
    do {                                 \
        size_t i = (begin);              \
        for (; i + W <= (end); i += W) { \
            const size_t m = W;          \
            __VA_ARGS__                  \
        }                                \
        if (i < (end)) {                 \
            const size_t m = (end) - i;  \
            __VA_ARGS__                  \
        }                                \
    } while (0)

INLINE void store_as(int dtype, uint8_t *p, size_t i, vf v, size_t m) {
    if (dtype == HVDC_FLOAT32) {
        store(p + 4 * i, v, m);
        return;
    }
    uint8_t tail[2 * W], *to = m == W ? p + 2 * i : tail;
    if (dtype == HVDC_FLOAT16) {
        store_f16(to, v);
    } else {
        vu bits = (vu)v, rounded = bits + 0x7fff + (bits >> 16 & 1);
        /* Rounding could carry a NaN into infinity or zero. */
        store_u16(to, choose(magnitude(v) > (int32_t)INFINITY_BITS, bits | 0x400000, rounded) >> 16);
    }
    if (m < W) memcpy(p + 2 * i, tail, 2 * m);
}

INLINE vf load_as(int dtype, const uint8_t *p, size_t i, size_t m) {
    if (dtype == HVDC_FLOAT32) return load(p + 4 * i, m);
    uint8_t tail[2 * W] = {0};
    const uint8_t *from = m == W ? p + 2 * i : memcpy(tail, p + 2 * i, 2 * m);
    return dtype == HVDC_FLOAT16 ? load_f16(from) : (vf)(load_u16(from) << 16);
}

/* Call `function` with the job's dtype as a constant, so that each gets a loop of its own. */
#define BY_DTYPE(function, job, begin, end)                                    \
    (job->dtype == HVDC_FLOAT32   ? function(HVDC_FLOAT32, *job, begin, end)   \
     : job->dtype == HVDC_FLOAT16 ? function(HVDC_FLOAT16, *job, begin, end)   \
                                  : function(HVDC_BFLOAT16, *job, begin, end))

INLINE int narrow_to(int dtype, const hvdc_job j, size_t begin, size_t end) {
    EACH_VECTOR(begin, end, prefetch(j.x + i); store_as(dtype, j.bytes, i, load(j.x + i, m), m););
    return 0;
}

static int narrow(const hvdc_job *job, size_t begin, size_t end) {
    return BY_DTYPE(narrow_to, job, begin, end);
}

INLINE int mean_of(int dtype, const hvdc_job j, size_t begin, size_t end) {
    const float count = (float)j.count, share = 1.0f / count;
    const int share_is_exact = !(j.count & (j.count - 1));
    vi top = {0};
    EACH_VECTOR(begin, end,
        vf sum = load_as(dtype, j.rows, i, m);
        for (size_t r = 1; r < j.count; r++) sum += load_as(dtype, j.rows + r * j.stride, i, m);
        sum = share_is_exact ? sum * share : sum / count;
        top = max_int(top, magnitude(sum));
        prefetch(j.out + i);
        store(j.out + i, sum, m););
    return finite_status(top);
}

static int mean(const hvdc_job *job, size_t begin, size_t end) {
    return BY_DTYPE(mean_of, job, begin, end);
}

INLINE vf accumulated(const hvdc_job *j, size_t i, size_t m) {
    vf v = load(j->x + i, m);
    prefetch(j->x + i);
    if (j->residual) {
        prefetch(j->residual + i);
        v += j->residual_scale * load(j->residual + i, m);
        store(j->residual + i, v, m);
    }
    return v;
}

static int accumulate(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    vi top = {0};
    EACH_VECTOR(begin, end, top = max_int(top, magnitude(accumulated(&j, i, m))););
    return finite_status(top);
}

/* out += gain x. */
static int add(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    EACH_VECTOR(begin, end, store(j.out + i, load(j.out + i, m) + j.gain * load(j.x + i, m), m););
    return 0;
}

/* out *= gain. Magnitude bits from `threshold` on count as not finite. */
static int multiply(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    vi top = {0};
    EACH_VECTOR(begin, end,
        vf v = j.gain * load(j.out + i, m);
        top = max_int(top, magnitude(v));
        store(j.out + i, v, m););
    return lane_max(top) >= j.threshold ? HVDC_NOT_FINITE : 0;
}

static int mark(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    for (size_t at = begin; at < end; at += 64) {
        const size_t stop = min_size(at + 64, end);
        uint64_t word = 0;
        /* The threshold is above zero, so padding lanes stay unmarked. */
        EACH_VECTOR(at, stop,
            vu below = (vu)magnitude(accumulated(&j, i, m)) - j.threshold;
            word |= (uint64_t)top_bits(~below) << (i - at););
        memcpy(j.bytes + at / 8, &word, sizeof word);
    }
    return 0;
}

/* Where a value's bit in `rows` is set: residual += gain out, and out = 0. */
static int zero_marked(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    EACH_VECTOR(begin, end,
        const vi marked = (vi)where_bits(load_plane(j.rows, (unsigned)(i / W)), splat(~0u));
        const vf v = load(j.out + i, m);
        if (j.residual) {
            const vf before = load(j.residual + i, m);
            store(j.residual + i, (vf)choose(marked, (vu)(before + j.gain * v), (vu)before), m);
        }
        store(j.out + i, (vf)((vu)v & ~(vu)marked), m););
    return 0;
}

/* out = before where x is zero, and else 0. Where it finds no zero, it returns 0 instead. */
static int where_zero(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    vi least = (vi)splat(MAGNITUDE);
    EACH_VECTOR(begin, end, prefetch(j.x + i); least = min_int(least, magnitude(load(j.x + i, m))););
    if (!top_bits((vu)(least == 0))) return 0;
    EACH_VECTOR(begin, end,
        store(j.out + i, (vf)((vu)load(j.before + i, m) & (vu)(magnitude(load(j.x + i, m)) == 0)), m););
    return 1;
}

/* out += x^2. */
static int add_squares(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    EACH_VECTOR(begin, end,
        const vf v = load(j.x + i, m);
        store(j.out + i, load(j.out + i, m) + v * v, m););
    return 0;
}

/* g = gain x; after = momentum_scale before + g; r = g + mu after; out = add ? out + add r : r. */
static int nesterov(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    EACH_VECTOR(begin, end,
        vf g = j.gain * load(j.x + i, m), after = j.momentum_scale * load(j.before + i, m) + g;
        /* An idle weight's momentum would decay into denormals, which are slow. */
        after = (vf)((vu)after & (vu)(magnitude(after) >= (int32_t)float_bits(TINY)));
        vf result = g + j.mu * after;
        store(j.after + i, after, m);
        store(j.out + i, j.add ? load(j.out + i, m) + j.add * result : result, m););
    return 0;
}

/* out = left^T right, from its value `origin` on, and residual -= out. `rows` holds both factors,
 * which have `count` rows each. */
static int expand(const hvdc_job *job, size_t begin, size_t end) {
    const hvdc_job j = *job;
    vi top = {0};
    for (size_t at = begin, length; at < end; at += length) {
        const size_t row = (j.origin + at) / j.width, column = (j.origin + at) % j.width;
        const uint8_t *left = j.rows + 4 * row, *right = j.rows + 4 * (j.count * j.height + column);
        length = min_size(j.width - column, end - at);
        EACH_VECTOR(0, length,
            vf sum = load_float(left) * load(right + 4 * i, m);
            for (size_t r = 1; r < j.count; r++)
                sum += load_float(left + 4 * r * j.height) * load(right + 4 * (r * j.width + i), m);
            top = max_int(top, magnitude(sum));
            prefetch(j.out + at + i);
            store(j.out + at + i, sum, m);
            if (j.residual) {
                prefetch(j.residual + at + i);
                store(j.residual + at + i, load(j.residual + at + i, m) - sum, m);
            });
    }
    return finite_status(top);
}

INLINE float block_squares(const float *x) {
    return BLOCK_SUM(load(x + i * W, W) * load(x + i * W, W));
}

static double squares(const float *x, size_t size) {
    double sum = 0;
    size_t at = 0;
    for (; at + HVDC_BLOCK <= size; at += HVDC_BLOCK) sum += block_squares(x + at);
    if (at == size) return sum;
    float tail[HVDC_BLOCK] = {0};
    return sum + block_squares(memcpy(tail, x + at, (size - at) * sizeof *x));
}

/* A polynomial hash in each lane. Scaling and negation change only the high bits of a float,
 * whose sums could cancel, so those bits are first folded into the low ones. */
static uint64_t checksum(const uint8_t *bytes, size_t size) {
    enum { LANES = 4 * W, STRIDE = 4 * LANES };
    vu h[4] = {0};
    uint8_t tail[STRIDE] = {0};
    for (size_t at = 0; at < size; at += STRIDE) {
        const uint8_t *from = at + STRIDE <= size ? bytes + at : memcpy(tail, bytes + at, size - at);
        UNROLL for (int k = 0; k < 4; k++) {
            const vu v = (vu)load(from + 4 * W * k, W);
            if (k * W % 16 == 0) prefetch(from + 4 * W * k);
            h[k] = h[k] * 0x2c9277b5u + (v ^ v >> 15);
        }
    }
    uint64_t sum = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        sum += h[lane / W][lane % W] * (split_mix(0, (uint64_t)lane + 1) | 1);
    return sum;
}
