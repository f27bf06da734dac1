/* The C library of hvd_compress. docs/formats.md describes the bytes.
 *
 * Callers own every buffer. Payloads may have any alignment. No payload or mean depends on the
 * instruction set, the thread count or the caller's floating-point mode.
 * build_ffi.py gives this file, less its preprocessor lines, to cffi.
 */
#ifndef HVDC_H
#define HVDC_H
#include <stddef.h>
#include <stdint.h>

/* A block shares one scale. A chunk is the unit of work, and fits the first-level cache. */
enum { HVDC_BLOCK = 512, HVDC_CHUNK = 4096 };
/* This many floats after a tensor's scales may be read, and are not used. */
enum { HVDC_SCALES_PADDING = 16 };
enum { HVDC_TRIM_STEPS = 4 };
enum { HVDC_SCALAR, HVDC_AVX2, HVDC_AVX512, HVDC_NEON, HVDC_ISA_COUNT };
enum { HVDC_FLOAT32, HVDC_FLOAT16, HVDC_BFLOAT16 };
/* Functions that return an int return these flags, or 0. */
enum { HVDC_NOT_FINITE = 1, HVDC_CORRUPT = 2, HVDC_WOKEN = 4 };

enum {
    HVDC_SIGN, HVDC_INTEGER, HVDC_LINEAR, HVDC_NATURAL, HVDC_SKETCH, /* These code blocks. */
    HVDC_CAST, HVDC_TOP, HVDC_RANDOM, HVDC_LOW_RANK                  /* These send floats. */
};
enum { HVDC_UNIT, HVDC_MEAN, HVDC_UNBIASED, HVDC_MAX, HVDC_L2 };

/* How a piece becomes bytes. A block becomes a float32 scale and `bits` bits a value or, as a
 * sketch, a bfloat16 scale and `levels` bits. */
typedef struct {
    int scheme;  /* HVDC_SIGN ... HVDC_LOW_RANK */
    int scale;   /* blocks: HVDC_UNIT ... HVDC_L2 */
    int bits;    /* blocks */
    int levels;  /* dithering; for a sketch, the values that it keeps, a multiple of 8 */
    int rotate;  /* signs and integers: transform each block first */
    int shrink;  /* dithering: send the least-squares scale, so that feedback is stable */
    int dtype;   /* floats: their type on the wire */
    int rescale; /* random: without a residual, multiply the values by size / count */
    int rank;    /* low rank: the rows of each factor */
    size_t block_bytes;
    float kept_share; /* of a block's directions */
} hvdc_format;

/* Where a call runs. */
typedef struct {
    int isa;
    int threads;
} hvdc_cpu;

/* Where one tensor's arrays are in this step. Those that a kernel can do without may be NULL. */
typedef struct {
    const uint8_t *gradient; /* of `dtype` */
    uint8_t *mean;           /* of `dtype`, and possibly the gradient itself */
    const uint8_t *weight;   /* of `weight_dtype`, if it decays */
    float *residual;
    const float *momentum;
    float *next_momentum;
    float *decay; /* the momentum of the weight decay */
    /* Of a matrix: one for each column and then for each row, and their reciprocals. */
    const float *scales, *inverses;
    /* A bit for each value, in whole words of 32. */
    const uint8_t *silent;
    uint8_t *woken;
    float residual_scale; /* multiplies the residual */
    float momentum_scale; /* multiplies the momentum */
    float decay_rate;     /* multiplies the weight */
    int16_t dtype, weight_dtype;
} hvdc_tensor;

/* A run of one tensor's values that is coded on its own. It is never empty. */
typedef struct {
    size_t tensor;
    size_t offset, size;  /* in values, within the tensor's arrays */
    size_t start, length; /* in bytes, within the payload */
    size_t count;         /* how many values a sparse scheme sends, or a matrix's width */
    size_t first_block;   /* where its random draws begin */
    size_t first_chunk;   /* how many chunks the pieces before it have */
    /* If it is rotated as part of a matrix: the columns, the rows unless those have no scales, and
     * the place of its first value in that matrix. Otherwise `width` is 0. */
    size_t width, height, origin;
    uint64_t seed;
} hvdc_piece;

/* The pieces of one bucket, and what they share in this step. */
typedef struct {
    const hvdc_tensor *tensors;
    const hvdc_piece *pieces;
    size_t count;
    float *const *second_residuals; /* for each piece, or NULL */
    uint64_t *checksums;            /* for each piece, or NULL */
    double *squares;                /* one sum for all pieces, or NULL */
    uint64_t counter;               /* twice the step, plus 1 in the second stage */
    float mu, feedback_rate, loss_scale, factor;
} hvdc_table;

/* `count` payloads that lie `stride` bytes apart, in rank order. */
typedef struct {
    const uint8_t *bytes;
    size_t stride, count;
} hvdc_payloads;

int hvdc_isa_supported(int isa);
int hvdc_has_openmp(void);

/* ---- Kernels on a table ----
 *
 * With g a gradient, a kernel that reads it takes x = g or, with momentum,
 *     next_momentum = momentum_scale momentum + g,  x = g + mu next_momentum.
 * It also adds the checksum of g to `checksums`, and the squares of g to `squares`. Those are summed
 * in float32 within a block, and in no fixed order beyond. With y a decoded mean, a kernel writes
 *     mean = factor y + d,  with d = decay_rate weight,
 * or if the tensor has a `decay`, factor y + loss_scale (d + mu (mu decay + d)).
 *
 * A piece's seed and the counter make the key of its random draws. If `kept_share` is below 1,
 * both stages take the first one's key. So the mean of the first lies within the directions that
 * the second keeps, and is offered there without the gain that makes up for the others.
 *
 * A value of a matrix is multiplied by its column's and its row's inverse before the rotation, and
 * by their scales after it is undone. A whole block within one row leaves the row's out, since its
 * own scale absorbs that. The blocks are followed by a bit for each row of each chunk, which is set
 * if x has a value there that is not zero. A row whose bit is clear in all payloads has a mean of
 * zero, and what the first stage has sent of it goes back into a residual.
 *
 * Such a residual is offered again in every step, and would keep its block's noise high after the
 * gradients have shrunk. So every HVDC_TRIM_STEPS steps, before a chunk of a matrix is encoded: if
 * what it offers where x is zero has over twice the norm of x, and x is not all zero, it is zeroed there.
 */

/* How many words of `scratch` the next three functions need. */
size_t hvdc_scratch_words(const hvdc_cpu *cpu, const hvdc_format *format, const hvdc_table *table);
/* Encode x + residual_scale residual, and leave in the residual what was not sent of it. The
 * schemes for blocks offer only the share `feedback_rate` of the residual. */
int hvdc_encode(const hvdc_cpu *cpu, const hvdc_format *format, const hvdc_table *table,
                uint8_t *payload, uint64_t *scratch);
/* Average the payloads and encode that, with the second residuals and the next counter. */
int hvdc_recode(const hvdc_cpu *cpu, const hvdc_format *format, const hvdc_table *table,
                const hvdc_payloads *payloads, uint8_t *reply, uint64_t *scratch);
/* Average the payloads into the means. HVDC_LOW_RANK takes one payload of float32 factors, left
 * and then right, and also subtracts their product from the residual. A tensor without a mean has
 * only its residual changed. */
int hvdc_decode(const hvdc_cpu *cpu, const hvdc_format *format, const hvdc_table *table,
                const hvdc_payloads *payloads, uint64_t *scratch);
/* residual = x + residual_scale residual. Without a residual this only checks x. */
int hvdc_accumulate(const hvdc_cpu *cpu, const hvdc_table *table);
/* Only add to `checksums` and `squares`. Checksums can be compared on one instruction set. */
void hvdc_checksum(const hvdc_cpu *cpu, const hvdc_table *table);
/* decay = mu decay + decay_rate weight or, with `undo`, the reverse. */
void hvdc_advance_decay(const hvdc_cpu *cpu, const hvdc_table *table, int undo);
/* woken = silent and (g != 0 or momentum != 0). It returns HVDC_WOKEN if it has set any bit. */
int hvdc_find_woken(const hvdc_cpu *cpu, const hvdc_table *table);
/* Zero the silent values of the means. What they held, over `factor`, goes into the piece's second
 * residual or, without one, into the tensor's. */
void hvdc_zero_silent(const hvdc_cpu *cpu, const hvdc_table *table);
/* Here a piece is `size` lines of a matrix, with `count` values each: rows if it has a `width`,
 * and else columns. For each line, write a float32 at its place in `out`: the sum, in order, of
 * the squares of n = min(count, HVDC_SAMPLES) values of the mean. With s half the key, those
 * are number (s + k) mod count of a row, and (s + k count / n) mod count of a column. */
enum { HVDC_SAMPLES = 64 };
void hvdc_sample_squares(const hvdc_cpu *cpu, const hvdc_table *table, uint8_t *out);

/* ---- Kernels on flat arrays ---- */

/* Round to the nearest value of `dtype`, ties to even. */
void hvdc_narrow(const hvdc_cpu *cpu, int dtype, const float *x, size_t n, uint8_t *out);
/* The float32 mean of the n values of `dtype` that begin at byte `start` of each payload. */
int hvdc_mean(const hvdc_cpu *cpu, int dtype, const hvdc_payloads *payloads, size_t start,
              size_t n, float *out);
/* Make the `count` rows orthonormal. A row that depends on earlier ones becomes zero. */
void hvdc_orthonormalize(float *rows, size_t count, size_t length);

#endif
