/* NEON on aarch64. isa_scalar.c says what each primitive does. */
#ifdef __aarch64__
#include <arm_neon.h>
#define W 4
#define KERNELS hvdc_neon
#include "internal.h"

INLINE unsigned top_bits(vu v) { return vaddvq_u32((uint32x4_t)(v >> 31 << (vu){0, 1, 2, 3})); }
INLINE vu where_bits(unsigned bits, vu value) {
    return (vu)vtstq_u32(vdupq_n_u32(bits), (uint32x4_t){1, 2, 4, 8}) & value;
}
INLINE vf signed_by(unsigned bits, vf v) {
    return (vf)((vu)v ^ where_bits(bits, (vu){0} + SIGN_BIT));
}
INLINE vi max_int(vi a, vi b) { return (vi)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE vi min_int(vi a, vi b) { return (vi)vminq_s32((int32x4_t)a, (int32x4_t)b); }

INLINE vf lane_butterflies(vf v) {
    const uint32_t s = SIGN_BIT;
    v = (vf)vrev64q_f32((float32x4_t)v) + (vf)((vu)v ^ (vu){0, s, 0, s});
    return (vf)vextq_f32((float32x4_t)v, (float32x4_t)v, 2) + (vf)((vu)v ^ (vu){0, 0, s, s});
}
INLINE float lane_sum(vf v) { return (v[0] + v[2]) + (v[1] + v[3]); }

INLINE vu load_u8(const uint8_t *p) {
    uint32_t four;
    memcpy(&four, p, sizeof four);
    return (vu)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}
INLINE void store_u8(uint8_t *p, vu v) {
    uint16x4_t words = vmovn_u32((uint32x4_t)v);
    uint32_t four = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(words, words))), 0);
    memcpy(p, &four, sizeof four);
}
INLINE vu load_u16(const uint8_t *p) { return (vu)vmovl_u16(vreinterpret_u16_u8(vld1_u8(p))); }
INLINE void store_u16(uint8_t *p, vu v) {
    vst1_u8(p, vreinterpret_u8_u16(vmovn_u32((uint32x4_t)v)));
}
INLINE vf load_f16(const uint8_t *p) { return (vf)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE void store_f16(uint8_t *p, vf v) {
    vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)v)));
}

#include "kernels.h"
#endif
