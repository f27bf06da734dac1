/* One lane. The primitives here define what those of the other instruction sets must do. */
#define W 1
#define KERNELS hvdc_scalar
#include "internal.h"

/* The top bit of each lane, lane 0 lowest. */
INLINE unsigned top_bits(vu v) { return v[0] >> 31; }
/* `value` in each lane whose bit is set, else 0. Bits from W on are ignored. */
INLINE vu where_bits(unsigned bits, vu value) { return value & (0u - (bits & 1)); }
/* v, negated in each lane whose bit is set. */
INLINE vf signed_by(unsigned bits, vf v) {
    return (vf)((vu)v ^ where_bits(bits, (vu){0} + SIGN_BIT));
}
INLINE vi max_int(vi a, vi b) { return a[0] > b[0] ? a : b; }
INLINE vi min_int(vi a, vi b) { return a[0] < b[0] ? a : b; }
/* The Hadamard stages that pair lanes of one vector, nearest first. */
INLINE vf lane_butterflies(vf v) { return v; }
/* Add the upper half of the lanes to the lower half until one is left. */
INLINE float lane_sum(vf v) { return v[0]; }

/* Stores take lanes that already fit the narrow type. */
INLINE vu load_u8(const uint8_t *p) { return (vu){*p}; }
INLINE void store_u8(uint8_t *p, vu v) { *p = (uint8_t)v[0]; }
INLINE vu load_u16(const uint8_t *p) { return (vu){p[0] | (uint32_t)p[1] << 8}; }
INLINE void store_u16(uint8_t *p, vu v) {
    p[0] = (uint8_t)v[0];
    p[1] = (uint8_t)(v[0] >> 8);
}

INLINE vf load_f16(const uint8_t *p) {
    uint32_t half = load_u16(p)[0], magnitude = half & 0x7fff, bits;
    if (magnitude >= 0x7c00)
        bits = INFINITY_BITS | magnitude << 13 | (magnitude > 0x7c00 ? 0x400000u : 0);
    else if (magnitude >= 0x400)
        bits = (magnitude << 13) + (112u << 23);
    else
        bits = float_bits((float)magnitude * 0x1p-24f);
    return (vf){bits_float(bits | (half & 0x8000) << 16)};
}

INLINE void store_f16(uint8_t *p, vf v) {
    uint32_t bits = float_bits(v[0]), magnitude = bits & MAGNITUDE, half;
    if (magnitude > INFINITY_BITS)
        half = 0x7e00 | (magnitude >> 13 & 0x3ff);
    else if (magnitude >= float_bits(65520.0f))
        half = 0x7c00;
    else if (magnitude >= float_bits(0x1p-14f))
        half = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    else /* Floats near 0.5 lie 2^-24 apart, as subnormal halves do, so the sum rounds. */
        half = float_bits(bits_float(magnitude) + 0.5f) - float_bits(0.5f);
    store_u16(p, (vu){half | (bits >> 16 & 0x8000)});
}

#include "kernels.h"
