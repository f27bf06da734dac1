/* Codecs that send a scale and a few bits a value for each block.
 *
 * A block is read from memory once, and all further work stays in the first-level cache.
 */

enum { PLANE = HVDC_BLOCK / 8 }; /* The bytes that hold one bit of each value. */
/* A block below this is sent as zero, so that an idle residual never decays into denormals. */
#define TINY 0x1p-100f

typedef struct __attribute__((packed, may_alias)) {
    float scale;
    uint8_t codes[];
} wire_block;
_Static_assert(sizeof(wire_block) == 4, "a block is a float32 followed by its codes");

/* The sum of `count` vectors by repeated halving. That order is the same at every lane count. */
INLINE vf halving_sum(vf *v, int count) {
    UNROLL for (int half = count / 2; half; half /= 2)
        UNROLL for (int at = 0; at < half; at++) v[at] += v[at + half];
    return v[0];
}

/* The sum of `term`, an expression in the vector index `i`, in that order. */
#define BLOCK_SUM(term)                                     \
    ({                                                      \
        vf part[VECTORS / 4];                               \
        UNROLL for (int at = 0; at < VECTORS / 4; at++) {   \
            vf q[4];                                        \
            UNROLL for (int k = 0; k < 4; k++) {            \
                const int i = at + k * (VECTORS / 4);       \
                q[k] = (term);                              \
            }                                               \
            part[at] = halving_sum(q, 4);                   \
        }                                                   \
        lane_sum(halving_sum(part, VECTORS / 4));           \
    })

/* Run the statements for each vector `i` of a block, which is vector `k` of its group. */
#define EACH_IN_BLOCK(...)                                \
    UNROLL_4 for (int g = 0; g < GROUPS; g++)             \
        UNROLL for (int k = 0; k < GROUP; k++) {          \
            const int i = g * GROUP + k;                  \
            __VA_ARGS__                                   \
        }

INLINE float block_max(const vf *y) {
    vi top = {0};
    UNROLL for (int i = 0; i < VECTORS; i++) top = max_int(top, magnitude(y[i]));
    return bits_float(lane_max(top));
}

/* ---- Bit planes: bit i of a plane belongs to value i ---- */

/* `group` holds floats or integers, so it is read by copying. */
INLINE void store_plane(uint8_t *plane, int g, const void *group, int bit) {
    uint16_t word = 0;
    UNROLL for (int k = 0; k < GROUP; k++)
        word |= (uint16_t)(top_bits((vu)load((const char *)group + 4 * W * k, W) << (31 - bit)) << (k * W));
    memcpy(plane + 2 * g, &word, sizeof word);
}

/* The bits of vector i, lowest first. */
INLINE unsigned load_plane(const uint8_t *plane, unsigned i) {
    if (W > 8) return plane[2 * i] | (unsigned)plane[2 * i + 1] << 8;
    return (unsigned)plane[i * W / 8] >> (i * W % 8);
}

/* ---- Quantisers: each writes the codes of y and returns the scale ---- */

/* `filled` is how many values of y are not padding. */
static float encode_signs(const hvdc_format *f, const vf *y, size_t filled, uint8_t *codes) {
    UNROLL for (int g = 0; g < GROUPS; g++) store_plane(codes, g, y + g * GROUP, 31);
    const float l1 = BLOCK_SUM(absolute(y[i]));
    if (!isfinite(l1)) return NAN;
    if (f->scale == HVDC_UNIT) return 1;
    return l1 < TINY ? 0 : l1 / (float)filled;
}

/* Codes of a plain block are centred on zero, which keeps zeros. A rotated block is close to
 * Gaussian, so it uses all codes, half a step off zero, and may clip its tails. */
INLINE float integer_centre(const hvdc_format *f) {
    return (float)(1 << (f->bits - 1)) - (f->rotate ? 0.5f : 1.0f);
}

INLINE float encode_integers(const hvdc_format *f, int bits, const vf *y, uint8_t *codes) {
    const float top = block_max(y), centre = integer_centre(f);
    if (!isfinite(top)) return NAN;
    if (top < TINY) return 0;
    float step = top / centre;
    if (f->rotate && bits < 8) {
        /* The best uniform step for a Gaussian, in units of its mean magnitude. */
        const float best = bits == 2 ? 1.25f / HVDC_BLOCK : 0.421875f / HVDC_BLOCK;
        const float fitted = BLOCK_SUM(absolute(y[i])) * best;
        step = fitted < step ? fitted : step;
    }
    const float inverse = 1 / step, rounder = 0x1.8p23f;
    const vi last = (vi)splat((uint32_t)(2 * centre));
    const int run = VECTORS * bits / 8;
    UNROLL for (int at = 0; at < run; at++) {
        vu byte = {0};
        UNROLL for (int k = 0; k < 8 / bits; k++) {
            vi code = (vi)((vu)(y[at + k * run] * inverse + centre + rounder) - float_bits(rounder));
            byte |= (vu)min_int(max_int(code, (vi){0}), last) << (k * bits);
        }
        store_u8(codes + at * W, byte);
    }
    return step;
}

INLINE vf level_value(const hvdc_format *f, vu level) {
    if (f->scheme == HVDC_LINEAR) return __builtin_convertvector((vi)level, vf);
    return (vf)((level + (uint32_t)(127 - f->levels)) << 23 & (vu)(level != 0));
}

/* Round `share`, in [0, 1], at random to a neighbouring level. */
INLINE vu dither(const hvdc_format *f, vf share, vu random) {
    if (f->scheme == HVDC_LINEAR) {
        vf uniform = __builtin_convertvector((vi)(random >> 8), vf) * 0x1p-24f;
        vi level = __builtin_convertvector(share * (float)f->levels + uniform, vi);
        return (vu)min_int(level, (vi)splat((uint32_t)f->levels));
    }
    /* Random bits added to the mantissa carry into the exponent with the right chance. A share
     * below the lowest level is lifted by it, and gets the level before. */
    const uint32_t lowest = (uint32_t)(128 - f->levels) << 23;
    vi small = (vi)share < (int32_t)lowest;
    vu lifted = (vu)(share + (vf)((vu)small & lowest));
    return ((lifted + (random >> 9)) >> 23) - (uint32_t)(127 - f->levels) + (vu)small;
}

static float encode_dithered(const hvdc_format *format, uint64_t key, uint64_t block, const vf *y,
                             uint8_t *codes, const float *next) {
    const hvdc_format f = *format;
    float norm = block_max(y);
    if (!isfinite(norm)) return NAN;
    if (norm < TINY) return 0;
    if (f.scale == HVDC_L2) {
        const float inverse = 1 / norm;
        norm *= sqrtf(BLOCK_SUM((y[i] * inverse) * (y[i] * inverse)));
    }
    const float inverse = 1 / norm;
    vu level[VECTORS];
    for (int i = 0; i < VECTORS; i++) {
        vi share = min_int((vi)(absolute(y[i]) * inverse), (vi)splat(float_bits(1.0f)));
        uint32_t counter = (uint32_t)(HVDC_BLOCK * block) + (uint32_t)(i * W);
        level[i] = dither(&f, (vf)share, random_bits(key, counter));
        if (i % GROUP == 0) prefetch(next + i * W);
    }
    UNROLL for (int g = 0; g < GROUPS; g++) store_plane(codes, g, y + g * GROUP, 31);
    for (int bit = 0; bit < f.bits - 1; bit++)
        UNROLL for (int g = 0; g < GROUPS; g++)
            store_plane(codes + PLANE * (bit + 1), g, level + g * GROUP, bit);
    if (!f.shrink) return f.scheme == HVDC_LINEAR ? norm / (float)f.levels : norm;
    const float square = BLOCK_SUM(level_value(&f, level[i]) * level_value(&f, level[i]));
    return square ? BLOCK_SUM(level_value(&f, level[i]) * absolute(y[i])) / square : 0;
}

/* ---- Their inverses: each writes a block, times `scale`, to a target ---- */

typedef struct {
    float *sum;
    const float *addend; /* added to the block if `adds` */
    int adds, fetches;
    const float *x; /* with `sum`, for fetch_half if `fetches` */
} target;

/* Without rotation, the first and the last loop over a block each ask for one half of a later
 * block of both arrays. */
INLINE void fetch_half(const float *x, const float *residual, int half, int i) {
    if ((unsigned)i % GROUP) return;
    prefetch(x + half * (HVDC_BLOCK / 2) + (unsigned)i * W / 2);
    prefetch(residual + half * (HVDC_BLOCK / 2) + (unsigned)i * W / 2);
}

INLINE void add_to(target t, int i, vf v) {
    if (t.fetches) fetch_half(t.x, t.sum, 1, i);
    store(t.sum + i * W, t.adds ? load(t.addend + i * W, W) + v : v, W);
}

INLINE void decode_integers(const hvdc_format *f, int bits, const uint8_t *codes, float scale,
                            target t) {
    const float centre = integer_centre(f);
    const int run = VECTORS * bits / 8;
    UNROLL for (int at = 0; at < run; at++) {
        vu byte = load_u8(codes + at * W);
        UNROLL for (int k = 0; k < 8 / bits; k++) {
            vi code = (vi)(byte >> (k * bits) & ((1u << bits) - 1));
            add_to(t, at + k * run, (__builtin_convertvector(code, vf) - centre) * scale);
        }
    }
}

static int decode_dithered(const hvdc_format *format, const uint8_t *codes, float scale, target t) {
    const hvdc_format f = *format;
    vi top = {0};
    for (int i = 0; i < VECTORS; i++) {
        vu level = {0};
        for (int bit = 0; bit < f.bits - 1; bit++)
            level |= where_bits(load_plane(codes + PLANE * (bit + 1), i), splat(1u << bit));
        top = max_int(top, (vi)level);
        vf v = level_value(&f, level) * scale;
        add_to(t, i, signed_by(load_plane(codes, i), v));
    }
    return top_bits((vu)(top > f.levels)) ? HVDC_CORRUPT : 0;
}

INLINE int decode_block(const hvdc_format *f, const uint8_t *codes, float scale, target t) {
    if (f->scheme == HVDC_SIGN) {
        const vf scales = (vf)splat(float_bits(scale));
        EACH_IN_BLOCK(add_to(t, i, signed_by(load_plane(codes, i), scales));)
    } else if (f->scheme != HVDC_INTEGER) {
        return decode_dithered(f, codes, scale, t);
    } else if (f->bits == 2) {
        decode_integers(f, 2, codes, scale, t);
    } else if (f->bits == 4) {
        decode_integers(f, 4, codes, scale, t);
    } else {
        decode_integers(f, 8, codes, scale, t);
    }
    return 0;
}

/* ---- Whole blocks ---- */

/* Store the scale, and say whether the residual still needs its update. */
INLINE int close_block(const hvdc_format *f, float scale, float *residual, wire_block *out) {
    if (f->rotate) scale *= 1.0f / HVDC_BLOCK; /* Transforming twice multiplies by the block size. */
    if (!isfinite(scale)) scale = NAN;
    out->scale = scale;
    if (!(scale > 0)) memset(out->codes, 0, PLANE * (size_t)f->bits);
    if (residual && isnan(scale)) memset(residual, 0, HVDC_BLOCK * sizeof *residual);
    return residual && !isnan(scale);
}

#include "kernels_onebit.h"
#include "kernels_sketch.h"

INLINE void encode_block(const hvdc_job *j, int rotate, size_t index, size_t filled,
                         const float *x, float *residual, wire_block *out) {
    const hvdc_format *f = j->format;
    const float residual_scale = j->residual_scale, feedback_rate = j->feedback_rate;
    const int y_is_total = !rotate && feedback_rate == 1;
    const uint64_t block = j->first_block + index;
    const signs s = rotate ? draw_signs(j->key, block) : (signs){0};
    factor_room room;
    const factors inverses = rotate ? inverses_of(j, index, &room) : (factors){0};
    vf y[VECTORS];
    EACH_IN_BLOCK(
        vf v = load(x + i * W, W);
        if (!rotate && !residual && !k) prefetch(x + i * W);
        if (residual) {
            if (!rotate) fetch_half(x, residual, 0, i);
            vf carried = residual_scale * load(residual + i * W, W);
            if (!y_is_total) store(residual + i * W, v + carried, W);
            v += feedback_rate * carried;
        }
        y[i] = rotate ? flip(v * factor(&inverses, g * GROUP, k), sign_bits(&s, g * GROUP, k)) : v;)
    if (rotate) hadamard(y, x);

    float scale = f->scheme == HVDC_SIGN      ? encode_signs(f, y, filled, out->codes)
                  : f->scheme != HVDC_INTEGER ? encode_dithered(f, j->key, block, y, out->codes, x)
                  : f->bits == 2              ? encode_integers(f, 2, y, out->codes)
                  : f->bits == 4              ? encode_integers(f, 4, y, out->codes)
                                              : encode_integers(f, 8, y, out->codes);
    if (!close_block(f, scale, residual, out)) return;
    scale = out->scale;

    if (!rotate) {
        const float *total = y_is_total ? (const float *)y : residual;
        decode_block(f, out->codes, -scale, (target){residual, total, .adds = 1, .fetches = 1, x});
        return;
    }
    decode_block(f, out->codes, scale, (target){.sum = (float *)y});
    hadamard(y, residual);
    const factors scales = scales_of(j, index, &room);
    EACH_IN_BLOCK(
        const vf sent = flip(y[i], sign_bits(&s, g * GROUP, k)) * factor(&scales, g * GROUP, k);
        store(residual + i * W, load(residual + i * W, W) - sent, W);)
}

static void encode_blocks(const hvdc_job *j, size_t first, size_t count, size_t filled,
                          const float *x, float *residual) {
    for (size_t n = 0; n < count; n++) {
        wire_block *out = (wire_block *)(j->bytes + (first + n) * j->format->block_bytes);
        float *own = residual ? residual + n * HVDC_BLOCK : NULL;
        if (j->format->rotate)
            encode_block(j, 1, first + n, HVDC_BLOCK, x + n * HVDC_BLOCK, own, out);
        else
            encode_block(j, 0, first + n, filled, x + n * HVDC_BLOCK, own, out);
    }
}

static int decode_blocks(const hvdc_job *j, size_t begin, size_t end) {
    const hvdc_format f = *j->format;
    const float count = (float)j->count;
    int status = 0;
    vi top = {0};
    for (size_t at = begin; at < end; at += HVDC_BLOCK) {
        const size_t index = at / HVDC_BLOCK;
        vf y[VECTORS];
        for (size_t r = 0; r < j->count; r++) {
            const wire_block *in =
                (const wire_block *)(j->rows + r * j->stride + index * f.block_bytes);
            if (in->scale < 0) status |= HVDC_CORRUPT;
            const target first = {.sum = (float *)y}, later = {first.sum, first.sum, .adds = 1};
            status |= r ? decode_block(&f, in->codes, in->scale / count, later)
                        : decode_block(&f, in->codes, in->scale / count, first);
        }
        float tail[HVDC_BLOCK], *out = at + HVDC_BLOCK <= end ? j->out + at : tail;
        signs s = {0};
        if (f.rotate) {
            s = draw_signs(j->key, j->first_block + index);
            hadamard(y, out);
            factor_room room;
            const factors scales = scales_of(j, index, &room);
            EACH_IN_BLOCK(y[i] *= factor(&scales, g * GROUP, k);)
        }
        EACH_IN_BLOCK(
            if (!f.rotate && !k) prefetch(out + i * W);
            top = max_int(top, magnitude(y[i]));
            store(out + i * W, flip(y[i], sign_bits(&s, g * GROUP, k)), W);)
        if (out == tail) memcpy(j->out + at, tail, (end - at) * sizeof(float));
    }
    return status | finite_status(top);
}

/* ---- The table of the formats that code blocks ---- */

typedef struct {
    /* `count` blocks from number `first` on. Each has `filled` values that are not padding. */
    void (*encode)(const hvdc_job *j, size_t first, size_t count, size_t filled, const float *x,
                   float *residual);
    hvdc_kernel *decode;
} coder;

/* By scheme, and by whether it rotates. */
static const coder CODERS[HVDC_CAST][2] = {
    [HVDC_SIGN] = {{encode_blocks, decode_blocks}, {encode_rotated_signs, decode_rotated_signs}},
    [HVDC_INTEGER] = {{encode_blocks, decode_blocks}, {encode_blocks, decode_blocks}},
    [HVDC_LINEAR] = {{encode_blocks, decode_blocks}, {encode_blocks, decode_blocks}},
    [HVDC_NATURAL] = {{encode_blocks, decode_blocks}, {encode_blocks, decode_blocks}},
    [HVDC_SKETCH] = {{encode_sketch, decode_sketch}, {encode_sketch, decode_sketch}},
};

INLINE const coder *coder_of(const hvdc_format *f) { return &CODERS[f->scheme][f->rotate != 0]; }

static int encode(const hvdc_job *j, size_t begin, size_t end) {
    const size_t count = (end - begin) / HVDC_BLOCK, at = begin + count * HVDC_BLOCK;
    const coder *own = coder_of(j->format);
    own->encode(j, begin / HVDC_BLOCK, count, HVDC_BLOCK, j->x + begin,
                j->residual ? j->residual + begin : NULL);
    if (at == end) return 0;

    const size_t size = (end - at) * sizeof(float);
    float x[HVDC_BLOCK] = {0}, residual[HVDC_BLOCK] = {0};
    memcpy(x, j->x + at, j->padded ? sizeof x : size);
    if (j->residual) memcpy(residual, j->residual + at, size);
    own->encode(j, at / HVDC_BLOCK, 1, end - at, x, j->residual ? residual : NULL);
    if (j->residual) memcpy(j->residual + at, residual, size);
    return 0;
}

static int decode(const hvdc_job *j, size_t begin, size_t end) {
    return coder_of(j->format)->decode(j, begin, end);
}
