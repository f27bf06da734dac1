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

/* The arguments of one call. Each kernel reads the fields that its public function names. */
typedef struct {
    const hvdc_format *format;
    uint64_t key, first_block;
    const float *x, *before, *left, *right;
    float *residual, *after, *out;
    float carry, release, gain, keep, mu, add;
    const uint8_t *rows;
    uint8_t *bytes;
    size_t stride, count, height, width;
    int dtype;
    uint32_t threshold;
} hvdc_job;

/* A kernel handles items [begin, end). Ranges of values begin on a block. */
typedef int hvdc_kernel(const hvdc_job *job, size_t begin, size_t end);

typedef struct {
    hvdc_kernel *encode, *decode, *narrow, *mean, *accumulate, *nesterov, *mark, *expand;
} hvdc_kernels;

extern const hvdc_kernels hvdc_scalar, hvdc_avx2, hvdc_avx512, hvdc_neon;

/* Accumulate, and set bit i of `marks` where value i has magnitude bits >= threshold. */
void hvdc_mark(const hvdc_cpu *cpu, const float *x, float *residual, float carry, size_t n,
               uint32_t threshold, uint8_t *marks);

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

#ifdef W /* The lane count, defined by each isa_*.c. */
typedef float vf __attribute__((vector_size(4 * W)));
typedef int32_t vi __attribute__((vector_size(4 * W)));
typedef uint32_t vu __attribute__((vector_size(4 * W)));
#endif

#endif
