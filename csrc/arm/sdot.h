// Sums of byte products with sdot, which takes its word of activations straight from a lane.
#pragma once
#include "common.h"

typedef int32x4_t sums;
INLINE sums sums_start(vi start) { return (sums)start; }
INLINE vi sums_total(sums s) { return (vi)s; }

INLINE sums sums_add(sums s, vi w, vi x, int step, int max_code) {
    (void)step, (void)max_code;
    return vdotq_s32(s, (int8x16_t)w, (int8x16_t)x);
}

typedef vi four_words;
INLINE four_words load_four_words(const uint8_t *p) { return i_load(p); }
INLINE sums sums_add_word(sums s, vi w, four_words x, int word, int step, int max_code) {
    (void)step, (void)max_code;
    switch (word) { // the intrinsic wants a literal
    case 0: return vdotq_laneq_s32(s, (int8x16_t)w, (int8x16_t)x, 0);
    case 1: return vdotq_laneq_s32(s, (int8x16_t)w, (int8x16_t)x, 1);
    case 2: return vdotq_laneq_s32(s, (int8x16_t)w, (int8x16_t)x, 2);
    default: return vdotq_laneq_s32(s, (int8x16_t)w, (int8x16_t)x, 3);
    }
}

#include "vector/portable/scaled_sums.h"
