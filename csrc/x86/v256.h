// The primitives on 256-bit registers. vector/primitives.h says what each must do.
#pragma once
#include "vector/primitives.h"

#include <immintrin.h>

#define LANES 8
#define MM(name) _mm256_##name
#define SI(name) _mm256_##name##_si256
typedef __m256 vf, vm;
typedef __m256i vi;
typedef __m128i vh;

INLINE vf f_from_bits(vi v) { return _mm256_castsi256_ps(v); }
INLINE vi i_of(const int v[LANES]) {
    return _mm256_setr_epi32(v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]);
}

#include "common.h"
#include "narrow.h"

INLINE vf f_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE float f_sum(vf v) {
    return sum_of_four(_mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1)));
}

INLINE vf f_load_doubles(const uint8_t *p) {
    return _mm256_set_m128(load_four_doubles(p + 32), load_four_doubles(p));
}
INLINE void f_store_doubles(uint8_t *p, vf v) {
    store_four_doubles(p, _mm256_castps256_ps128(v));
    store_four_doubles(p + 32, _mm256_extractf128_ps(v, 1));
}

INLINE vi i_load_signed_bytes(const uint8_t *p) {
    return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const vh *)p));
}
INLINE vi i_right_by(vi v, int n) { return _mm256_srlv_epi32(v, i_set(n)); }
INLINE vi i_right_each(vi v, const int n[LANES]) { return _mm256_srlv_epi32(v, i_of(n)); }

INLINE vh h_load(const uint8_t *p) { return load_128(p); }
INLINE void h_store(uint8_t *p, vh v) { _mm_storeu_si128((vh *)p, v); }
INLINE vi h_widen(vh v) { return _mm256_cvtepu16_epi32(v); }
INLINE vh h_narrow(vi v) {
    return _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
}
INLINE vf h_to_float(vh v) { return _mm256_cvtph_ps(v); }
INLINE vh h_from_float(vf v) { return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

INLINE vi load_2x128(const uint8_t *a, const uint8_t *b) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load_128(a)), load_128(b), 1);
}

INLINE vi l128_gather(const uint8_t *p, const int at[LANES_128], int limit) {
    (void)limit;
    if (at[1] == at[0]) return _mm256_broadcastsi128_si256(load_128(p + at[0]));
    return at[1] == at[0] + 16 ? i_load(p + at[0]) : load_2x128(p + at[0], p + at[1]);
}

INLINE void l128_swap(vi v[LANES_128]) {
    const vi firsts = _mm256_inserti128_si256(v[0], _mm256_castsi256_si128(v[1]), 1);
    v[1] = _mm256_permute2x128_si256(v[0], v[1], 0x31);
    v[0] = firsts;
}

INLINE void l128_load_pairs(const uint8_t *p, const int at[LANES_128], vi v[2]) {
    EACH(i, 2) v[i] = i_load(p + at[i]);
}
INLINE void l128_unzip(vi v[2]) { l128_swap(v); }

INLINE vi l128_load(const uint8_t *p, size_t stride) { return load_2x128(p, p + stride); }
INLINE void l128_store(uint8_t *p, size_t stride, vi v) {
    h_store(p, _mm256_castsi256_si128(v));
    h_store(p + stride, _mm256_extracti128_si256(v, 1));
}

INLINE vi l128_interleave(vi v) {
    return _mm256_permutevar8x32_epi32(v, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
