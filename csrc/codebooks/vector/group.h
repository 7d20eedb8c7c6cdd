// What the searches of the grid formats share. Each lane takes the reference's steps in the reference's order
// (scalar/grid_searches.c explains them), so it ends with the same bits.
#pragma once
#include "nearest.h"

// One group of each lane's block, and where its search puts the result.
typedef struct {
    const pq_grid_format *f;
    const vf *x, *w;
    vi *codewords; // as points
    vi *signs;
} grid_group;

typedef struct {
    vf xq, qq;
} fit_sums;

INLINE fit_sums no_sums(void) { return (fit_sums){f_zero(), f_zero()}; }
INLINE vm is_positive(vf v) { return f_less(f_zero(), v); }
INLINE vm is_nonzero(vi v) { return is_positive(f_abs(f_from_int(v))); }
INLINE vm no_lanes(void) { return is_positive(f_zero()); }

// The best try so far. Its score is the error that its least-squares scale removes.
typedef struct {
    vf score, scale;
} best_fit;

INLINE vm beats(fit_sums s, best_fit best) { return f_less(f_mul(best.score, s.qq), f_mul(s.xq, s.xq)); }

INLINE vm improves(fit_sums s, best_fit *best) {
    const vm better = m_and(is_positive(s.qq), beats(s, *best));
    const vf scale = f_div(s.xq, s.qq);
    *best =
        (best_fit){f_select(better, f_mul(scale, s.xq), best->score), f_select(better, scale, best->scale)};
    return better;
}

// Whether `entry` is that of a point other than the codeword with this number.
INLINE vm is_off_grid(vi entry, vi number) {
    const vi apart = i_sub(entry, number);
    return m_and(is_nonzero(apart), is_nonzero(i_sub(apart, i_set(ALL_NEIGHBOURS))));
}

INLINE vi first_codeword(int dimensions) {
    return i_set(dimensions == 8 ? point_numbered(8, 0) : point_numbered(4, 0));
}

// Lanes that are not `kept` get the first codeword, no signs and a scale of 0.
INLINE vf keep_only(const grid_group *g, vm kept, vf scale) {
    const int dimensions = dimensions_of(g->f);
    ROLLED for (int c = 0; c < g->f->group / dimensions; c++) g->codewords[c] =
        i_select(kept, g->codewords[c], first_codeword(dimensions));
    ROLLED for (int i = 0; i < g->f->group / weights_per_sign_field(g->f); i++) g->signs[i] =
        i_select(kept, g->signs[i], i_set(0));
    return f_select(kept, scale, f_zero());
}

// Takes the signs out of 8 weights, and returns them.
NOINLINE vi take_signs(bool even, const vf *x, const vf *w, vf *sizes) {
    vi signs = i_set(0), odd = i_set(0), cheapest = i_set(1);
    vf least = f_mul(f_mul(w[0], x[0]), x[0]);
    EACH(i, 8) {
        const vm negative = f_less(x[i], f_zero());
        const vf cost = f_mul(f_mul(w[i], x[i]), x[i]);
        signs = i_or(signs, i_select(negative, i_set(1 << i), i_set(0)));
        odd = i_xor(odd, i_select(negative, i_set(255), i_set(0)));
        cheapest = i_select(f_less(cost, least), i_set(1 << i), cheapest);
        least = f_min(cost, least);
    }
    const vi wrong = even ? i_and(odd, cheapest) : i_set(0);
    EACH(i, 8) sizes[i] = f_from_bits(i_or(f_bits(f_abs(x[i])), i_left(i_right(wrong, i), 31)));
    return i_xor(signs, wrong);
}

INLINE fit_sums add_to_fit(fit_sums s, vf wx, vf w, vf q) {
    return (fit_sums){f_add(s.xq, f_mul(wx, q)), f_add(s.qq, f_mul(f_mul(w, q), q))};
}

// Rounds one codeword's worth of weights, and returns their entry in pq_neighbours.
INLINE vi round_point(int dimensions, const vf *x, vf multiplier, float lowest) {
    const vf half = f_mul(f_set(0.5f), multiplier), top = f_set((float)levels_in(dimensions) - 1);
    vf exact[MAX_DIMENSIONS], levels[MAX_DIMENSIONS];
    EACH(i, dimensions) {
        exact[i] = f_clamp(f_sub(f_mul(half, x[i]), f_set(0.5f * lowest)), f_zero(), top);
        levels[i] = f_sub(f_add(exact[i], f_set(0x1.8p23f)), f_set(0x1.8p23f));
    }
    return entry_for(dimensions, levels, exact);
}

typedef struct {
    const pq_grid_format *f;
    const vf *x;
    vf w[GRID_BLOCK], scales[GRID_BLOCK / 16];
    vi codewords[GRID_BLOCK / 4], signs[GRID_BLOCK / 8], sub_scales[GRID_BLOCK / 16];
} grid_block;

INLINE grid_group group_of_block(grid_block *b, int g) {
    const int first = g * b->f->group;
    return (grid_group){b->f, b->x + first, b->w + first, b->codewords + first / dimensions_of(b->f),
                        b->signs + first / weights_per_sign_field(b->f)};
}

// The sub-scale for a group's scale, where 2 * sub-scale + 1 multiplies `step`.
INLINE vf sub_scale_for(const pq_grid_format *f, vf scale, vf step) {
    return nearest(f_mul(f_set(0.5f), f_sub(f_mul(inverse(step), scale), f_set(1))), 0, top_sub_scale(f));
}
