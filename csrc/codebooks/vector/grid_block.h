// Quantizes one block of a grid format in each lane.
#pragma once
#include "rmse_search.h"
#include "scale_search.h"
#include "split_search.h"

// Adds bits `from` and up of each number to the block's words, where `list` says.
NOINLINE void put_list(pq_bit_list list, int count, int from, const vi *numbers, vi *words) {
    if (!list.bits) return;
    const vi mask = i_set((1u << list.bits) - 1);
    ROLLED for (int i = 0, run_at = list.at; i < count; run_at += list.stride) {
        ROLLED for (unsigned at = run_at; at < (unsigned)(run_at + list.run * list.bits);
                    at += list.bits, i++) {
            const vi bits = i_and(i_right_by(numbers[i], from), mask);
            words[at / 32] = i_or(words[at / 32], i_mul(bits, i_set(1u << at % 32)));
            if (at % 32 + list.bits > 32)
                words[at / 32 + 1] = i_or(words[at / 32 + 1], i_right_by(bits, 32 - at % 32));
        }
    }
}

INLINE vi indices_of(const pq_grid_format *f, const pq_grid *grid, vi points) {
    int32_t lanes[LANES];
    i_store(lanes, numbers_of(f, points));
    ROLLED for (int r = 0; r < LANES; r++) lanes[r] = grid->index_of[lanes[r]];
    return i_load(lanes);
}

INLINE void weigh_block(grid_block *b, const float *importance) {
    const pq_grid_search *how = &b->f->search;
    vf power = f_zero();
    ROLLED for (int i = 0; i < GRID_BLOCK; i++) power = f_add(power, f_mul(b->x[i], b->x[i]));
    power = f_mul(power, f_set(how->power_factor / GRID_BLOCK));
    ROLLED for (int i = 0; i < GRID_BLOCK; i++) {
        const vf square = f_mul(b->x[i], b->x[i]);
        b->w[i] = importance ? f_mul(f_set(importance[i]), f_sqrt(f_add(power, square)))
                             : f_add(f_mul(f_set(how->power_share), power), square);
    }
}

// Returns the block's scale.
INLINE vf search_as_ggml(grid_block *b, const float *importance) {
    weigh_block(b, importance);
    const pq_grid_format *f = b->f;
    const int groups = GRID_BLOCK / f->group, top = top_sub_scale(f);
    vf largest = f_zero();
    ROLLED for (int g = 0; g < groups; g++) {
        const grid_group group = group_of_block(b, g);
        b->scales[g] = f->sign_rule == SHIFT_SIGNS ? search_splits(&group) : search_scales(&group);
        largest = f_max(b->scales[g], largest);
    }
    const vf scale = f_div(largest, f_set((float)(2 * top + 1)));
    fit_sums s = no_sums();
    ROLLED for (int g = 0; g < groups; g++) {
        const vf sub_scale = sub_scale_for(f, b->scales[g], scale);
        const grid_group group = group_of_block(b, g);
        b->sub_scales[g] = i_truncate(sub_scale);
        if (f->search.refits_scale) s = add_shifted(s, &group, f_fma(f_set(2), sub_scale, f_set(1)));
    }
    const vm refits = m_and(is_positive(largest), is_positive(s.qq));
    return f_mul(f_select(refits, f_div(s.xq, s.qq), scale), f_set(f->search.fudge));
}

// Fills the block's words, and returns its float16 scale.
NOINLINE vi encode_grid(const pq_grid_format *f, pq_method method, const vf *x, const float *importance,
                        vi *words) {
    grid_block b;
    b.f = f;
    b.x = x;
    const vi scale = h_widen(
        h_from_float(method == PQ_RMSE ? search_rmse(&b, importance) : search_as_ggml(&b, importance)));

    const pq_grid *grid = pq_grid_of(f->grid);
    const int codewords = GRID_BLOCK / grid->dimensions;
    vi nibbles[4];
    EACH(i, 4) nibbles[i] = i_right(scale, 4 * i);
    ROLLED for (int c = 0; c < codewords; c++) b.codewords[c] = indices_of(f, grid, b.codewords[c]);
    ROLLED for (int i = 0; i < (f->bytes + 3) / 4; i++) words[i] = i_set(0);
    put_list(f->scale, 4, 0, nibbles, words);
    put_list(f->sub_scales, GRID_BLOCK / f->group, 0, b.sub_scales, words);
    put_list(f->index_low, codewords, 0, b.codewords, words);
    put_list(f->index_high, codewords, f->index_low.bits, b.codewords, words);
    put_list(f->signs, GRID_BLOCK / weights_per_sign_field(f), 0, b.signs, words);
    return scale;
}
