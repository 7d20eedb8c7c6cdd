// Rounding activations to int8, LANES slices at a time, and scaling the sums that they go into.
#pragma once
#include "ranges.h"

#ifndef TILE_START
#define TILE_START 0
#endif

// LANES slices as matvec reads them: each half's codes as row_codes gives them, and the rest as in a record.
typedef struct {
    vi codes[2][4];
    vf scale;
    vi extra[2];
} rounded_slices;

// Adds one span's whole-number sums to y. x_sum counts only where the weights have an offset.
INLINE vf add_scaled(const pq_layout *f, vf y, vf whole, vf scale, vf offset, vf x_scale, vf x_sum) {
    // mxfp4's scale may be too large to go first, and the others' product too small.
    y = f->rule == BY_EXPONENT ? f_fma(whole, f_mul(scale, x_scale), y)
                               : f_fma(f_mul(whole, scale), x_scale, y);
    return has_offset(f) ? f_fma(offset, x_sum, y) : y;
}

// Leaves in `max` what each slice is to be multiplied by, and returns the slices' scales.
INLINE vf choose_scales(ranged *slices, float static_scale) {
    const vf largest = slices->max, bounded = f_max(largest, f_set(SMALLEST_ACTIVATION));
    if (static_scale)
        ROLLED for (int i = 0; i < SLICE; i++) slices->x[i] =
            f_clamp(f_mul(slices->x[i], f_set(static_scale)), f_set(-127), f_set(127));
    slices->max = static_scale ? f_set(1) : f_div(f_set(127), bounded);
    const vf scale = static_scale ? f_set(1 / static_scale) : f_div(bounded, f_set(127));
    return f_select(f_is_finite(largest), scale, f_set(NAN));
}

// One half of each of QUADS slices from `first` on.
INLINE vi round_halves(const ranged *slices, int first, int half) {
    vi four[4];
    EACH(k, 4) {
        const int slice = first + k * LANES / 16, column = slice * SLICE + 16 * half + k * LANES % 16;
        const vf multiplier = f_set(read_f32((const float *)&slices->max + slice));
        four[k] = i_round(f_mul(slices->x[column / LANES], multiplier));
    }
    return signed_bytes(four);
}

INLINE void store_records(int span, const rounded_slices *x, uint8_t *out) {
    const int spans = SLICE / span, bytes = spans * (span + 8);
    EACH(half, 2) {
        uint8_t *const codes = out + half * (spans == 1 ? 16 : span + 8);
        EACH(j, 4) q_store(codes + j * QUADS * bytes, bytes, x->codes[half][j]);
    }
    EACH(s, spans) {
        const vi tail[2] = {f_bits(x->scale), x->extra[s]};
        store_words(out + s * (span + 8) + span, bytes, tail, 2);
    }
}

INLINE void round_slices(const pq_layout *f, const ranged *slices, vf scale, bool for_matvec, uint8_t *out) {
    rounded_slices x;
    x.scale = scale;
    const vi ones = b_set(1);
    EACH(half, 2) {
        vi parts[4];
        EACH(j, 4) {
            x.codes[half][j] = round_halves(slices, j * QUADS, half);
            parts[j] = products(&ones, &x.codes[half][j], 1, 1);
        }
        x.extra[half] = slice_sums(parts, 4 * 128);
    }
    if (span_of(f) == SLICE) x.extra[0] = i_add(x.extra[0], x.extra[1]);
    const vi start = i_set(for_matvec ? 0 : TILE_START);
    EACH(s, 2)
        x.extra[s] = has_offset(f) ? f_bits(f_mul(f_from_int(x.extra[s]), scale))
                                   : i_sub(start, i_mul(x.extra[s], i_set(bias_of(f))));
    if (for_matvec)
        *(rounded_slices *)out = x;
    else if (span_of(f) == SLICE)
        store_records(SLICE, &x, out);
    else
        store_records(SLICE / 2, &x, out);
}

// Writes LANES slices at a time, however few are left.
NOINLINE void round_activations(const pq_layout *f, const uint8_t *x, pq_dtype dtype, size_t columns,
                                float static_scale, bool for_matvec, uint8_t *out) {
    enum { BATCH = LANES * SLICE };
    const size_t size = dtype_bytes(dtype), out_bytes = LANES * rounded_slice_bytes(f, for_matvec);
    for (size_t at = 0; at < columns;) {
        uint8_t side[BATCH * sizeof(double)];
        const size_t left = columns - at, count = left < BATCH ? 1 : min_size(TOGETHER, left / BATCH);
        const uint8_t *source =
            left < BATCH ? padded(x + at * size, left * size, side, BATCH * size) : x + at * size;
        ranged batches[TOGETHER];
        vf scales[TOGETHER];
        load_batches(source, dtype, SLICE, true, (int)count, batches);
        ROLLED for (size_t i = 0; i < count; i++) scales[i] = choose_scales(&batches[i], static_scale);
        ROLLED for (size_t i = 0; i < count; i++, at += BATCH, out += out_bytes)
            round_slices(f, &batches[i], scales[i], for_matvec, out);
    }
}
