// The `rmse` method for the grid formats. scalar/grid_rmse.c explains it.
#pragma once
#include "group.h"

INLINE vf typical_size(const pq_grid_format *f, const vf *x, const vf *w) {
    vf largest = f_zero(), sum = f_zero(), total = f_zero();
    ROLLED for (int i = 0; i < f->group; i++) largest = f_max(f_abs(x[i]), largest);
    const vf multiplier = inverse(largest);
    ROLLED for (int i = 0; i < f->group; i++) {
        vf share = f_mul(f_abs(x[i]), multiplier);
        ROLLED for (int power = 1; power < f->rmse.emphasis; power *= 2) share = f_mul(share, share);
        sum = f_add(sum, f_mul(f_mul(w[i], share), f_abs(x[i])));
        total = f_add(total, f_mul(w[i], share));
    }
    return f_select(is_positive(total), f_div(sum, total), f_zero());
}

// A few scales, each with a shift, and what comes of them.
typedef struct {
    int count;
    vf scales[MAX_RMSE_TRIES];
    float shifts[MAX_RMSE_TRIES];
    fit_sums sums[MAX_RMSE_TRIES];
    vi chosen[MAX_GRID_GROUP / 4][MAX_RMSE_TRIES];
} rmse_tries;

INLINE void try_scales_in(int dimensions, const pq_grid_format *f, const vf *x, const vf *w, int weights,
                          rmse_tries *t) {
    const pq_grid *grid = pq_grid_of(f->grid);
    vf half_steps[MAX_RMSE_TRIES], multipliers[MAX_RMSE_TRIES], lowest[MAX_RMSE_TRIES];
    ROLLED for (int k = 0; k < t->count; k++) {
        half_steps[k] = f_mul(t->scales[k], f_set(half_step_of(grid)));
        multipliers[k] = inverse(half_steps[k]);
        lowest[k] = f_set((grid->level_values[0] + t->shifts[k]) / half_step_of(grid));
        t->sums[k] = no_sums();
    }
    ROLLED for (int c = 0; c < weights / dimensions; c++, x += dimensions, w += dimensions) {
        vi entries[MAX_RMSE_TRIES];
        ROLLED for (int k = 0; k < t->count; k++) entries[k] =
            round_point(dimensions, x, multipliers[k], lane_of(lowest + k, 0));
        find_nearest(f, &(nearest_job){x, w, t->count, half_steps, lowest, entries}, t->chosen[c]);
        ROLLED for (int k = 0; k < t->count; k++) {
            vf values[TERM_VECTORS];
            EACH(v, TERM_VECTORS) {
                const uint8_t *bytes =
                    (const uint8_t *)grid->level_values + v * LANES % field_width(dimensions);
                values[v] = f_add(f_from_int(i_load_signed_bytes(bytes)), f_set(t->shifts[k]));
            }
            fit_sums s = t->sums[k];
            EACH(i, dimensions)
                s = add_to_fit(s, f_mul(w[i], x[i]), w[i],
                               look_up_term(dimensions, values, t->chosen[c][k], i));
            t->sums[k] = s;
        }
    }
}

// Chooses the codewords of some weights for each try.
NOINLINE void try_scales(const pq_grid_format *f, const vf *x, const vf *w, int weights, rmse_tries *t) {
    if (dimensions_of(f) == 8)
        try_scales_in(8, f, x, w, weights, t);
    else
        try_scales_in(4, f, x, w, weights, t);
}

INLINE vf group_scale(const pq_grid_format *f, const vf *x, const vf *w) {
    const float top = pq_grid_of(f->grid)->level_values[levels_in(dimensions_of(f)) - 1];
    vf tried = f_mul(typical_size(f, x, w), f_set(f->rmse.first / top));
    best_fit best = {f_zero(), tried};
    rmse_tries t;
    t.count = f->rmse.tries;
    ROLLED for (int k = 0; k < t.count; k++, tried = f_mul(tried, f_set(f->rmse.ratio))) {
        t.scales[k] = tried;
        t.shifts[k] = 0;
    }
    if (t.count) try_scales(f, x, w, f->group, &t);
    ROLLED for (int k = 0; k < t.count; k++) improves(t.sums[k], &best);
    return best.scale;
}

// Chooses the codewords from weight `first` on, and for iq1 their shift too. Returns their sums.
INLINE fit_sums choose_at_scale(grid_block *b, const vf *x, int first, int weights, vf scale) {
    const int dimensions = dimensions_of(b->f), shifts = b->f->shift_group ? 2 : 1;
    rmse_tries t;
    t.count = shifts;
    t.scales[0] = t.scales[1] = scale;
    t.shifts[0] = (float)(shifts - 1);
    t.shifts[1] = -1;
    try_scales(b->f, x + first, b->w + first, weights, &t);
    const fit_sums up = t.sums[0], down = t.sums[shifts - 1];
    const vm is_down = f_less(f_sub(f_mul(scale, down.qq), f_add(down.xq, down.xq)),
                              f_sub(f_mul(scale, up.qq), f_add(up.xq, up.xq)));
    ROLLED for (int c = 0; c < weights / dimensions; c++) b->codewords[first / dimensions + c] =
        i_select(is_down, t.chosen[c][shifts - 1], t.chosen[c][0]);
    if (shifts == 2) b->signs[first / weights] = i_select(is_down, i_set(1), i_set(0));
    return (fit_sums){f_select(is_down, down.xq, up.xq), f_select(is_down, down.qq, up.qq)};
}

// Returns the block's scale.
NOINLINE vf search_rmse(grid_block *b, const float *importance) {
    const pq_grid_format *f = b->f;
    const int n = f->group, part = f->shift_group ? f->shift_group : n;
    vf sizes[GRID_BLOCK], largest = f_zero();
    const vf *x = f->shift_group ? b->x : sizes;
    ROLLED for (int i = 0; i < GRID_BLOCK; i++) b->w[i] = f_set(importance ? importance[i] : 1);
    if (!f->shift_group)
        ROLLED for (int i = 0; i < GRID_BLOCK; i += 8) b->signs[i / 8] =
            take_signs(f->sign_rule == EVEN_SIGNS, b->x + i, b->w + i, sizes + i);
    ROLLED for (int g = 0; g < GRID_BLOCK / n; g++) {
        b->scales[g] = group_scale(f, x + g * n, b->w + g * n);
        largest = f_max(b->scales[g], largest);
    }
    const vf step = f_div(largest, f_set((float)(2 * top_sub_scale(f) + 1)));
    fit_sums all = no_sums();
    ROLLED for (int first = 0; first < GRID_BLOCK; first += part) {
        const vf sub_scale = sub_scale_for(f, b->scales[first / n], step),
                 factor = f_fma(f_set(2), sub_scale, f_set(1));
        b->sub_scales[first / n] = i_truncate(sub_scale);
        const fit_sums s = choose_at_scale(b, x, first, part, f_mul(step, factor));
        all =
            (fit_sums){f_add(all.xq, f_mul(s.xq, factor)), f_add(all.qq, f_mul(f_mul(s.qq, factor), factor))};
    }
    return f_div(f_select(is_positive(all.qq), f_div(all.xq, all.qq), step), f_set(f->unit));
}
