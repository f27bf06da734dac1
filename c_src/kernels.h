/* The kernels, written once. Each isa_*.c includes this after defining its primitives. */

INLINE vu splat(uint32_t x) { return (vu){0} + x; }
INLINE vi magnitude(vf v) { return (vi)((vu)v & MAGNITUDE); }
INLINE vf absolute(vf v) { return (vf)magnitude(v); }
INLINE vu choose(vi mask, vu a, vu b) { return ((vu)mask & a) | (~(vu)mask & b); }

/* Loads and stores of `m` <= W floats. With m = W each is one unaligned instruction. */
INLINE vf load(const void *p, size_t m) {
    vf v = {0};
    memcpy(&v, p, 4 * m);
    return v;
}
INLINE void store(void *p, vf v, size_t m) { memcpy(p, &v, 4 * m); }

INLINE float load_float(const void *p) {
    float x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE uint32_t lane_max(vi v) {
    int32_t top = v[0];
    UNROLL for (int i = 1; i < W; i++) top = v[i] > top ? v[i] : top;
    return (uint32_t)top;
}

/* The status for a running maximum of magnitude bits. */
INLINE int finite_status(vi top) {
    return top_bits((vu)(top >= (int32_t)INFINITY_BITS)) ? HVDC_NOT_FINITE : 0;
}

/* Ask for the line that lies some way after `p`. Hardware prefetchers stop at each page. */
INLINE void prefetch(const void *p) { __builtin_prefetch((const void *)((uintptr_t)p + 4096), 0, 3); }

#include "kernels_rotation.h"
#include "kernels_scales.h"
#include "kernels_block.h"
#include "kernels_stream.h"

const hvdc_kernels KERNELS = {
    encode, decode, narrow, mean, accumulate, add, multiply, nesterov, mark, expand, zero_marked,
    where_zero, add_squares, checksum, squares,
};
