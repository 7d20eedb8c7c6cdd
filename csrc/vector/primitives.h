// What an ISA writes by hand. Every kernel under this folder is written once, in these primitives.
//
// A vector has LANES 32-bit lanes (4, 8 or 16). That is LANES_128 128-bit lanes, and VECTOR_BYTES bytes.
// "Lane" alone means a 32-bit one.
//
//     vf   a float in each lane                 vh   a 16-bit number for each lane
//     vi   an integer, or four bytes, in each   vm   a flag for each lane
//
// Memory is never assumed to be aligned. Arguments of type int, and arrays of them, are compile-time
// constants unless said otherwise, so an `if` on one costs nothing.
#pragma once
#include "kernels.h"

// clang-format off
//
// ---- Floats
//   f_set  f_load  f_store
//   f_add  f_sub  f_mul  f_div  f_sqrt    rounded exactly as IEEE 754 says
//   f_round                               to the nearest whole number, and a tie to the even one
//   f_fma(a, b, c)                        a * b + c, fused or not
//   f_min(a, b)  f_max(a, b)              a < b ? a : b and a > b ? a : b, which settles the sign of a zero
//   f_clamp(v, low, high)                 a NaN in v gives low; a zero may have either sign
//   f_less  f_at_most  f_equal            false for NaN
//   f_select(m, yes, no)
//   f_add_where(m, a, b)                  a + b in the flagged lanes, and a in the others
//   f_sum(v)                              of all lanes, in any order
//   f_load_doubles  f_store_doubles       LANES float64s
//   f_from_int  f_bits  f_from_bits
//   m_and  m_or
//   m_bits(m)                             lane i's flag in bit i
//
// ---- 32-bit integers
//   i_set  i_of(array)  i_load  i_store
//   i_add  i_sub  i_mul  i_and  i_or  i_xor
//   i_min  i_max                          signed
//   i_truncate  i_round                   of floats, toward zero and to nearest even; undefined out of range
//   i_left  i_right  i_right_signed
//   i_right_by(v, n)                      n varies at run time
//   i_right_each(v, array)                lane i by array[i]; the bits that come in are undefined
//   i_load_signed_bytes(p)                LANES bytes, one to a lane
//
// ---- Bytes
//   b_sub  b_min                          b_min is unsigned
//   b_field(v, shift, bits)               those bits of each byte, moved down to bit 0
//   b_shuffle(table, index)               each byte is byte `index` (0 to 15) of its own 128-bit lane of `table`
//   b_or_where(v, bytes, bit, value)      sets the bits of `value`, clear until now, where `bytes` has `bit`
//   b_narrow(a, b, c, d)                  in each 128-bit lane, a's lanes, then b's, c's and d's, clamped to 0..255
//   b_narrow_signed(a, b, c, d)           the same, clamped to -128..127
//
// ---- 16-bit numbers
//   h_load  h_store
//   h_widen  h_narrow                     to and from lanes that hold 0..65535
//   h_to_float  h_from_float              float16, rounded to nearest even
//   h_gather(p, at, limit)                number i from p + at[i]; may read anywhere below p + limit
//
// ---- Signed 16-bit words, two to a lane
//   w_sub  w_right_signed
//   w_dot(a, b)                           in each lane, the sum of its two words' products
//
// ---- 128-bit lanes
//   l128_load(p, stride)                  128-bit lane j from p + j * stride; the stride varies at run time
//   l128_store(p, stride, v)              the reverse
//   l128_gather(p, at, limit)             128-bit lane j from p + at[j]; may read anywhere below p + limit
//   l128_load_pairs(p, at, v[2])          32 bytes from each p + at[j], one after another across both vectors
//   l128_unzip(v[2])                      the even 128-bit lanes of the two go to v[0], and the odd ones to v[1]
//   l128_transpose(v[4])                  within each 128-bit lane, lane j of v[i] swaps with lane i of v[j]
//   l128_swap(v[LANES_128])               128-bit lane j of v[i] swaps with 128-bit lane i of v[j]
//   l128_interleave(v)                    | a0 a1 a2 a3 | b0 b1 b2 b3 |  ->  | a0 b0 a1 b1 | a2 b2 a3 b3 |
//   l128_alternate(a, b, first)           of floats: | a0 a2 b0 b2 | in each, or | a1 a3 b1 b3 | if `first` is 1
//   l128_add_pairs(a, b, largest)         | a0+a1 a2+a3 b0+b1 b2+b3 | in each; no input exceeds `largest` in size
//
// ---- Sums of byte products. In each lane, a step adds w's four bytes times x's four signed bytes.
//   sums                                  the type of a running sum
//   sums_start(vi)  sums_total(s)         from and to 32-bit integers
//   sums_add(s, w, x, step, max_code)     `step` counts the calls since the start; `max_code` is described below
//   four_words  load_four_words(p)        16 bytes of x, in whatever form the next primitive wants
//   sums_add_word(s, w, x, word, step, max_code)    x is that word of the four, in every lane
//   SIGNED_CODES                          1 if w is signed, down to -max_code; 0 if it is unsigned
//   WIDE_ZERO_POINT                       what sums_add wants added to 8-bit values: 0 or 128
//
// ---- Sums of those sums, each times an 8-bit sub-scale. portable/scaled_sums.h suits any ISA.
//   scaled_sums                           their type, which holds integers or floats
//   scaled_zero()  scaled_total(total)    the second gives floats
//   sub_scale_operand(v, byte, is_signed) that byte of each lane, in whatever form the next primitive wants
//   scaled_add(total, s, sub_scale)       with 16-bit sums, s must not have needed widening
//
//   prefetch(p)                            of any address
//
// ---- Capabilities. Each is 0 unless the ISA defines it.
//   VECTOR_REGISTERS                      how many there are; this one is 32 by default
//   HAS_ROTATE                            i_right_each rotates, and takes negative counts
//   HAS_FLOAT_LOOK_UP                     f_look_up(table, index) gives lane index % 16 of `table`
//   FLOAT_SUM_START                       the bits of 1.5 * 2^23: a sum that starts there is a float as it stands
//   HAS_PAIR_PRODUCTS                     there are these three, even if sums_add does not use them:
//       b_pair_products(a, b)             each word is a's two unsigned bytes times b's signed ones, saturated
//       b_abs  b_times_sign(v, of)        the second negates v where `of` is negative; any value where it is 0
//   HAS_16_BIT_SUMS                       a lane sums in two 16-bit halves, which may wrap on the way. Then:
//       sums_times(s, factor)             each half times `factor`, not widened
//       sums_resume(vi)                   a sum that starts from such halves
//       sums_difference(a, b)             the total of a less that of b, if each half's difference fits
//       b_min_signed  b_any_equal         the second gives one bool
//
// clang-format on

// `max_code` is either w's largest byte, below 128, or one of these.
enum {
    WIDE_CODES = 128, // w is any byte, and x is never -128
    ANY_BYTES = 256,  // x may be -128 too
};

// The numbers that suit an ISA's cores. Each ISA defines one, named `tuning`.
typedef struct {
    int int8_panel_from;        // the fewest tokens that repay unpacking weights to int8 once
    int int8_panel_from_costly; // the same where that takes more work: sub-scales, or codes in two planes
    int int8_panel_from_amd;    // the same on AMD's cores, for codes in one plane; 0 if it is no different
    int k_block;                // about how many columns are unpacked to int8 at a time

    int superblock_unroll; // columns to a loop, where several tokens multiply packed superblocks
} pq_tuning;
