// The primitives that only these formats need. Arm and POWER share the forms that vector operators spell.
//
//   f_permute(table, index)    each lane is the lane of `table` that the low 2, 3 or 4 bits of `index` name
//   b_less(a, b)               -1 in each byte of a that is less than b's as a signed number, and 0 in the
//   others b_add(a, b)                of each byte
//
// With HAS_16_BIT_PERMUTE:
//   w_look_up_where(indices, keys, key, table)
//                              where 16 bits of `keys` equal `key`, those of `indices` give way to the entry,
//                              of the 64 in `table`, that their low 6 bits name
#pragma once
#include "vector/basics.h"

#if PQ_X86
INLINE vi b_add(vi a, vi b) { return MM(add_epi8)(a, b); }
#if LANES == 16
#define HAS_16_BIT_PERMUTE 1
INLINE vf f_permute(vf table, vi index) { return _mm512_permutexvar_ps(index, table); }
INLINE vi b_less(vi a, vi b) { return _mm512_movm_epi8(_mm512_cmplt_epi8_mask(a, b)); }
INLINE vi w_look_up_where(vi indices, vi keys, vi key, const uint16_t *table) {
    return _mm512_mask2_permutex2var_epi16(i_load(table), indices, _mm512_cmpeq_epi16_mask(keys, key),
                                           i_load(table + 32));
}
#else
INLINE vi b_less(vi a, vi b) { return MM(cmpgt_epi8)(b, a); }
#if LANES == 8
INLINE vf f_permute(vf table, vi index) { return _mm256_permutevar8x32_ps(table, index); }
#else
INLINE vf f_permute(vf table, vi index) { return _mm_permutevar_ps(table, index); }
#endif
#endif
#else
typedef int8_t signed_byte_lanes __attribute__((vector_size(16)));
INLINE vi b_add(vi a, vi b) { return (vi)((byte_lanes)a + (byte_lanes)b); }
INLINE vi b_less(vi a, vi b) { return (vi)((signed_byte_lanes)a < (signed_byte_lanes)b); }
INLINE vf f_permute(vf table, vi index) {
    return (vf)b_shuffle((vi)table, (index & 3) * 0x04040404 + 0x03020100);
}
#endif
