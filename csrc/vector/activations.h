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
INLINE vf choose_scales(loaded_batch *slices, float static_scale) {
    const vf largest = slices->max, bounded = f_max(largest, f_set(SMALLEST_ACTIVATION));
    if (static_scale) {
        ROLLED for (int i = 0; i < SLICE; i++) {
            const vf scaled = f_mul(vector_at(slices->x, i), f_set(static_scale));
            slices->converted[i] = f_clamp(scaled, f_set(-127), f_set(127));
        }
        slices->x = (const uint8_t *)slices->converted;
    }
    slices->max = static_scale ? f_set(1) : f_div(f_set(127), bounded);
    const vf scale = static_scale ? f_set(1 / static_scale) : f_div(bounded, f_set(127));
    return f_select(f_is_finite(largest), scale, f_set(NAN));
}

// The first or last 16 codes (`part` 0 or 1) of LANES_128 slices from `first` on.
INLINE vi quantize_parts(const loaded_batch *slices, int first, int part) {
    vi four[4];
    EACH(k, 4) {
        const int slice = first + k * LANES / 16, column = slice * SLICE + 16 * part + k * LANES % 16;
        const vf multiplier = f_set(read_f32((const float *)&slices->max + slice));
        four[k] = i_round(f_mul(vector_at(slices->x, column / LANES), multiplier));
    }
    return signed_bytes(four);
}

// Lane 4 * j + i of words[k] becomes word k of slice i * LANES_128 + j. l128_interleave undoes that order.
INLINE void slices_to_lanes(vi codes[2][4], vi words[SLICE / 4]) {
    EACH(i, SLICE / 4) words[i] = codes[i / 4][i % 4];
    EACH(part, 2) l128_transpose(words + 4 * part);
}

INLINE sums sum_words(const vi *words, int count) {
    sums s = sums_start(i_set(0));
    EACH(i, count) s = sums_add(s, b_set(1), words[i], i, 1);
    return s;
}

INLINE vi total_of_words(const vi *words, int count) {
    return l128_interleave(sums_total(sum_words(words, count)));
}

// SUMS_IN_DIGITS, a word for each slice. Each 128-bit lane comes in with the sums of four slices.
//     groups of 32:  | low 0-3 | high 0-3 | unused  | unused   |
//     groups of 16:  | low 0-3 | high 0-3 | low 4-7 | high 4-7 |
INLINE vi min_digits(const vi *words, int group) {
    const vi first = total_of_words(words, group / 4),
             second = group == SLICE ? first : total_of_words(words + 4, 4);
    const vi bytes = b_narrow_signed(i_and(first, i_set(63)), i_right_signed(first, 6),
                                     i_and(second, i_set(63)), i_right_signed(second, 6));
    static const int in_pairs[4] = {0x09010800, 0x0d050c04, 0x0b030a02, 0x0f070e06};
    int order[LANES];
    EACH(i, LANES) order[i] = in_pairs[i % 4];
    return group == SLICE ? bytes : b_shuffle(bytes, i_of(order));
}

// What each slice's records hold for each of its runs: see pq_activation_sums.
INLINE void sum_runs(const pq_activation_format *a, int run, vi codes[2][4], vf scale, vi *out) {
    vi words[SLICE / 4];
    slices_to_lanes(codes, words);
    EACH(r, SLICE / run) {
        const vi *own = words + r * run / 4;
        if (a->sums == SUMS_IN_DIGITS)
            out[r] = r ? i_set(0) : min_digits(words, run);
        else if (a->sums == SUMS_SCALED)
            out[r] = f_bits(f_mul(f_from_int(total_of_words(own, run / 4)), scale));
        else if (a->along_row)
            out[r] = i_mul(total_of_words(own, run / 4), i_set(-a->zero_point));
        else
            out[r] = l128_interleave(
                i_add(sums_times(sum_words(own, run / 4), -a->zero_point), i_set(a->start_bits)));
    }
}

// Writes the first or last 16 bytes of each slice's codes, `stride` apart.
INLINE void store_parts(uint8_t *out, int stride, const vi parts[4]) {
    EACH(j, 4) l128_store(out + j * LANES_128 * stride, stride, parts[j]);
}

// Writes LANES slices' records. `group` and `run` are the format's, as constants.
INLINE void store_records(const pq_activation_format *a, int group, int run, row_activations *x,
                          uint8_t *out) {
    const pq_activation_format shape = {.group = group, .run = run, .sums = SUMS_START};
    const int groups = SLICE / group, runs = group / run, record = record_bytes(shape),
              stride = groups * record;
    vi run_sums[4];
    EACH(part, 2) store_parts(out + part * (groups == 1 ? 16 : record), stride, x->codes[part]);
    sum_runs(a, run, x->codes, x->scale, run_sums);
    EACH(g, groups) {
        vi last[5];
        EACH(r, runs) last[r] = run_sums[g * runs + r];
        last[runs] = f_bits(x->scale);
        store_words(out + g * record + sums_at(shape), stride, last, runs + 1);
    }
}

// The same for a format that splits signs, which has groups of 32.
INLINE void store_split_records(row_activations *x, uint8_t *out) {
    const pq_activation_format shape = {
        .group = SLICE, .run = SLICE, .splits_signs = true, .sums = SUMS_START};
    const int stride = record_bytes(shape);
    vi negatives[2][4], words[SLICE / 4];
    EACH(part, 2) {
        vi sizes[4], signs[4];
        EACH(j, 4) {
            signs[j] = b_sub(i_set(0), b_field(x->codes[part][j], 7, 1));
            sizes[j] = b_sub(i_xor(x->codes[part][j], signs[j]), signs[j]);
            negatives[part][j] = i_and(sizes[j], signs[j]);
        }
        store_parts(out + 16 * part, stride, sizes);
        store_parts(out + SLICE + 16 * part, stride, signs);
    }
    slices_to_lanes(negatives, words);
    const vi last[2] = {total_of_words(words, SLICE / 4), f_bits(x->scale)};
    store_words(out + sums_at(shape), stride, last, 2);
}

INLINE void store_slices(const pq_activation_format *a, const loaded_batch *slices, vf scale, uint8_t *out) {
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
    } else if (HAS_16_BIT_SUMS && a->splits_signs) {
        store_split_records(&x, out);
    } else if (a->group == 32) {
        if (run == 32)
            store_records(a, 32, 32, &x, out);
        else if (HAS_16_BIT_SUMS && run == 16)
            store_records(a, 32, 16, &x, out);
        else if (HAS_16_BIT_SUMS)
            store_records(a, 32, 8, &x, out);
    } else {
        if (run == 16)
            store_records(a, 16, 16, &x, out);
        else if (HAS_16_BIT_SUMS)
            store_records(a, 16, 8, &x, out);
    }
}

// Gives each slice the largest magnitude of its block of 8 slices, which are two 128-bit lanes of `max`. They
// are compared as integers, so that a NaN is kept.
INLINE void share_maxima(loaded_batch *batches, size_t count) {
    vi fours[BATCHES_AT_ONCE] = {0};
    for (size_t i = 0; i < count; i++) {
        vi copies[4];
        EACH(k, 4) copies[k] = f_bits(batches[i].max);
        l128_transpose(copies);
        fours[i] = i_max(i_max(copies[0], copies[1]), i_max(copies[2], copies[3]));
    }
    int neighbours[LANES_128];
    EACH(j, LANES_128) neighbours[j] = 16 * ((j ^ 1) % LANES_128);
    for (size_t i = 0; i < count; i++) {
        const uint8_t *others = (const uint8_t *)&fours[LANES_128 == 1 ? i ^ 1 : i];
        batches[i].max = f_from_bits(i_max(fours[i], l128_gather(others, neighbours, VECTOR_BYTES)));
    }
}

// A pq_activation_quantizer. It writes LANES slices at a time, however few are left.
NOINLINE void quantize_activations(const pq_activation_format *a, const uint8_t *x, pq_dtype dtype,
                                   size_t columns, float static_scale, uint8_t *out) {
    enum { BATCH = LANES * SLICE };
    const size_t size = dtype_bytes(dtype), out_bytes = LANES * slice_bytes(*a);
    for (size_t at = 0; at < columns;) {
        uint8_t scratch[BATCH * sizeof(double)];
        const size_t left = columns - at, count = left < BATCH ? 1 : min_size(BATCHES_AT_ONCE, left / BATCH);
        const uint8_t *source =
            left < BATCH ? padded(x + at * size, left * size, scratch, BATCH * size) : x + at * size;
        loaded_batch batches[BATCHES_AT_ONCE];
        vf scales[BATCHES_AT_ONCE];
        load_batches(source, dtype, SLICE, true, (int)count, batches);
        if (a->block > SLICE) share_maxima(batches, count);
        ROLLED for (size_t i = 0; i < count; i++) scales[i] = choose_scales(&batches[i], static_scale);
        ROLLED for (size_t i = 0; i < count; i++, at += BATCH, out += out_bytes)
            store_slices(a, &batches[i], scales[i], out);
    }
}
