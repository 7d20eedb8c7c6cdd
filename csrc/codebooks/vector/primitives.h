// The primitives that only these formats need. Arm and POWER share the forms that vector operators spell.
//
// f_permute(table, index)    each lane is the lane of `table` that the low 2, 3 or 4 bits of `index` name
// i_join(pieces, bytes)      the 4 or 8 bytes at each of the addresses, one after another
// i_load_byte_pairs(p)       2 * LANES bytes, each widened to 16 bits with zeros
// b_negate_where(v, bits)    negates byte i where bit i of those at the address `bits` is set
// b_less(a, b)               -1 in each byte of a that is less than b's as a signed number, and 0 in the
// others b_times(v, factors)        the low 8 bits of each byte times its lane's factor in the array
#pragma once
#include "vector/basics.h"

#if LANES < 16
// Byte i has bit i of those at `bits` in its place i % 8, and `*place` has only that place set.
INLINE vi spread_bits(const uint8_t *bits, vi *place) {
    int bytes[LANES], places[LANES];
    EACH(i, LANES) bytes[i] = 0x01010101 * (i / 2), places[i] = (int)(0x08040201u << i % 2 * 4);
    *place = i_of(places);
    return b_shuffle(i_set(LANES == 8 ? read_u32(bits) : read_u16(bits)), i_of(bytes));
}
#endif

#if !PQ_X86
typedef int8_t signed_byte_lanes __attribute__((vector_size(16)));

INLINE vf f_permute(vf table, vi index) {
    return (vf)b_shuffle((vi)table, (index & 3) * 0x04040404 + 0x03020100);
}
INLINE vi i_join(const int8_t *const *pieces, int bytes) {
    typedef uint64_t pair __attribute__((vector_size(16)));
    if (bytes == 8) return (vi)(pair){read_u64(pieces[0]), read_u64(pieces[1])};
    return (vi){read_u32(pieces[0]), read_u32(pieces[1]), read_u32(pieces[2]), read_u32(pieces[3])};
}
INLINE vi b_negate_where(vi v, const uint8_t *bits) {
    vi place;
    const vi spread = spread_bits(bits, &place), set = (vi)((byte_lanes)(spread & place) != 0);
    return b_sub(v ^ set, set);
}
INLINE vi i_load_byte_pairs(const uint8_t *p) {
    typedef uint8_t eight_bytes __attribute__((vector_size(8)));
    typedef uint16_t eight_pairs __attribute__((vector_size(16)));
    return (vi) __builtin_convertvector((eight_bytes)read_u64(p), eight_pairs);
}
INLINE vi b_less(vi a, vi b) { return (vi)((signed_byte_lanes)a < (signed_byte_lanes)b); }
INLINE vi b_times(vi v, const int factors[LANES]) {
    return (vi)((byte_lanes)v * (byte_lanes)(i_of(factors) * 0x01010101));
}
#else
INLINE vi b_times(vi v, const int factors[LANES]) {
    int pairs[LANES];
    EACH(i, LANES) pairs[i] = factors[i] * 0x00010001;
    const vi low = i_and(MM(mullo_epi16)(v, i_of(pairs)), i_set(0x00ff00ff));
    return i_or(low, MM(mullo_epi16)(i_and(v, i_set(0xff00ff00)), i_of(pairs)));
}

INLINE vi i_load_byte_pairs(const uint8_t *p) { return MM(cvtepu8_epi16)(h_load(p)); }

INLINE __m128i join_16_bytes(const int8_t *const *p, int bytes) {
    if (bytes == 4)
        return _mm_setr_epi32((int)read_u32(p[0]), (int)read_u32(p[1]), (int)read_u32(p[2]),
                              (int)read_u32(p[3]));
    return _mm_set_epi64x((long long)read_u64(p[1]), (long long)read_u64(p[0]));
}

// Gather instructions are slower than these loads.
INLINE vi i_join(const int8_t *const *pieces, int bytes) {
    __m128i v[LANES_128];
    EACH(q, LANES_128) v[q] = join_16_bytes(pieces + q * 16 / bytes, bytes);
#if LANES == 16
    return _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_set_m128i(v[1], v[0])),
                              _mm256_set_m128i(v[3], v[2]), 1);
#elif LANES == 8
    return _mm256_set_m128i(v[1], v[0]);
#else
    return v[0];
#endif
}

INLINE vf f_permute(vf table, vi index) {
#if LANES == 16
    return _mm512_permutexvar_ps(index, table);
#elif LANES == 8
    return _mm256_permutevar8x32_ps(table, index);
#else
    return _mm_permutevar_ps(table, index);
#endif
}

#if LANES == 16
INLINE vi b_negate_where(vi v, const uint8_t *bits) {
    return _mm512_mask_sub_epi8(v, read_u64(bits), i_set(0), v);
}
INLINE vi b_less(vi a, vi b) { return _mm512_movm_epi8(_mm512_cmplt_epi8_mask(a, b)); }
#else
INLINE vi b_negate_where(vi v, const uint8_t *bits) {
    vi place;
    const vi spread = spread_bits(bits, &place), set = MM(cmpeq_epi8)(i_and(spread, place), place);
    return b_sub(i_xor(v, set), set);
}
INLINE vi b_less(vi a, vi b) { return MM(cmpgt_epi8)(b, a); }
#endif
#endif
