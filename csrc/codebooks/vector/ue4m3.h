// nvfp4's scales: 8-bit floats with no sign, one in each lane. scalar/direct.c has the reference.
#pragma once
#include "vector/basics.h"

// ggml_fp32_to_ue4m3: halves round up, and all from 256 on become 448.
INLINE vi to_ue4m3(vf v) {
    const vi normal = i_sub(i_right(i_add(f_bits(v), i_set(1 << 19)), 20), i_set(120 << 3));
    const vi subnormal = i_truncate(f_min(f_add(f_mul(v, f_set(512)), f_set(0.5f)), f_set(7)));
    return i_select(f_less(v, f_set(0x1p-6f)), subnormal,
                    i_select(f_less(v, f_set(248)), normal, i_set(0x7e)));
}

// Moved up by 7 bits, it is a float16 of 1/256 the size. The scale is half of it, and 0x7f is read as 0.
INLINE vf from_ue4m3(vi byte) {
    const vf value = f_mul(f_from_half(i_left(i_and(byte, i_set(0x7f)), 7)), f_set(128));
    return f_select(f_equal(f_from_int(byte), f_set(0x7f)), f_zero(), value);
}
