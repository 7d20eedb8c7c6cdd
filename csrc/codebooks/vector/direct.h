// Quantizes one block of tq1_0, tq2_0, q1_0 or nvfp4 in each lane, as ggml's quantize_row_*_ref do. Each
// function fills the block's words, and returns its float16 scale if it has one.
#pragma once
#include "ue4m3.h"

// roundf(x * multiplier), for a product in -1..1. The second factor moves a half, and nothing below it, past
// the tie.
INLINE vi trit_of(vf x, vf multiplier) { return i_round(f_mul(f_mul(x, multiplier), f_set(1 + 0x1p-23f))); }

// The bytes that hold `count` trits, `stride` apart, for four consecutive weights.
INLINE vi tq1_0_word(const vf *x, int stride, int count, vf multiplier) {
    vi word = i_set(0);
    EACH(byte, 4) {
        vi number = i_set(0);
        EACH(k, 5) {
            const vi trit = k < count ? trit_of(x[byte + k * stride], multiplier) : i_set(-1u);
            number = i_add(i_add(number, trit), i_add(number, number));
        }
        // A byte is the number's share of 3^5 in 256ths, rounded up. The trits' zero point, 11111 in base 3,
        // is 121.
        const vf share = f_fma(f_from_int(number), f_set(256.0f / 243), f_set(121 * 256.0f / 243 + 0.998f));
        word = i_or(word, i_left(i_truncate(share), 8 * byte));
    }
    return word;
}

NOINLINE vi encode_tq1_0(const vf *x, vf largest, vi *words) {
    const vf multiplier = inverse(largest);
    ROLLED for (int i = 0; i < 8; i++) words[i] = tq1_0_word(x + 4 * i, 32, 5, multiplier);
    ROLLED for (int i = 0; i < 4; i++) words[8 + i] = tq1_0_word(x + 160 + 4 * i, 16, 5, multiplier);
    words[12] = tq1_0_word(x + 240, 4, 4, multiplier);
    return words[13] = h_widen(h_from_float(largest));
}

NOINLINE vi encode_tq2_0(const vf *x, vf largest, vi *words) {
    const vf multiplier = inverse(largest);
    ROLLED for (int i = 0; i < 16; i++) {
        const vf *first = x + i / 8 * 128 + i % 8 * 4;
        vi word = b_set(0x55);
        EACH(byte, 4)
            EACH(k, 4)
                word = i_add(word, i_left(trit_of(first[byte + 32 * k], multiplier), 8 * byte + 2 * k));
        words[i] = word;
    }
    return words[16] = h_widen(h_from_float(largest));
}

NOINLINE vi encode_q1_0(const vf *x, vi *words) {
    vf sum = f_zero();
    vi halves[8];
    ROLLED for (int half = 0; half < 8; half++, x += 16) {
        vf bits = f_zero();
        EACH(i, 16) {
            sum = f_add(sum, f_abs(x[i]));
            bits = f_add_where(f_at_most(f_zero(), x[i]), bits, f_set((float)(1 << i)));
        }
        halves[half] = i_truncate(bits);
    }
    const vi scale = h_widen(h_from_float(f_mul(sum, f_set(1.0f / 128))));
    EACH(i, 4) words[i] = i_or(i ? halves[2 * i - 1] : scale, i_left(halves[2 * i], 16));
    words[4] = halves[7];
    return scale;
}

NOINLINE void encode_nvfp4(const vf *x, vi *words) {
    words[0] = i_set(0);
    ROLLED for (int g = 0; g < 4; g++, x += 16) {
        vf largest = f_zero(), midpoints[7];
        EACH(i, 16) largest = f_max(f_abs(x[i]), largest);
        const vi stored = to_ue4m3(f_div(largest, f_set(6)));
        words[0] = i_or(i_right(words[0], 8), i_left(stored, 24));
        const vf scale = from_ue4m3(stored), step = f_select(f_less(f_zero(), scale), scale, f_set(1));
        EACH(k, 7) midpoints[k] = f_mul(step, f_set(0.5f * (float)(fp4_codebook[k] + fp4_codebook[k + 1])));
        ROLLED for (int half = 0; half < 2; half++) {
            vi word = i_set(0);
            EACH(i, 8) {
                const vf v = x[4 * half + i / 2 + i % 2 * 8];
                vf code = f_add_where(f_less(midpoints[0], f_negate(v)), f_zero(), f_set(8));
                EACH(k, 7) code = f_add_where(f_less(midpoints[k], f_abs(v)), code, f_set(1));
                word = i_or(word, i_left(i_truncate(code), 4 * i));
            }
            words[1 + 2 * g + half] = word;
        }
    }
}
