// The dot products of one row with another quantized row.
#pragma once
#include "unpack.h"

// For ISAs that multiply by unsigned codes, the zero point comes off as a second product. With 16-bit sums
// each holds at most 4 products, and 4 * 63 * 128 = 32256.
INLINE vi less_zero_point(const vi *w, const vi *x, int count, int max_code, int zero_point) {
    const vi zero_points[2] = {b_set(zero_point), b_set(zero_point)};
    const sums s = sum_of(w, x, count, max_code);
    return zero_point ? sums_difference(s, sum_of(zero_points, x, count, max_code)) : sums_total(s);
}

// The sums over LANES_128 slices, for each group of a slice: four partial sums, in the slice's 128-bit lane.
typedef struct {
    vi products[2]; // of a's values and b's
    vi b_sums[2];   // of b's values alone, which a's offsets multiply
} partial_sums;

// Two rows of 8-bit codes are multiplied as they are stored, and only the sums are moved to their lanes.
// With `lowest`, the result is wrong if b holds -128, and `lowest` keeps b's lowest codes to show that.
INLINE partial_sums multiply_bytes(row_blocks a, row_blocks b, int slice, vi *lowest) {
    const int max_code = lowest ? WIDE_CODES : ANY_BYTES;
    vi w[2], x[2], halves[2];
    stored_bytes(a, slice, WIDE_ZERO_POINT, w);
    stored_bytes(b, slice, 0, x);
    EACH(i, 2) w[i] = in_register(w[i]), x[i] = in_register(x[i]);
#if HAS_16_BIT_SUMS
    if (lowest) *lowest = b_min_signed(*lowest, b_min_signed(x[0], x[1]));
#endif
    if (LANES_128 == 1)
        return (partial_sums){.products = {less_zero_point(w, x, 2, max_code, WIDE_ZERO_POINT)}};
    EACH(i, 2) halves[i] = less_zero_point(w + i, x + i, 1, max_code, WIDE_ZERO_POINT);
    l128_unzip(halves);
    return (partial_sums){.products = {i_add(halves[0], halves[1])}};
}

INLINE partial_sums multiply_slices(row_blocks a, row_blocks b, int slice) {
    const pq_layout *f = a.f;
    const int count = 2 / groups_in_slice(f), zero_point = SIGNED_CODES ? 0 : int8_zero_point(f);
    const vi ones[2] = {b_set(1), b_set(1)};
    vi w[2], x[2];
    slice_codes(a, slice, zero_point, w);
    slice_codes(b, slice, 0, x);
    partial_sums s;
    EACH(part, groups_in_slice(f)) {
        // x may hold -128 and no codebook does, so signed values of 8 bits take x's side of WIDE_CODES.
        s.products[part] = is_wide(f) && !zero_point
                               ? products(x + part, w + part, count, WIDE_CODES)
                               : less_zero_point(w + part, x + part, count, max_code_of(f), zero_point);
        s.b_sums[part] = products(ones, x + part, count, 1);
    }
    return s;
}

// Which slices a call of add_products takes. With four vectors of partial sums, each slice is summed into one
// lane. With one, a slice keeps its four lanes, and those that start before `skip` are left out.
typedef struct {
    int first, vectors;
    size_t skip; // columns; varies at run time
} slice_range;

// slice_sums leaves the slices out of order. With two 128-bit lanes, scales are as quickly read in its order:
//     | 0 2 4 6 | 1 3 5 7 |
INLINE lane_columns summed_columns(slice_range range, int part) {
    const int first = range.first * SLICE + 16 * part;
    if (LANES_128 != 2 || range.vectors == 1) return slice_columns(first, 4 / range.vectors);
    lane_columns lanes;
    EACH(i, LANES) lanes.of[i] = first + (i % 4 * 2 + i / 4) * SLICE;
    return lanes;
}

INLINE vf summed(slice_range range, const vi *parts, int largest) {
    if (range.vectors == 1) return f_from_int(parts[0]);
    const vi whole = slice_sums(parts, largest);
    return f_from_int(LANES_128 == 2 ? whole : l128_interleave(whole));
}

// For a slice in each 128-bit lane, from `column` on: 0 where it starts before `skip`, and otherwise 1.
INLINE vf ones_from(size_t skip, int column) {
    static const float ramp[32] = {[16] = 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    return f_load(ramp + (4 * SLICE + column - skip) / SLICE * 4);
}

INLINE vf add_products(row_blocks a, row_blocks b, slice_range range, vi *lowest, vf total) {
    const pq_layout *f = a.f;
    const int groups = groups_in_slice(f),
              largest = 8 / groups * 128 * max_int(negative_range(f), positive_range(f));
    const bool brings_sums = b.f == &pq_layouts[PQ_q8_1],
               may_skip = range.vectors == 1 && f->size < MAX_BLOCK;
    vi wx[2][4], b_sums[2][4];
    EACH(j, range.vectors) {
        const int slice = range.first + j * LANES_128;
        const partial_sums s =
            f->codes.low.bits == 8 ? multiply_bytes(a, b, slice, lowest) : multiply_slices(a, b, slice);
        EACH(part, groups) wx[part][j] = s.products[part], b_sums[part][j] = s.b_sums[part];
    }
    EACH(part, groups) {
        const lane_columns lanes = summed_columns(range, part);
        const vf b_scale = row_scales(b, &lanes), kept = ones_from(range.skip, may_skip ? lanes.of[0] : 0);
        vf sum = f_mul(summed(range, wx[part], largest), row_scales(a, &lanes));
        if (brings_sums) {
            vf offsets = f_mul(row_offsets(a, &lanes), row_floats(b, &lanes, Q8_1_SUM_AT));
            total = may_skip ? f_fma(f_fma(offsets, f_set(0.25f), f_mul(sum, b_scale)), kept, total)
                             : f_add(total, f_fma(sum, b_scale, offsets));
            continue;
        }
        if (has_offset(f)) sum = f_fma(summed(range, b_sums[part], 8 * 128), row_offsets(a, &lanes), sum);
        total = f_fma(sum, may_skip ? f_mul(b_scale, kept) : b_scale, total);
    }
    return total;
}

// The end of a row goes in shorter steps than the rest, so that it needs no padding.
INLINE int short_step(const pq_layout *f) { return max_int(max_int(LANES_128, 2) * SLICE, f->size); }

// a's format is f, and b's is g, which has no offset.
INLINE double dot_int8(const pq_layout *f, const pq_layout *g, const uint8_t *a, const uint8_t *b,
                       size_t columns, vi *lowest) {
    const int step = short_step(f);
    vf total = f_zero();
    for (size_t left = columns; left;) { // one loop, so that both kinds of step share their constants
        if (left >= STEP_COLUMNS || step == STEP_COLUMNS) {
            const row_blocks next_a = blocks_at(f, a, STEP_COLUMNS), next_b = blocks_at(g, b, STEP_COLUMNS);
            EACH(chunk, STEP / LANES)
                total = add_products(next_a, next_b, (slice_range){chunk * LANES, 4, 0}, lowest, total);
            left -= STEP_COLUMNS, a += next_a.bytes, b += next_b.bytes;
        } else {
            // The last short step ends with the row, so it may start among columns that are done.
            const size_t skip = step - min_size(step, left);
            const row_blocks next_a = blocks_at(f, a - row_bytes(f, skip), step),
                             next_b = blocks_at(g, b - row_bytes(g, skip), step);
            EACH(j, step / (LANES_128 * SLICE))
                total = add_products(next_a, next_b, (slice_range){j * LANES_128, 1, skip}, lowest, total);
            left -= step - skip, a += next_a.bytes, b += next_b.bytes;
        }
        OPAQUE(left, "r");
    }
    return f_sum(total);
}

// With 16-bit sums, two rows of 8-bit codes are quickest by moving a's signs to b, which is wrong if b holds
// -128. ggml's quantizer never writes that code, so it is looked for on the way, and such a row is done
// again.
INLINE double dot_blocks(const pq_layout *f, const pq_layout *g, const uint8_t *a, const uint8_t *b,
                         size_t columns) {
#if HAS_16_BIT_SUMS
    if (f->codes.low.bits == 8) {
        vi lowest = i_set(0);
        const double sum = dot_int8(f, g, a, b, columns, &lowest);
        if (!b_any_equal(lowest, b_set(-128))) return sum;
    }
#endif
    return dot_int8(f, g, a, b, columns, NULL);
}

// Whether two rows of this format can go through dot_int8. mxfp4's scales are too large to multiply in turn.
INLINE bool suits_int8(const pq_layout *f) {
    return !has_offset(f) && !has_sub_scales(f) && !has_e8m0_scale(f);
}
