// The primitives that move whole 128-bit lanes, for ISAs whose vector is just one.
#pragma once

INLINE vi l128_gather(const uint8_t *p, const int at[LANES_128], int limit) {
    (void)limit;
    return i_load(p + at[0]);
}
INLINE void l128_load_pairs(const uint8_t *p, const int at[LANES_128], vi v[2]) {
    EACH(i, 2) v[i] = i_load(p + at[0] + 16 * i);
}
INLINE void l128_unzip(vi v[2]) { (void)v; }
INLINE vi l128_load(const uint8_t *p, size_t stride) {
    (void)stride;
    return i_load(p);
}
INLINE void l128_store(uint8_t *p, size_t stride, vi v) {
    (void)stride;
    i_store(p, v);
}
INLINE void l128_swap(vi v[LANES_128]) { (void)v; }
INLINE vi l128_interleave(vi v) { return v; }
