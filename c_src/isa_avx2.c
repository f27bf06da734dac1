/* AVX2 and F16C. isa_scalar.c says what each primitive does. */
#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif
#define W 8
#define KERNELS hvdc_avx2
#include "internal.h"

INLINE unsigned top_bits(vu v) { return (unsigned)_mm256_movemask_ps((__m256)v); }
INLINE vu where_bits(unsigned bits, vu value) {
    const vu lane = {1, 2, 4, 8, 16, 32, 64, 128};
    return (vu)((lane & bits) == lane) & value;
}
INLINE vi max_int(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE vi min_int(vi a, vi b) { return (vi)_mm256_min_epi32((__m256i)a, (__m256i)b); }

INLINE vf lane_butterflies(vf v) {
    const uint32_t s = SIGN_BIT;
    v = _mm256_permute_ps(v, 0xb1) + (vf)((vu)v ^ (vu){0, s, 0, s, 0, s, 0, s});
    v = _mm256_permute_ps(v, 0x4e) + (vf)((vu)v ^ (vu){0, 0, s, s, 0, 0, s, s});
    return _mm256_permute2f128_ps(v, v, 1) + (vf)((vu)v ^ (vu){0, 0, 0, 0, s, s, s, s});
}
INLINE float lane_sum(vf v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE __m128i pack_u16(vu v) {
    __m256i both = (__m256i)v;
    return _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
}
INLINE vu load_u8(const uint8_t *p) {
    return (vu)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)p));
}
INLINE void store_u8(uint8_t *p, vu v) {
    __m128i words = pack_u16(v);
    _mm_storel_epi64((void *)p, _mm_packus_epi16(words, words));
}
INLINE vu load_u16(const uint8_t *p) {
    return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)p));
}
INLINE void store_u16(uint8_t *p, vu v) { _mm_storeu_si128((void *)p, pack_u16(v)); }
INLINE vf load_f16(const uint8_t *p) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)p)); }
INLINE void store_f16(uint8_t *p, vf v) {
    _mm_storeu_si128((void *)p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

#include "kernels.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
