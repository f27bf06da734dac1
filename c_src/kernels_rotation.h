/* The rotation of a block: random signs, then an unnormalised Hadamard transform.
 *
 * The transform makes two or three passes over the block, each doing up to three stages between
 * vectors in registers. Callers fuse their own work into the first pass and the last.
 */

enum {
    VECTORS = HVDC_BLOCK / W,
    QUARTER = VECTORS / 4,
    GROUP = 16 / W, /* vectors in a group of 16 values, the unit of packing */
    GROUPS = HVDC_BLOCK / 16,
    LAST_RADIX = VECTORS > 64 ? VECTORS / 64 : VECTORS / 8,
    LAST_RUNS = VECTORS / LAST_RADIX,
};

INLINE vu random_bits(uint64_t key, uint32_t counter) {
    vu h;
    UNROLL for (int lane = 0; lane < W; lane++) h[lane] = (uint32_t)lane;
    h += counter;
    HASH(h, key);
    return h;
}

/* Value 16 g + l of a block changes sign if bit 31 - g of word l is set. */
typedef struct {
    vu words[GROUP];
} signs;

INLINE signs draw_signs(uint64_t key, uint64_t block) {
    signs s;
    UNROLL for (int k = 0; k < GROUP; k++)
        s.words[k] = random_bits(key, (uint32_t)(16 * block) + (uint32_t)(k * W));
    return s;
}

/* The sign bits for vector `base` + `step`, where `step` is a constant and one of the two is a
 * multiple of GROUP. The shift by `base` is then shared by a whole run. */
INLINE vu sign_bits(const signs *s, unsigned base, unsigned step) {
    return s->words[(base + step) % GROUP] << base / GROUP << step / GROUP & SIGN_BIT;
}

INLINE vf flip(vf v, vu bits) { return (vf)((vu)v ^ bits); }

INLINE void butterflies(vf *r, int radix) {
    UNROLL for (int h = 1; h < radix; h *= 2)
        UNROLL for (int k = 0; k < radix; k++)
            if (!(k & h)) {
                vf a = r[k], b = r[k + h];
                r[k] = a + b;
                r[k + h] = a - b;
            }
}

/* The statements fill `r` with the eight vectors from number `base` on, with their stages within
 * a vector done. All further stages but the last ones are left in y. */
#define FIRST_PASSES(y, ...)                                                 \
    do {                                                                     \
        UNROLL_1 for (unsigned base = 0; base < VECTORS; base += 8) {        \
            vf r[8];                                                         \
            __VA_ARGS__                                                      \
            butterflies(r, 8);                                               \
            UNROLL for (int k = 0; k < 8; k++) y[base + k] = r[k];           \
        }                                                                    \
        UNROLL_1 for (int run = 0; VECTORS > 64 && run < VECTORS / 8; run++) { \
            vf r[8], *first = y + run / 8 * 64 + run % 8;                    \
            UNROLL for (int k = 0; k < 8; k++) r[k] = first[8 * k];          \
            butterflies(r, 8);                                               \
            UNROLL for (int k = 0; k < 8; k++) first[8 * k] = r[k];          \
        }                                                                    \
    } while (0)

/* The statements get in `r[k]` the finished vector number `run` + k LAST_RUNS. */
#define LAST_PASS(y, ...)                                                              \
    UNROLL_1 for (unsigned run = 0; run < LAST_RUNS; run++) {                          \
        vf r[LAST_RADIX];                                                              \
        UNROLL for (int k = 0; k < LAST_RADIX; k++) r[k] = y[run + k * LAST_RUNS];     \
        butterflies(r, LAST_RADIX);                                                    \
        __VA_ARGS__                                                                    \
    }

#define EACH_OF(count, ...) UNROLL for (unsigned k = 0; k < (count); k++) { __VA_ARGS__ }

/* Ask for the line that lies a chunk after `p`, since a step may scan a whole chunk before it codes
 * it. A fetch into the first-level cache would hold up the loads of a matrix's scales. */
INLINE void prefetch_chunk(const float *p) {
    __builtin_prefetch((const void *)((uintptr_t)p + HVDC_CHUNK * sizeof *p), 0, 2);
}

/* A core has few loads in flight, so memory is kept busy only by asking for it evenly. Each run of
 * a pass asks for its share of one half of a later block. */
INLINE void fetch_share(const float *block, unsigned half, unsigned run, unsigned runs) {
    const unsigned lines = HVDC_BLOCK / 2 / 16;
    if (runs <= lines)
        EACH_OF(lines / runs, prefetch_chunk(block + 16 * (half * lines + run * (lines / runs) + k));)
    else if (run % (runs / lines) == 0)
        prefetch_chunk(block + 16 * (half * lines + run / (runs / lines)));
}

/* The transform alone, in place. Meanwhile it fetches a later block of `next`. */
static void hadamard(vf *y, const float *next) {
    FIRST_PASSES(y,
        fetch_share(next, 0, base / 8, VECTORS / 8);
        EACH_OF(8, r[k] = lane_butterflies(y[base + k]);));
    LAST_PASS(y,
        fetch_share(next, 1, run, LAST_RUNS);
        EACH_OF(LAST_RADIX, y[run + k * LAST_RUNS] = r[k];))
}
