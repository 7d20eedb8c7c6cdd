// What both of GPTQ's searches do with a vector of rows. The includer has defined the f_ primitives.
#pragma once
#include "group.h"

#include <math.h>

INLINE vf load_lanes(const float *column, int lane) { return f_load((const uint8_t *)(column + lane)); }
INLINE void store_lanes(float *column, int lane, vf v) { f_store((uint8_t *)(column + lane), v); }

INLINE vf magnitude_of(vf v) { return f_max(v, f_sub(f_set(0), v)); }

// A sum with 1.5 * 2^23 has no bits left for a fraction.
INLINE vf nearest_whole(vf v) { return f_sub(f_add(v, f_set(0x1.8p23f)), f_set(0x1.8p23f)); }

// 1 / v, or 0 where that is not finite.
INLINE vf inverse_or_zero(vf v) {
    const vf quotient = f_div(f_set(1), v);
    return f_select(f_less(magnitude_of(quotient), f_set(INFINITY)), quotient, f_set(0));
}

// A target, moved by its shares of the first `count` errors.
INLINE vf add_shares(vf target, const float *shares, const vf *errors, int count) {
    for (int i = 0; i < count; i++) target = f_add(target, f_mul(errors[i], f_set(shares[i])));
    return target;
}
