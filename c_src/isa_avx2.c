/* AVX2, FMA and F16C. isa_scalar.c says what each primitive does. */
#ifdef __x86_64__
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif
#define W 8
#define KERNELS hvdc_avx2
#include "internal.h"

INLINE unsigned top_bits(vu v) { return (unsigned)_mm256_movemask_ps((__m256)v); }

/* Tables with a vector for each byte. `lane` gives one lane of it. */
#define ROW(lane, b) \
    {lane(b, 0), lane(b, 1), lane(b, 2), lane(b, 3), lane(b, 4), lane(b, 5), lane(b, 6), lane(b, 7)}
#define ROWS_4(f, b) ROW(f, b), ROW(f, b + 1), ROW(f, b + 2), ROW(f, b + 3)
#define ROWS_16(f, b) ROWS_4(f, b), ROWS_4(f, b + 4), ROWS_4(f, b + 8), ROWS_4(f, b + 12)
#define ROWS_64(f, b) ROWS_16(f, b), ROWS_16(f, b + 16), ROWS_16(f, b + 32), ROWS_16(f, b + 48)
#define TABLE(f) {ROWS_64(f, 0), ROWS_64(f, 64), ROWS_64(f, 128), ROWS_64(f, 192)}

/* -1 in the lanes of the byte's set bits, and 1 in the others. */
#define UNIT(b, lane) ((b) >> (lane) & 1 ? -1 : 1)
static const vf units[256] = TABLE(UNIT);

/* The Hadamard transform of that. WALSH has a bit for each -1 in one row of the matrix. */
#define WALSH(lane) (((lane) & 1) * 0xaa ^ ((lane) >> 1 & 1) * 0xcc ^ ((lane) >> 2) * 0xf0)
#define TRANSFORMED(b, lane) (8 - 2 * __builtin_popcount((b) ^ WALSH(lane)))
static const vf transformed_units[256] = TABLE(TRANSFORMED);

INLINE vu where_bits(unsigned bits, vu value) { return (vu)((vi)units[bits & 255] >> 31) & value; }
INLINE vf signed_by(unsigned bits, vf v) { return units[bits & 255] * v; }
INLINE vi max_int(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE vi min_int(vi a, vi b) { return (vi)_mm256_min_epi32((__m256i)a, (__m256i)b); }

/* A product with 1 or -1 is exact, so fusing it changes no bit. */
INLINE vf lane_butterflies(vf v) {
    v = _mm256_fmadd_ps(v, units[0xaa], _mm256_shuffle_ps(v, v, 0xb1));
    v = _mm256_fmadd_ps(v, units[0xcc], _mm256_shuffle_ps(v, v, 0x4e));
    return _mm256_fmadd_ps(v, units[0xf0], _mm256_permute2f128_ps(v, v, 1));
}
/* Of three stages on equal magnitudes only the last one rounds, just as this product does. */
#define HAS_TRANSFORMED_SIGNS
INLINE vf transformed_signs(unsigned bits, vf scale) { return transformed_units[bits & 255] * scale; }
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
