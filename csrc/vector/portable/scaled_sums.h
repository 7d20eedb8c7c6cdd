// Sums times sub-scales, in 32-bit integers. A block's total is at most 256 * 32 * 128 * 127, below 2^27.
#pragma once

typedef vi scaled_sums;
INLINE scaled_sums scaled_zero(void) { return i_set(0); }
INLINE vf scaled_total(scaled_sums total) { return f_from_int(total); }
INLINE scaled_sums scaled_add(scaled_sums total, sums s, vi sub_scale) {
    return i_add(total, i_mul(sums_total(s), sub_scale));
}

INLINE vi sub_scale_operand(vi v, int byte, bool is_signed) {
    (void)is_signed; // an unsigned one is below 128
    return i_right_signed(i_left(v, 24 - 8 * byte), 24);
}
