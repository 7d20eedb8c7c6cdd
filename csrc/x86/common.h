// The primitives that all x86 widths spell alike. The including file defines the types, and MM and SI, which
// name an intrinsic of its width.
#pragma once

enum { LANES_128 = LANES / 4, VECTOR_BYTES = 4 * LANES };

INLINE vf f_set(float v) { return MM(set1_ps)(v); }
INLINE vf f_load(const void *p) { return MM(loadu_ps)((const float *)p); }
INLINE void f_store(void *p, vf v) { MM(storeu_ps)((float *)p, v); }
INLINE vf f_add(vf a, vf b) { return MM(add_ps)(a, b); }
INLINE vf f_sub(vf a, vf b) { return MM(sub_ps)(a, b); }
INLINE vf f_mul(vf a, vf b) { return MM(mul_ps)(a, b); }
INLINE vf f_div(vf a, vf b) { return MM(div_ps)(a, b); }
INLINE vf f_sqrt(vf v) { return MM(sqrt_ps)(v); }
INLINE vf f_min(vf a, vf b) { return MM(min_ps)(a, b); }
INLINE vf f_max(vf a, vf b) { return MM(max_ps)(a, b); }
INLINE vf f_clamp(vf v, vf low, vf high) { return f_min(f_max(v, low), high); }
INLINE vf f_from_int(vi v) { return MM(cvtepi32_ps)(v); }
INLINE vi i_truncate(vf v) { return MM(cvttps_epi32)(v); }
INLINE vi i_round(vf v) { return MM(cvtps_epi32)(v); }
INLINE vi f_bits(vf v) { return SI(castps)(v); }

INLINE vi i_set(uint32_t v) { return MM(set1_epi32)((int)v); }
INLINE vi i_load(const void *p) { return SI(loadu)((const vi *)p); }
INLINE void i_store(void *p, vi v) { SI(storeu)((vi *)p, v); }
INLINE vi i_add(vi a, vi b) { return MM(add_epi32)(a, b); }
INLINE vi i_sub(vi a, vi b) { return MM(sub_epi32)(a, b); }
INLINE vi i_mul(vi a, vi b) { return MM(mullo_epi32)(a, b); }
INLINE vi i_min(vi a, vi b) { return MM(min_epi32)(a, b); }
INLINE vi i_max(vi a, vi b) { return MM(max_epi32)(a, b); }
INLINE vi i_and(vi a, vi b) { return SI (and)(a, b); }
INLINE vi i_or(vi a, vi b) { return SI(or)(a, b); }
INLINE vi i_xor(vi a, vi b) { return SI(xor)(a, b); }
INLINE vi i_left(vi v, int n) { return MM(slli_epi32)(v, n); }
INLINE vi i_right(vi v, int n) { return MM(srli_epi32)(v, n); }
INLINE vi i_right_signed(vi v, int n) { return MM(srai_epi32)(v, n); }

INLINE vi w_sub(vi a, vi b) { return MM(sub_epi16)(a, b); }
INLINE vi w_right_signed(vi v, int n) { return MM(srai_epi16)(v, n); }
INLINE vi w_dot(vi a, vi b) { return MM(madd_epi16)(a, b); }

INLINE vi b_sub(vi a, vi b) { return MM(sub_epi8)(a, b); }
INLINE vi b_min(vi a, vi b) { return MM(min_epu8)(a, b); }
INLINE vi b_field(vi v, int shift, int bits) {
    return i_and(i_right(v, shift), i_set(0x01010101u * ((1 << bits) - 1)));
}
INLINE vi b_shuffle(vi table, vi index) { return MM(shuffle_epi8)(table, index); }

INLINE vi b_narrow(vi a, vi b, vi c, vi d) {
    return MM(packus_epi16)(MM(packs_epi32)(a, b), MM(packs_epi32)(c, d));
}

INLINE vi b_narrow_signed(vi a, vi b, vi c, vi d) {
    return MM(packs_epi16)(MM(packs_epi32)(a, b), MM(packs_epi32)(c, d));
}

#define HAS_PAIR_PRODUCTS 1
INLINE vi b_pair_products(vi a, vi b) { return MM(maddubs_epi16)(a, b); }
INLINE vi b_abs(vi v) { return MM(abs_epi8)(v); }

#ifndef HAS_MASK_REGISTERS
INLINE vi b_times_sign(vi v, vi of) { return MM(sign_epi8)(v, of); }
INLINE vi b_or_where(vi v, vi bytes, vi bit, vi value) {
    // psignb gives 0 where the bit is clear. It negates where the bit is the top one, so that is done twice.
    return i_or(v, MM(sign_epi8)(MM(sign_epi8)(value, bit), i_and(bytes, bit)));
}
INLINE vm m_and(vm a, vm b) { return MM(and_ps)(a, b); }
INLINE vm m_or(vm a, vm b) { return MM(or_ps)(a, b); }
INLINE unsigned m_bits(vm m) { return (unsigned)MM(movemask_ps)(m); }
INLINE vm f_less(vf a, vf b) { return MM(cmp_ps)(a, b, _CMP_LT_OQ); }
INLINE vm f_at_most(vf a, vf b) { return MM(cmp_ps)(a, b, _CMP_LE_OQ); }
INLINE vm f_equal(vf a, vf b) { return MM(cmp_ps)(a, b, _CMP_EQ_OQ); }
INLINE vf f_select(vm m, vf yes, vf no) { return MM(blendv_ps)(no, yes, m); }
INLINE vf f_add_where(vm m, vf a, vf b) { return f_add(a, m_and(m, b)); }
#endif

INLINE void l128_transpose(vi v[4]) {
    const vi ab01 = MM(unpacklo_epi32)(v[0], v[1]), ab23 = MM(unpackhi_epi32)(v[0], v[1]);
    const vi cd01 = MM(unpacklo_epi32)(v[2], v[3]), cd23 = MM(unpackhi_epi32)(v[2], v[3]);
    v[0] = MM(unpacklo_epi64)(ab01, cd01);
    v[1] = MM(unpackhi_epi64)(ab01, cd01);
    v[2] = MM(unpacklo_epi64)(ab23, cd23);
    v[3] = MM(unpackhi_epi64)(ab23, cd23);
}

INLINE vf l128_alternate(vf a, vf b, int first) {
    return first ? MM(shuffle_ps)(a, b, 0xdd) : MM(shuffle_ps)(a, b, 0x88);
}

INLINE vi l128_add_pairs(vi a, vi b, int largest) {
    if (largest <= INT16_MAX) return MM(madd_epi16)(MM(packs_epi32)(a, b), MM(set1_epi16)(1));
    const vf x = f_from_bits(a), y = f_from_bits(b);
    return i_add(f_bits(l128_alternate(x, y, 0)), f_bits(l128_alternate(x, y, 1)));
}

// Joins 16-bit numbers in integer registers, which leaves the vector units to the products. Those loads also
// run ahead of the vector ones, and so fetch their cache lines early.
INLINE __m128i gather_four(const uint8_t *p, const int at[4]) {
    if (at[0] == at[3]) return _mm_set1_epi16((short)read_u16(p + at[0]));
    if (at[1] == at[0] + 2 && at[2] == at[0]) return _mm_set1_epi32((int)read_u32(p + at[0]));
    uint64_t joined = read_four_u16(p, at);
    OPAQUE(joined, "r");
    return _mm_cvtsi64_si128((long long)joined);
}
INLINE __m128i gather_eight(const uint8_t *p, const int at[8]) {
    return at[0] == at[7] ? gather_four(p, at)
                          : _mm_unpacklo_epi64(gather_four(p, at), gather_four(p, at + 4));
}

INLINE void prefetch(const void *p) { _mm_prefetch((const char *)p, _MM_HINT_T0); }

#include "sums.h"
