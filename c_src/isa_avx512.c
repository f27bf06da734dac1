/* AVX-512 F and DQ. isa_scalar.c says what each primitive does. */
#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq")
#endif
#define W 16
#define KERNELS hvdc_avx512
#include "internal.h"

INLINE unsigned top_bits(vu v) { return _mm512_movepi32_mask((__m512i)v); }
INLINE vu where_bits(unsigned bits, vu value) {
    return (vu)_mm512_maskz_mov_epi32((__mmask16)bits, (__m512i)value);
}
INLINE vf signed_by(unsigned bits, vf v) {
    return (vf)((vu)v ^ where_bits(bits, (vu){0} + SIGN_BIT));
}
INLINE vi max_int(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE vi min_int(vi a, vi b) { return (vi)_mm512_min_epi32((__m512i)a, (__m512i)b); }

/* A product with 1 or -1 is exact, so fusing it changes no bit. */
INLINE vf butterfly(vf v, vf partner, __mmask16 upper) {
    vf sign = _mm512_mask_blend_ps(upper, _mm512_set1_ps(1), _mm512_set1_ps(-1));
    return _mm512_fmadd_ps(v, sign, partner);
}
INLINE vf lane_butterflies(vf v) {
    v = butterfly(v, _mm512_permute_ps(v, 0xb1), 0xaaaa);
    v = butterfly(v, _mm512_permute_ps(v, 0x4e), 0xcccc);
    v = butterfly(v, _mm512_shuffle_f32x4(v, v, 0xb1), 0xf0f0);
    return butterfly(v, _mm512_shuffle_f32x4(v, v, 0x4e), 0xff00);
}
INLINE float lane_sum(vf v) {
    __m256 eight = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE vu load_u8(const uint8_t *p) {
    return (vu)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)p));
}
INLINE void store_u8(uint8_t *p, vu v) {
    _mm_storeu_si128((void *)p, _mm512_cvtepi32_epi8((__m512i)v));
}
INLINE vu load_u16(const uint8_t *p) {
    return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)p));
}
INLINE void store_u16(uint8_t *p, vu v) {
    _mm256_storeu_si256((void *)p, _mm512_cvtepi32_epi16((__m512i)v));
}
INLINE vf load_f16(const uint8_t *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)p));
}
INLINE void store_f16(uint8_t *p, vf v) {
    _mm256_storeu_si256((void *)p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

#include "kernels.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
