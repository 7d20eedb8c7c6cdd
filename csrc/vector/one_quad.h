// The primitives that move whole quads, for ISAs whose vector is just one.
#pragma once

INLINE vi q_gather(const uint8_t *p, const int at[QUADS], int limit) {
    (void)limit;
    return i_load(p + at[0]);
}
INLINE void q_gather_pairs(const uint8_t *p, const int at[QUADS], vi pair[2]) {
    EACH(half, 2) pair[half] = i_load(p + at[0] + 16 * half);
}
INLINE vi q_load(const uint8_t *p, size_t stride) {
    (void)stride;
    return i_load(p);
}
INLINE void q_store(uint8_t *p, size_t stride, vi v) {
    (void)stride;
    i_store(p, v);
}
INLINE void q_swap(vi v[QUADS]) { (void)v; }
INLINE vi q_interleave(vi v) { return v; }
