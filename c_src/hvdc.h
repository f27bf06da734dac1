/* The C library of hvd_compress. docs/formats.md describes the bytes.
 *
 * Callers own every buffer. Payloads may have any alignment. No result depends on the
 * instruction set, the thread count or the caller's floating-point mode.
 * build_ffi.py gives this file, less its preprocessor lines, to cffi.
 */
#ifndef HVDC_H
#define HVDC_H
#include <stddef.h>
#include <stdint.h>

enum { HVDC_BLOCK = 512 };
enum { HVDC_SCALAR, HVDC_AVX2, HVDC_AVX512, HVDC_NEON, HVDC_ISA_COUNT };
enum { HVDC_FLOAT32, HVDC_FLOAT16, HVDC_BFLOAT16 };
/* Functions that return an int return these flags, or 0. */
enum { HVDC_NOT_FINITE = 1, HVDC_CORRUPT = 2 };

enum { HVDC_SIGN, HVDC_INTEGER, HVDC_LINEAR, HVDC_NATURAL };
enum { HVDC_UNIT, HVDC_MEAN, HVDC_UNBIASED, HVDC_MAX, HVDC_L2 };

/* How each block of HVDC_BLOCK values becomes a float32 scale and `bits` bits a value. */
typedef struct {
    int scheme;    /* HVDC_SIGN ... HVDC_NATURAL */
    int scale;     /* HVDC_UNIT ... HVDC_L2 */
    int bits;
    int levels;    /* dithering only */
    int rotate;    /* signs and integers: transform each block first */
    int shrink;    /* dithering: send the least-squares scale, so that feedback is stable */
} hvdc_format;

/* Where a call runs. */
typedef struct {
    int isa;
    int threads;
} hvdc_cpu;

int hvdc_isa_supported(int isa);
int hvdc_has_openmp(void);

/* Encode x + release * carry * residual, and leave in `residual`, which may be NULL, what was not
 * sent of x + carry * residual. */
void hvdc_encode_blocks(const hvdc_cpu *cpu, const hvdc_format *format, uint64_t key,
                        uint64_t first_block, const float *x, float *residual, float carry,
                        float release, size_t n, uint8_t *payload);
/* The mean of `count` payloads that lie `stride` bytes apart, from byte `start`. */
int hvdc_decode_blocks(const hvdc_cpu *cpu, const hvdc_format *format, uint64_t key,
                       uint64_t first_block, const uint8_t *rows, size_t start, size_t stride,
                       size_t count, size_t n, float *out);

/* Round to the nearest value of `dtype`, ties to even. */
void hvdc_narrow(const hvdc_cpu *cpu, int dtype, const float *x, size_t n, uint8_t *out);
/* The float32 mean of `count` arrays of `dtype`, laid out as for hvdc_decode_blocks. */
int hvdc_mean(const hvdc_cpu *cpu, int dtype, const uint8_t *rows, size_t start, size_t stride,
              size_t count, size_t n, float *out);

/* residual = x + carry * residual. With a NULL residual this only checks x. */
int hvdc_accumulate(const hvdc_cpu *cpu, const float *x, float *residual, float carry, size_t n);
/* g = gain * x; after = keep * before + g; r = g + mu * after; out = add ? out + add * r : r. */
void hvdc_nesterov(const hvdc_cpu *cpu, const float *x, float gain, const float *before,
                   float keep, float mu, float add, size_t n, float *after, float *out);

/* Accumulate as above, and list in rising order the k positions of largest magnitude.
 * Ties go to the lower position, and NaN counts as largest. 0 < k <= n. */
size_t hvdc_top_scratch(size_t n, size_t k);
void hvdc_top_positions(const hvdc_cpu *cpu, const float *x, float *residual, float carry,
                        size_t n, size_t k, uint64_t *scratch, int64_t *positions);
/* One position from each of k strata, turned by `shift` < n around the end. */
void hvdc_random_positions(uint64_t key, size_t shift, size_t n, size_t k, int64_t *positions);
/* Elias-Fano coding of rising positions, with `low` plain bytes a position, in `size` bytes. */
void hvdc_pack_positions(const int64_t *positions, size_t k, int low, uint8_t *out, size_t size);
int hvdc_unpack_positions(const uint8_t *in, size_t size, int low, size_t n, size_t k,
                          int64_t *positions);

/* Make the `count` rows orthonormal. A row that depends on earlier ones becomes zero. */
void hvdc_orthonormalize(float *rows, size_t count, size_t length);
/* out = left^T right, for factors of `rank` rows; residual (if not NULL) -= out. */
int hvdc_expand(const hvdc_cpu *cpu, const float *left, const float *right, size_t rank,
                size_t height, size_t width, float *residual, float *out);

#endif
