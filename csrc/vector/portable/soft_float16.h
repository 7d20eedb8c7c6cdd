// float16 conversions for ISAs that have no instruction for them. No step makes a subnormal float32, so
// flush-to-zero changes nothing.
#pragma once

INLINE vf h_to_float(vh halves) {
    const vi bits = h_widen(halves), size = i_and(bits, i_set(0x7fff));
    const vf counted = f_from_int(size);
    const vi moved = i_add(i_left(size, 13), i_set((127 - 15) << 23));
    vf v = f_select(f_less(counted, f_set(0x0400)), f_mul(counted, f_set(0x1p-24f)), f_from_bits(moved));
    v = f_select(f_less(counted, f_set(0x7c00)), v, f_from_bits(i_or(moved, i_set(0x7f800000))));
    return f_from_bits(i_or(f_bits(v), i_left(i_xor(bits, size), 16)));
}

INLINE vh h_from_float(vf v) {
    const vi bits = i_and(f_bits(v), i_set(0x7fffffff));
    const vf size = f_from_bits(bits);
    // Adding just under half, and the last kept bit, rounds to nearest even.
    const vi rounded = i_add(i_add(bits, i_set(0xfff)), i_and(i_right(bits, 13), i_set(1)));
    const vi normal = i_sub(i_right(rounded, 13), i_set((127 - 15) << 10));
    const vi subnormal = i_round(f_mul(size, f_set(0x1p24f)));
    vf half = f_select(f_less(size, f_set(0x1p-14f)), f_from_bits(subnormal), f_from_bits(normal));
    half = f_select(f_less(size, f_set(65520)), half, f_from_bits(i_set(0x7c00)));
    half = f_select(f_equal(size, size), half, f_from_bits(i_set(0x7e00)));
    return h_narrow(i_or(f_bits(half), i_right(i_xor(f_bits(v), bits), 16)));
}
