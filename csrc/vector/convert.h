// float32 to and from the other float types.
#pragma once
#include "basics.h"

INLINE vh to_bfloat(vf v) {
    const vi bits = f_bits(v), high = i_right(bits, 16);
    const vi rounded = i_right(i_add(i_add(bits, i_set(0x7fff)), i_and(high, i_set(1))), 16);
    return h_narrow(i_select(f_equal(v, v), rounded, i_or(high, i_set(0x40))));
}

INLINE void store_floats(uint8_t *p, pq_dtype dtype, vf v) {
    switch (dtype) {
    case PQ_FLOAT16: h_store(p, h_from_float(v)); break;
    case PQ_BFLOAT16: h_store(p, to_bfloat(v)); break;
    case PQ_FLOAT64: f_store_doubles(p, v); break;
    default: f_store(p, v);
    }
}

INLINE void convert(const uint8_t *x, pq_dtype from, size_t count, uint8_t *out, pq_dtype to) {
    for (; count >= LANES; count -= LANES, x += LANES * dtype_bytes(from), out += LANES * dtype_bytes(to))
        store_floats(out, to, load_floats(x, from));
    if (count) {
        uint8_t last[LANES * sizeof(double)] = {0};
        memcpy(last, x, count * dtype_bytes(from));
        store_floats(last, to, load_floats(last, from));
        memcpy(out, last, count * dtype_bytes(to));
    }
}

NOINLINE void widen(const uint8_t *x, pq_dtype dtype, size_t count, float *out) {
    convert(x, dtype, count, (uint8_t *)out, PQ_FLOAT32);
}

NOINLINE void narrow(const float *x, size_t count, uint8_t *out, pq_dtype dtype) {
    convert((const uint8_t *)x, PQ_FLOAT32, count, out, dtype);
}
