/* What the dispatcher and the kernels of each instruction set share. */
#ifndef HVDC_INTERNAL_H
#define HVDC_INTERNAL_H
#include <math.h>
#include <string.h>

#include "hvdc.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The wire format is little-endian."
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__ /* Instrumented loops unroll badly, if at all. */
#define UNROLL
#define UNROLL_4
#define UNROLL_1
#else
#define UNROLL _Pragma("GCC unroll 32")
/* For loops over a block. Unrolled whole, they would outgrow the cache of decoded instructions. */
#define UNROLL_4 _Pragma("GCC unroll 4")
#define UNROLL_1 _Pragma("GCC unroll 1")
#endif

#define SIGN_BIT 0x80000000u
#define MAGNITUDE 0x7fffffffu
#define INFINITY_BITS 0x7f800000u

/* `size` values of a matrix, from its value `origin` on. The fields are those of hvdc.h. */
typedef struct {
    const float *scales, *inverses;
    size_t width, height, origin, size;
} hvdc_matrix;

/* The arguments of a kernel on flat arrays. Each kernel reads the fields that it names. */
typedef struct {
    const hvdc_format *format;
    hvdc_matrix matrix;
    uint64_t key, first_block;
    const float *x, *before;
    float *residual, *after, *out;
    float residual_scale, feedback_rate, gain, momentum_scale, mu, add;
    const uint8_t *rows;
    uint8_t *bytes;
    size_t stride, count, height, width, origin;
    int dtype;
    int padded; /* x goes on to the end of its last block */
    uint32_t threshold;
} hvdc_job;

/* A kernel handles the values [begin, end), and `begin` is the start of a block. */
typedef int hvdc_kernel(const hvdc_job *job, size_t begin, size_t end);

typedef struct {
    hvdc_kernel *encode, *decode, *narrow, *mean, *accumulate;
    hvdc_kernel *add, *multiply, *nesterov, *mark, *expand, *zero_marked, *where_zero;
    hvdc_kernel *add_squares;
    uint64_t (*checksum)(const uint8_t *bytes, size_t size);
    double (*squares)(const float *x, size_t size);
} hvdc_kernels;

extern const hvdc_kernels hvdc_scalar, hvdc_avx2, hvdc_avx512, hvdc_neon;

/* ---- dispatch.c ---- */

/* Fewer values than this are done sooner than a thread wakes. */
enum { THREAD_GRAIN = 8 * HVDC_CHUNK };

const hvdc_kernels *hvdc_kernels_of(const hvdc_cpu *cpu);
/* Work on the items [begin, end), as the thread with this number. */
typedef int hvdc_task(const void *argument, size_t begin, size_t end, int thread);
/* Give each thread one run of `items`, in multiples of `grain`, and join their statuses. */
int hvdc_spread(const hvdc_cpu *cpu, hvdc_task *task, const void *argument, size_t items,
                size_t grain);
/* Accumulate, and set bit i of `marks` where value i has magnitude bits >= threshold. */
void hvdc_mark(const hvdc_cpu *cpu, const float *x, float *residual, float residual_scale, size_t n,
               uint32_t threshold, uint8_t *marks);

/* ---- positions.c ---- */

/* Accumulate, and list in rising order the k positions of largest magnitude.
 * Ties go to the lower position, and NaN counts as largest. 0 < k <= n. */
size_t hvdc_top_scratch(size_t n, size_t k);
void hvdc_top_positions(const hvdc_cpu *cpu, const float *x, float *residual, float residual_scale,
                        size_t n, size_t k, uint64_t *scratch, int64_t *positions);
/* One position from each of k strata, turned by `shift` < n around the end. */
void hvdc_random_positions(uint64_t key, size_t shift, size_t n, size_t k, int64_t *positions);
/* Elias-Fano coding of k rising positions below n. */
void hvdc_pack_positions(const int64_t *positions, size_t n, size_t k, uint8_t *out);
int hvdc_unpack_positions(const uint8_t *in, size_t n, size_t k, int64_t *positions);

/* ---- sparse.c ---- */

/* Encode if there are no `payloads`, decode if there is no `payload`, and else recode. */
int hvdc_code_sparse(const hvdc_cpu *cpu, const hvdc_format *format, const hvdc_table *table,
                     const hvdc_payloads *payloads, uint8_t *payload, uint64_t *scratch);

/* TensorFlow's threads flush denormals and PyTorch's do not, so calls set the IEEE default. */
uint64_t hvdc_enter_ieee(void);
void hvdc_leave_ieee(uint64_t saved);

/* The counter-based generator: mixes `h`, a uint32_t or a vector of them, in place. */
#define HASH(h, key)                  \
    do {                              \
        h += (uint32_t)(key);         \
        h ^= h >> 16;                 \
        h *= 0x21f0aaadu;             \
        h ^= (uint32_t)((key) >> 32); \
        h ^= h >> 15;                 \
        h *= 0x735a2d97u;             \
        h ^= h >> 15;                 \
    } while (0)

INLINE uint32_t float_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float bits_float(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE size_t min_size(size_t a, size_t b) { return a < b ? a : b; }

INLINE size_t width_of(int dtype) { return dtype == HVDC_FLOAT32 ? 4 : 2; }

INLINE int is_sparse(const hvdc_format *f) {
    return f->scheme == HVDC_TOP || f->scheme == HVDC_RANDOM;
}

/* A tensor that goes without its residual in this step goes without the second one too. */
INLINE float *second_residual(const hvdc_table *t, size_t row) {
    return t->second_residuals && t->tensors[t->pieces[row].tensor].residual
               ? t->second_residuals[row]
               : NULL;
}

/* 64 random bits from a seed and a counter, by SplitMix64. */
INLINE uint64_t split_mix(uint64_t seed, uint64_t counter) {
    uint64_t z = seed + counter * 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

#ifdef W /* The lane count, defined by each isa_*.c. */
typedef float vf __attribute__((vector_size(4 * W)));
typedef int32_t vi __attribute__((vector_size(4 * W)));
typedef uint32_t vu __attribute__((vector_size(4 * W)));
#endif

#endif
