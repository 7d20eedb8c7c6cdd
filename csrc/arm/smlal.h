// Sums of byte products on plain NEON. smlal keeps each of the 16 products in a 16-bit lane of its own, so
// they are widened only when one more might not fit: once a slice, for codes of up to 5 bits.
#pragma once
#include "common.h"

// `low` is for lanes 0 and 1, and `high` for lanes 2 and 3.
typedef struct {
    int32x4_t wide;
    int16x8_t low, high;
    int largest; // that any of their numbers can be; known at compile time
} sums;

INLINE sums sums_start(vi start) { return (sums){.wide = (int32x4_t)start}; }

INLINE vi sums_total(sums s) {
    if (2 * s.largest <= INT16_MAX) return (vi)vpadalq_s16(s.wide, vpaddq_s16(s.low, s.high));
    return i_add((vi)s.wide, (vi)vpaddq_s32(vpaddlq_s16(s.low), vpaddlq_s16(s.high)));
}

INLINE sums sums_add(sums s, vi w, vi x, int step, int max_code) {
    const int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
    const int product = max_code == ANY_BYTES    ? 128 * 128
                        : max_code == WIDE_CODES ? 128 * 127
                                                 : max_code * 128;
    const int held = step % (INT16_MAX / product);
    if (held)
        return (sums){s.wide, vmlal_s8(s.low, vget_low_s8(a), vget_low_s8(b)), vmlal_high_s8(s.high, a, b),
                      (held + 1) * product};
    return (sums){step ? (int32x4_t)sums_total(s) : s.wide, vmull_s8(vget_low_s8(a), vget_low_s8(b)),
                  vmull_high_s8(a, b), product};
}

// smlal has no form that takes bytes from a lane, so each word is broadcast as it is loaded.
typedef const uint8_t *four_words;
INLINE four_words load_four_words(const uint8_t *p) { return p; }
INLINE sums sums_add_word(sums s, vi w, four_words x, int word, int step, int max_code) {
    return sums_add(s, w, i_set(read_u32(x + 4 * word)), step, max_code);
}

#include "vector/portable/scaled_sums.h"
