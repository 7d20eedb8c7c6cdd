// Quantizing activations to int8, LANES slices at a time, in the formats of linear/microkernel.h.
#pragma once
#include "quantize/ranges.h"

// LANES slices as matvec reads them. codes[0] has each slice's first 16 codes, in order, and codes[1] its
// last
// 16. The rest have a lane for each slice.
typedef struct {
    vi codes[2][4];
    vf scale;
    vi sums[2];
} row_activations;

// Adds one group's integer sums, as floats, to y. x_sum counts only where the weights have an offset.
INLINE vf add_scaled(const pq_layout *f, vf y, vf sum, vf scale, vf offset, vf x_scale, vf x_sum) {
    // An E8M0 scale may overflow if it goes first. The product of two other scales may underflow.
    y = has_e8m0_scale(f) ? f_fma(sum, f_mul(scale, x_scale), y) : f_fma(f_mul(sum, scale), x_scale, y);
    return has_offset(f) ? f_fma(offset, x_sum, y) : y;
}

// Leaves in `max` what each slice is to be multiplied by, and returns the slices' scales.
INLINE vf choose_scales(ranged *slices, float static_scale) {
    const vf largest = slices->max, bounded = f_max(largest, f_set(SMALLEST_ACTIVATION));
    if (static_scale) {
        ROLLED for (int i = 0; i < SLICE; i++) {
            slices->x[i] = f_clamp(f_mul(slices->x[i], f_set(static_scale)), f_set(-127), f_set(127));
        }
    }
    slices->max = static_scale ? f_set(1) : f_div(f_set(127), bounded);
    const vf scale = static_scale ? f_set(1 / static_scale) : f_div(bounded, f_set(127));
    return f_select(f_is_finite(largest), scale, f_set(NAN));
}

// The first or last 16 codes (`part` 0 or 1) of LANES_128 slices from `first` on.
INLINE vi quantize_parts(const ranged *slices, int first, int part) {
    vi four[4];
    EACH(k, 4) {
        const int slice = first + k * LANES / 16, column = slice * SLICE + 16 * part + k * LANES % 16;
        const vf multiplier = f_set(read_f32((const float *)&slices->max + slice));
        four[k] = i_round(f_mul(slices->x[column / LANES], multiplier));
    }
    return signed_bytes(four);
}

// The sum of `count` words of each slice. Lane 4 * j + i of a word is slice i * LANES_128 + j, an order that
// l128_interleave undoes.
INLINE sums sum_words(const vi *words, int count) {
    sums s = sums_start(i_set(0));
    EACH(i, count) s = sums_add(s, b_set(1), words[i], i, 1);
    return s;
}

// What a record holds for `count` words of each slice: see pq_activation_sums.
INLINE vi sums_for(const pq_activation_format *a, const vi *words, int count, vf scale) {
    const sums s = sum_words(words, count);
    if (a->sums == SUMS_SCALED) return f_bits(f_mul(f_from_int(l128_interleave(sums_total(s))), scale));
    if (a->along_row) return l128_interleave(i_mul(sums_total(s), i_set(-a->zero_point)));
    return l128_interleave(i_add(sums_times(s, -a->zero_point), i_set(a->start_bits)));
}

// Each slice's sums over runs of `run` columns.
INLINE void sum_runs(const pq_activation_format *a, int run, vi codes[2][4], vf scale, vi *out) {
    vi words[SLICE / 4];
    EACH(i, SLICE / 4) words[i] = codes[i / 4][i % 4];
    EACH(part, 2) l128_transpose(words + 4 * part);
    EACH(r, SLICE / run) out[r] = sums_for(a, words + r * run / 4, run / 4, scale);
}

INLINE vi digit_of(vi codes, int digit, int digits) {
    if (digits == 1) return codes;
    return digit ? b_sub(b_field(i_xor(codes, b_set(0x80)), 4, 4), b_set(8)) : b_field(codes, 0, 4);
}

// Writes LANES slices' records. `group`, `run` and `digits` are the format's, as constants.
INLINE void store_records(const pq_activation_format *a, int group, int run, int digits,
                          const row_activations *x, uint8_t *out) {
    const pq_activation_format shape = {.group = group, .run = run, .digits = digits, .sums = SUMS_START};
    const int groups = SLICE / group, runs = group / run, record = record_bytes(shape),
              stride = groups * record;
    EACH(d, digits) {
        vi codes[2][4], run_sums[4];
        EACH(part, 2) {
            uint8_t *first = out + d * group + part * (groups == 1 ? 16 : record);
            EACH(j, 4) {
                codes[part][j] = digit_of(x->codes[part][j], d, digits);
                l128_store(first + j * LANES_128 * stride, stride, codes[part][j]);
            }
        }
        sum_runs(a, run, codes, x->scale, run_sums);
        EACH(g, groups)
            store_words(out + g * record + sums_at(shape) + 4 * d * runs, stride, run_sums + g * runs, runs);
    }
    const vi scale = f_bits(x->scale);
    EACH(g, groups) store_words(out + g * record + scale_at(shape), stride, &scale, 1);
}

INLINE void store_slices(const pq_activation_format *a, const ranged *slices, vf scale, uint8_t *out) {
    row_activations x;
    x.scale = scale;
    EACH(part, 2)
        EACH(j, 4) x.codes[part][j] = quantize_parts(slices, j * LANES_128, part);
    const int run = HAS_16_BIT_SUMS && a->sums == SUMS_START ? a->run : a->group;
    if (a->along_row) {
        x.sums[1] = i_set(0);
        if (a->group == 32)
            sum_runs(a, 32, x.codes, scale, x.sums);
        else
            sum_runs(a, 16, x.codes, scale, x.sums);
        *(row_activations *)out = x;
    } else if (HAS_16_BIT_SUMS && a->digits == 2) {
        store_records(a, 32, 32, 2, &x, out);
    } else if (a->group == 32) {
        if (run == 32)
            store_records(a, 32, 32, 1, &x, out);
        else if (HAS_16_BIT_SUMS && run == 16)
            store_records(a, 32, 16, 1, &x, out);
        else if (HAS_16_BIT_SUMS)
            store_records(a, 32, 8, 1, &x, out);
    } else {
        if (run == 16)
            store_records(a, 16, 16, 1, &x, out);
        else if (HAS_16_BIT_SUMS)
            store_records(a, 16, 8, 1, &x, out);
    }
}

// A pq_activation_quantizer. It writes LANES slices at a time, however few are left.
NOINLINE void quantize_activations(const pq_activation_format *a, const uint8_t *x, pq_dtype dtype,
                                   size_t columns, float static_scale, uint8_t *out) {
    enum { BATCH = LANES * SLICE };
    const size_t size = dtype_bytes(dtype), out_bytes = LANES * slice_bytes(*a);
    for (size_t at = 0; at < columns;) {
        uint8_t scratch[BATCH * sizeof(double)];
        const size_t left = columns - at, count = left < BATCH ? 1 : min_size(TOGETHER, left / BATCH);
        const uint8_t *source =
            left < BATCH ? padded(x + at * size, left * size, scratch, BATCH * size) : x + at * size;
        ranged batches[TOGETHER];
        vf scales[TOGETHER];
        load_batches(source, dtype, SLICE, true, (int)count, batches);
        ROLLED for (size_t i = 0; i < count; i++) scales[i] = choose_scales(&batches[i], static_scale);
        ROLLED for (size_t i = 0; i < count; i++, at += BATCH, out += out_bytes)
            store_slices(a, &batches[i], scales[i], out);
    }
}
