// Rounding activations to int8, with one slice in each lane.
#pragma once
#include "basics.h"

// LANES slices as matvec reads them: each half's codes as row_codes gives them, and the rest as in a record.
typedef struct {
    vi codes[2][4];
    vf scale;
    vi extra[2];
} rounded_slices;

// Adds one span's whole-number sums to y. x_sum counts only where the weights have an offset.
INLINE vf add_scaled(const pq_layout *f, vf y, vi whole, vf scale, vf offset, vf x_scale, vf x_sum) {
    // mxfp4's scale may be too large to go first, and the others' product too small.
    y = f->rule == BY_EXPONENT ? f_fma(f_from_int(whole), f_mul(scale, x_scale), y)
                               : f_fma(f_mul(f_from_int(whole), scale), x_scale, y);
    return has_offset(f) ? f_fma(offset, x_sum, y) : y;
}

INLINE void store_records(int span, const vi *codes, vf scale, const vi extra[2], uint8_t *out) {
    const int length = span / 4 + 2, spans = SLICE / span;
    vi words[SLICE / 4 + 4];
    EACH(s, spans) {
        EACH(i, span / 4) words[s * length + i] = codes[s * span / 4 + i];
        words[s * length + length - 2] = f_bits(scale);
        words[s * length + length - 1] = extra[s];
    }
    store_words(out, 4 * spans * length, words, spans * length);
}

INLINE void round_slices(const pq_layout *f, const vf *x, vf largest, float static_scale, bool for_matvec,
                         uint8_t *out) {
    const vf bounded = f_max(largest, f_set(SMALLEST_ACTIVATION));
    const vf multiplier = static_scale ? f_set(static_scale) : f_div(f_set(127), bounded);
    vf scale = static_scale ? f_set(1 / static_scale) : f_div(bounded, f_set(127));
    scale = f_select(f_is_finite(largest), scale, f_set(NAN));

    vi codes[SLICE / 4], extra[2] = {i_set((uint32_t)-128 * 16), i_set((uint32_t)-128 * 16)};
    EACH(i, SLICE / 4) {
        vi four[4];
        EACH(k, 4)
            four[k] =
                i_add(i_round(f_clamp(f_mul(x[4 * i + k], multiplier), f_set(-127), f_set(127))), i_set(128));
        extra[i / 4] = i_add(extra[i / 4], i_add(i_add(four[0], four[1]), i_add(four[2], four[3])));
        codes[i] = i_xor(b_pack(four), b_set(128));
    }
    if (span_of(f) == SLICE) extra[0] = i_add(extra[0], extra[1]);
    EACH(s, 2)
        extra[s] = has_offset(f) ? f_bits(f_mul(f_from_int(extra[s]), scale))
                                 : i_mul(extra[s], i_set((uint32_t)-bias_of(f)));

    if (for_matvec) {
        rounded_slices *slices = (rounded_slices *)out;
        EACH(half, 2) {
            store_words((uint8_t *)slices->codes[half], 16, codes + 4 * half, 4);
            slices->extra[half] = extra[half];
        }
        slices->scale = scale;
    } else if (span_of(f) == SLICE) {
        store_records(SLICE, codes, scale, extra, out);
    } else {
        store_records(SLICE / 2, codes, scale, extra, out);
    }
}

// Writes LANES slices at a time, however few are left.
NOINLINE void round_activations(const pq_layout *f, const uint8_t *x, pq_dtype dtype, size_t columns,
                                float static_scale, bool for_matvec, uint8_t *out) {
    const size_t in_bytes = SLICE * dtype_bytes(dtype), out_bytes = rounded_slice_bytes(f, for_matvec);
    for (size_t at = 0; at < columns; at += LANES * SLICE, x += LANES * in_bytes, out += LANES * out_bytes) {
        const size_t count = min_size(LANES * SLICE, columns - at), slices = divide_up(count, SLICE);
        uint8_t side[LANES * SLICE * sizeof(double)];
        const uint8_t *source = x;
        if (count % SLICE) source = memcpy(memset(side, 0, slices * in_bytes), x, count * dtype_bytes(dtype));
        vf values[SLICE];
        const vf largest = load_columns(source, dtype, in_bytes, (int)slices, SLICE, values);
        round_slices(f, values, largest, static_scale, for_matvec, out);
    }
}
