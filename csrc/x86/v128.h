// The primitives on 128-bit registers, without F16C or FMA. vector/primitives.h says what each must do.
#pragma once
#include "vector/primitives.h"

#include <immintrin.h>

#define LANES 4
#define MM(name) _mm_##name
#define SI(name) _mm_##name##_si128
typedef __m128 vf, vm;
typedef __m128i vi, vh;

INLINE vf f_from_bits(vi v) { return _mm_castsi128_ps(v); }
INLINE vi i_of(const int v[LANES]) { return _mm_setr_epi32(v[0], v[1], v[2], v[3]); }

#include "common.h"
#include "narrow.h"

INLINE vf f_fma(vf a, vf b, vf c) { return f_add(f_mul(a, b), c); }
INLINE float f_sum(vf v) { return sum_of_four(v); }
INLINE vf f_load_doubles(const uint8_t *p) { return load_four_doubles(p); }
INLINE void f_store_doubles(uint8_t *p, vf v) { store_four_doubles(p, v); }

INLINE vi i_load_signed_bytes(const uint8_t *p) {
    return _mm_cvtepi8_epi32(_mm_cvtsi32_si128((int)read_u32(p)));
}
INLINE vi i_right_by(vi v, int n) { return i_right(v, n); }
INLINE vi i_right_each(vi v, const int n[LANES]) {
    const vi low = _mm_blend_epi16(i_right(v, n[0]), i_right(v, n[1]), 0x0c);
    return _mm_blend_epi16(low, _mm_blend_epi16(i_right(v, n[2]), i_right(v, n[3]), 0xc0), 0xf0);
}

INLINE vh h_load(const uint8_t *p) { return _mm_loadl_epi64((const vh *)p); }
INLINE void h_store(uint8_t *p, vh v) { _mm_storel_epi64((vh *)p, v); }
INLINE vi h_widen(vh v) { return _mm_cvtepu16_epi32(v); }
INLINE vh h_narrow(vi v) { return _mm_packus_epi32(v, v); }

#include "vector/portable/single_128.h"
#include "vector/portable/soft_float16.h"
