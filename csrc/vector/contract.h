// What an ISA writes by hand. Every kernel in this folder is written once, in these words.
//
// A vector has LANES 32-bit lanes (4, 8 or 16), which make QUADS 16-byte quads and VECTOR_BYTES bytes.
//   vf  floats      vi  integers, or four bytes a lane      vh  a 16-bit number a lane      vm  a flag a lane
// Memory is never assumed to be aligned. Arguments of type int, and arrays of them, are compile-time
// constants unless said otherwise, so an `if` on one costs nothing.
//
// f_set f_load f_store f_add f_sub f_mul f_div f_sqrt     exactly as IEEE 754 rounds them
// f_fma(a, b, c)            a * b + c, fused or not
// f_min(a, b) f_max(a, b)   a < b ? a : b and a > b ? a : b, which settles the sign of a zero
// f_clamp(v, low, high)     a NaN in v gives low; the sign of a zero is free
// f_less f_at_most f_equal  false for NaN
// f_select(m, yes, no)  f_add_where(m, a, b)  m_and  m_or  m_bits(m): lane i's flag in bit i
// f_sum(v)                  of all lanes, in any order
// f_look_up(table, index)   only with 16 lanes: the lanes of `table` that the low 4 bits of `index` name
// f_load_doubles  f_store_doubles  f_from_int  f_bits  f_from_bits
// i_truncate  i_round       toward zero, and to nearest even; out of range is free
//
// i_set i_of(array) i_load i_store i_add i_sub i_mul i_max (signed) i_and i_or i_xor
// i_left i_right i_right_signed      i_right_by(v, n): n varies at run time
// i_right_each(v, array)    the bits that come in are free. With 16 lanes it rotates, and takes negative
// counts i_load_signed_bytes(p)    LANES bytes, one to a lane
//
// b_sub  b_min (unsigned)   on each byte
// b_field(v, shift, bits)   those bits of each byte, moved down to bit 0
// b_shuffle(table, index)   each byte is the byte of its own quad of `table` that `index`, 0..15, names
// b_or_where(v, bytes, bit, value)   sets `value`, clear until now, in each byte where `bytes` has the `bit`
// b_narrow(a, b, c, d)      in each quad, the lanes of a, then of b, c and d, as bytes clamped to 0..255
// b_narrow_signed           the same, clamped to -128..127
//
// h_load h_store h_widen (with zeros) h_narrow (of 0..65535) h_to_float h_from_float (float16, nearest even)
// h_gather(p, at)           lane i from p + at[i], a field of one block after another. May read all those
// blocks
//
// q_gather(p, at, limit)    quad q from p + at[q]. May read anything in p..p + limit
// q_gather_pairs(p, at, pair)   the same for pair[0], and from 16 bytes further on for pair[1]
// q_load(p, stride)  q_store(p, stride, v)   quad q at p + q * stride, which varies at run time
// q_transpose(v[4])         lane j of v[i] swaps with lane i of v[j], within each quad
// q_swap(v[QUADS])          quad j of v[i] swaps with quad i of v[j]
// q_interleave(v)           lane j of quad q moves to lane j * QUADS + q
// q_add_pairs(a, b, largest)   a0+a1, a2+a3, b0+b1, b2+b3 in each quad. No lane's size passes `largest`
//
// sums                      running sums of byte products: in each lane, w's four bytes times x's
// sums_start(start)  sums_total(s)
// sums_add(s, w, x, step, reach)   `step` counts the calls since the start. x is signed; for w, see below
// sums_add_word(s, w, load_four_words(p), word, step, reach)   x is one of those words, in every lane
// WIDE_BIAS                 0 if sums_add wants wide codes signed, or 128 if it wants that added to them
// SIGNED_CODES              1 if w may also be negative, down to -reach
// TILE_START                optional: the bits of 1.5 * 2^23, so that a tile's sums are floats as they stand
//
// prefetch(p)               any address
#pragma once
#include "kernels.h"

// `reach` is either w's largest byte, below 128, or one of these.
enum {
    WIDE_CODES = 128, // w is any byte, and x is never -128
    ANY_BYTES = 256,  // x may be -128 too
};
