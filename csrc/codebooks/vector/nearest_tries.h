// The same choice as nearest.h makes, for one codeword's worth of weights at many scales, with one try in
// each lane.
//
// Neighbouring tries mostly round to the same point, and so share a list. The terms of the error are vectors
// here, and a neighbour's error is the sum of those that its levels name.
#pragma once
#include "nearest.h"

enum { TRY_VECTORS = (MAX_TRIES + LANES - 1) / LANES };

// For each lane's block, a number for each try.
typedef struct {
    vi of_block[LANES][TRY_VECTORS];
} by_try;

// `numbers` has a vector for each try, and room up to a multiple of LANES.
NOINLINE void transpose_to_tries(const vi *numbers, int tries, by_try *out) {
    ROLLED for (int v = 0; v * LANES < tries; v++) {
        vi square[LANES];
        EACH(k, LANES) square[k] = numbers[v * LANES + k < tries ? v * LANES + k : tries - 1];
        transpose(square);
        EACH(r, LANES) out->of_block[r][v] = square[r];
    }
}

NOINLINE void transpose_from_tries(const by_try *numbers, int tries, vi *out) {
    ROLLED for (int v = 0; v * LANES < tries; v++) {
        vi square[LANES];
        EACH(r, LANES) square[r] = numbers->of_block[r][v];
        transpose(square);
        EACH(k, LANES) out[v * LANES + k] = square[k];
    }
}

INLINE vf error_of(int dimensions, const vf terms[TERMS], pq_point point) {
    // Each byte of these is a term's offset in steps of 8 bytes, which an address can scale by itself.
    const uint32_t even = (dimensions == 8 ? point & 0x0f0f0f0f : point) * (VECTOR_BYTES / 8);
    const uint32_t odd = (point >> 4 & 0x0f0f0f0f) * (VECTOR_BYTES / 8);
    vf error = f_zero();
    EACH(i, dimensions) {
        const uint32_t bytes = dimensions == 8 && i % 2 ? odd : even;
        const size_t offset = (uint8_t)(bytes >> 8 * (i * 4 / dimensions));
        const vf term =
            *(const vf *)((const uint8_t *)(terms + (dimensions == 8 ? i / 4 * 16 : 0)) + 8 * offset);
        error = i ? f_add(error, term) : term;
    }
    return error;
}

INLINE vi nearest_of_tries(int dimensions, const pq_neighbours *neighbours, const vf *x, const vf *w, int r,
                           vf scales, const vi *entries, unsigned starts) {
    vf terms[TERMS];
    EACH(level, levels_in(dimensions)) {
        const vf value = f_mul(scales, f_set((float)(2 * level + 1)));
        EACH(i, dimensions) {
            const vf miss = f_sub(value, f_set(lane_of(x + i, r)));
            terms[i * field_width(dimensions) + level] = f_mul(f_mul(f_set(lane_of(w + i, r)), miss), miss);
        }
    }
    vi chosen = i_set(0);
    do {
        const uint32_t entry = read_u32((const uint8_t *)entries + 4 * lowest_bit(starts));
        const pq_list list = neighbours->of[entry];
        const pq_point *points = neighbours->lists + start_of(list);
        vi best = i_set(points[0]);
        vf least = f_set(FLT_MAX);
        ROLLED for (uint32_t c = 0; c < length_of(list); c += 4) {
            EACH(k, 4) {
                const vf error = error_of(dimensions, terms, points[c + k]);
                best = i_select(f_less(error, least), i_set(points[c + k]), best);
                least = f_min(error, least);
            }
        }
        chosen = i_select(f_equal(f_from_int(*entries), f_set((float)entry)), best, chosen);
    } while (starts &= starts - 1);
    return chosen;
}

INLINE void find_nearest_tries_in(int dimensions, const pq_neighbours *neighbours, const vf *x, const vf *w,
                                  int tries, const by_try *scales, const vi *entries, vi *chosen) {
    struct {
        vi before; // the first try is compared with what lies before it, to no effect
        by_try entries, chosen;
    } turned;
    turned.before = i_set(0);
    transpose_to_tries(entries, tries, &turned.entries);
    ROLLED for (int r = 0; r < LANES; r++) {
        ROLLED for (int v = 0; v * LANES < tries; v++) {
            const vi *these = &turned.entries.of_block[r][v], previous = i_load((const uint8_t *)these - 4);
            const unsigned starts =
                (m_bits(f_equal(f_from_int(*these), f_from_int(previous))) ^ ALL_LANES) | 1;
            turned.chosen.of_block[r][v] = nearest_of_tries(
                dimensions, neighbours, x, w, r, f_from_bits(scales->of_block[r][v]), these, starts);
        }
    }
    transpose_from_tries(&turned.chosen, tries, chosen);
}

NOINLINE void find_nearest_tries(const pq_grid_format *f, const vf *x, const vf *w, int tries,
                                 const by_try *scales, const vi *entries, vi *chosen) {
    if (dimensions_of(f) == 8)
        find_nearest_tries_in(8, pq_neighbours_of(f->grid), x, w, tries, scales, entries, chosen);
    else
        find_nearest_tries_in(4, pq_neighbours_of(f->grid), x, w, tries, scales, entries, chosen);
}
