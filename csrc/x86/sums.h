// Sums of byte products on x86: with vpdpbusd where the including file defines DPBUSD, or else vpmaddubsw.
#pragma once

// Broadcasting from memory costs x86 no more than a load, so four words are just their address.
typedef const uint8_t *four_words;
INLINE four_words load_four_words(const uint8_t *p) { return p; }

enum { SIGNED_CODES = 0 };

// In each lane, a byte of `pattern` that is 1 becomes the lane's own byte `byte`, and one that is 0 stays 0.
INLINE vi spread_byte(vi v, int byte, uint32_t pattern) {
    int order[LANES];
    EACH(i, LANES) order[i] = (int)(pattern * (i % 4 * 4 + byte) + (0x01010101u - pattern) * 0x80);
    return b_shuffle(v, i_of(order));
}

#ifdef DPBUSD
// vpdpbusd multiplies unsigned by signed bytes and sums in 32 bits, so wide codes get 128 added.
enum { WIDE_ZERO_POINT = 128 };
#define FLOAT_SUM_START 0x4b400000
typedef vi sums;
INLINE sums sums_start(vi start) { return start; }
INLINE sums sums_add(sums s, vi w, vi x, int step, int max_code) {
    (void)step, (void)max_code;
    return DPBUSD(s, w, x);
}
INLINE vi sums_total(sums s) { return s; }

// Floats, because Intel's cores take twice as long over a 32-bit integer multiply.
typedef vf scaled_sums;
INLINE scaled_sums scaled_zero(void) { return f_set(0); }
INLINE vf scaled_total(scaled_sums total) { return total; }
INLINE scaled_sums scaled_add(scaled_sums total, sums s, vi sub_scale) {
    return MM(fmadd_ps)(f_from_int(s), f_from_bits(sub_scale), total);
}
INLINE vi sub_scale_operand(vi v, int byte, bool is_signed) {
    return f_bits(
        f_from_int(is_signed ? i_right_signed(i_left(v, 24 - 8 * byte), 24) : spread_byte(v, byte, 1)));
}
#else
// vpmaddubsw sums pairs in 16 bits, with saturation. A pair is at most 2 * max_code * 127, so 8 steps of
// 4-bit codes fit in `narrow` before it has to be widened. With x = -128, two steps fit: 2 * 2 * 63 * 128 =
// 32256. Wide codes stay signed, and are widened at every step.
#define HAS_16_BIT_SUMS 1
enum { WIDE_ZERO_POINT = 0 };

// Left alone, compilers regroup a long sum so that all its terms need registers at once. setup.py tells gcc
// not to.
INLINE vi in_order(vi v) {
#ifdef __clang__
    OPAQUE(v, "x");
#endif
    return v;
}

typedef struct {
    vi wide, narrow;
} sums;
INLINE sums sums_start(vi start) { return (sums){start, i_set(0)}; }
INLINE sums sums_resume(vi start) { return (sums){i_set(0), start}; }
INLINE vi sums_times(sums s, int factor) { return MM(mullo_epi16)(s.narrow, MM(set1_epi16)((short)factor)); }
INLINE vi sums_total(sums s) { return i_add(s.wide, MM(madd_epi16)(s.narrow, MM(set1_epi16)(1))); }
INLINE vi sums_difference(sums a, sums b) {
    return sums_total((sums){i_sub(a.wide, b.wide), w_sub(a.narrow, b.narrow)});
}
INLINE bool b_any_equal(vi a, vi b) { return MM(movemask_epi8)(MM(cmpeq_epi8)(a, b)); }
INLINE vi b_min_signed(vi a, vi b) { return MM(min_epi8)(a, b); }
INLINE sums sums_add(sums s, vi w, vi x, int step, int max_code) {
    if (max_code == ANY_BYTES) {
        // w is its low 7 bits less its top bit. A pair can reach +32768, so it is formed negated.
        const vi low = MM(maddubs_epi16)(i_and(w, i_set(0x7f7f7f7f)), x);
        const vi top = MM(maddubs_epi16)(i_and(w, i_set(0x80808080)), x);
        s.wide = i_sub(s.wide, MM(madd_epi16)(MM(sub_epi16)(top, low), MM(set1_epi16)(1)));
        return s;
    }
    const bool wide = max_code == WIDE_CODES;
    const vi pairs = wide ? MM(maddubs_epi16)(MM(abs_epi8)(w), MM(sign_epi8)(x, w)) : MM(maddubs_epi16)(w, x);
    const bool is_full = step && (wide || step % (INT16_MAX / (2 * max_code * 127)) == 0);
    if (is_full) return (sums){in_order(sums_total(s)), pairs};
    return (sums){s.wide, in_order(MM(add_epi16)(s.narrow, pairs))};
}

// The vpmaddwd that widens a sum also multiplies it, by a sub-scale that is in both halves of the lane.
typedef vi scaled_sums;
INLINE scaled_sums scaled_zero(void) { return i_set(0); }
INLINE vf scaled_total(scaled_sums total) { return f_from_int(total); }
INLINE scaled_sums scaled_add(scaled_sums total, sums s, vi sub_scale) {
    return in_order(i_add(total, MM(madd_epi16)(s.narrow, sub_scale)));
}
INLINE vi sub_scale_operand(vi v, int byte, bool is_signed) {
    return is_signed ? MM(srai_epi16)(spread_byte(v, byte, 0x01000100), 8) : spread_byte(v, byte, 0x00010001);
}
#endif

INLINE sums sums_add_word(sums s, vi w, four_words x, int word, int step, int max_code) {
    return sums_add(s, w, i_set(read_u32(x + 4 * word)), step, max_code);
}
