// The search of iq2 and iq3: ggml's quantize_row_iq2_xxs_impl, and its like for the other four.
#pragma once
#include "group.h"
#include "nearest_tries.h"

INLINE vf range_level(vf v) { return nearest(v, RANGE_BOTTOM, RANGE_TOP); }
INLINE vf as_byte(vf level) { return f_from_int(i_and(i_truncate(level), i_set(255))); }

INLINE vf range_error(const vf *x, const vf *w, vf multiplier, bool wraps) {
    const vf scale = f_div(f_set(1), multiplier);
    vf error = f_zero();
    ROLLED for (int i = 0; i < MAX_GRID_GROUP; i++) {
        const vf level = range_level(f_mul(multiplier, x[i]));
        const vf miss = f_sub(x[i], f_mul(scale, wraps ? as_byte(level) : level));
        error = f_add(error, f_mul(f_mul(w[i], miss), miss));
    }
    return error;
}

// ggml's make_qp_quants, for a group of 32.
NOINLINE vf fit_range(const vf *x, const vf *w, vf largest) {
    vf best = f_div(f_set(RANGE_TOP), largest), least = range_error(x, w, best, true), levels[MAX_GRID_GROUP];
    ROLLED for (int step = -RANGE_STEPS; step <= RANGE_STEPS; step++) {
        if (step == 0) continue;
        const vf multiplier = f_div(f_set(0.1f * (float)step + RANGE_TOP), largest);
        const vf error = range_error(x, w, multiplier, false);
        best = f_select(f_less(error, least), multiplier, best);
        least = f_min(error, least);
    }
    fit_sums s = no_sums();
    ROLLED for (int i = 0; i < MAX_GRID_GROUP; i++) {
        const vf level = range_level(f_mul(best, x[i]));
        s = add_to_fit(s, f_mul(w[i], x[i]), w[i], level);
        levels[i] = as_byte(level);
    }
    // A whole round of the weights without a move is the end.
    ROLLED for (int at = 0, quiet = 0; at < RANGE_PASSES * MAX_GRID_GROUP; at++) {
        if (quiet == MAX_GRID_GROUP) break;
        const int i = at % MAX_GRID_GROUP;
        const vf wx = f_mul(w[i], x[i]), level = levels[i];
        const fit_sums rest = {f_sub(s.xq, f_mul(wx, level)), f_sub(s.qq, f_mul(f_mul(w[i], level), level))};
        const vf moved = range_level(f_div(f_mul(x[i], rest.qq), rest.xq));
        const fit_sums with = add_to_fit(rest, wx, w[i], moved);
        const vm sound = m_and(is_positive(rest.xq), is_positive(rest.qq));
        const vm helps = f_less(f_mul(f_mul(s.xq, s.xq), with.qq), f_mul(f_mul(with.xq, with.xq), s.qq));
        const vm take = m_and(m_and(sound, helps), is_positive(f_abs(f_sub(moved, level))));
        quiet++;
        if (!m_bits(take)) continue; // most often, and then the next weight need not wait for this one
        quiet = 0;
        levels[i] = f_select(take, as_byte(moved), level);
        s = (fit_sums){f_select(take, with.xq, s.xq), f_select(take, with.qq, s.qq)};
    }
    return f_select(is_positive(s.qq), f_div(s.xq, s.qq), f_zero());
}

// The weights of a group without their signs, and the tries that are under way.
typedef struct {
    const pq_grid_format *f;
    const vf *w;
    vf x[MAX_GRID_GROUP], near_w[MAX_GRID_GROUP];
    vf multipliers[MAX_TRIES], scales[MAX_TRIES];
    fit_sums sums[MAX_TRIES];
    vi entries[MAX_GRID_GROUP / 4][MAX_TRIES], chosen[MAX_GRID_GROUP / 4][TRY_VECTORS * LANES];
    by_try turned_scales;
} scale_tries;

INLINE void round_tries_in(int dimensions, scale_tries *t, int c, int tries) {
    ROLLED for (int k = 0; k < tries; k++) t->entries[c][k] =
        round_point(dimensions, t->x + c * dimensions, t->multipliers[k], 1);
}

// Rounds codeword c's weights for each try.
NOINLINE void round_tries(scale_tries *t, int c, int tries) {
    if (dimensions_of(t->f) == 8)
        round_tries_in(8, t, c, tries);
    else
        round_tries_in(4, t, c, tries);
}

INLINE void add_tries_in(int dimensions, scale_tries *t, int c, int tries) {
    const vf *w = t->w + c * dimensions;
    vf wx[MAX_DIMENSIONS];
    EACH(i, dimensions) wx[i] = f_mul(w[i], t->x[c * dimensions + i]);
    ROLLED for (int k = 0; k < tries; k++) {
        fit_sums s = c == 0 ? no_sums() : t->sums[k];
        EACH(i, dimensions) s = add_to_fit(s, wx[i], w[i], value_at(dimensions, t->chosen[c][k], i, 2, 1));
        t->sums[k] = s;
    }
}

// Chooses codeword c for each try, and adds it to that try's sums.
NOINLINE void finish_tries(scale_tries *t, int c, int tries) {
    const int dimensions = dimensions_of(t->f), first = c * dimensions;
    const vf *x = t->x + first, *w = t->near_w + first, one = f_set(1);
    if (tries == 1)
        find_nearest(t->f, &(nearest_job){x, w, 1, t->scales, &one, t->entries[c]}, t->chosen[c]);
    else
        find_nearest_tries(t->f, x, w, tries, &t->turned_scales, t->entries[c], t->chosen[c]);
    if (dimensions == 8)
        add_tries_in(8, t, c, tries);
    else
        add_tries_in(4, t, c, tries);
}

// Returns the group's scale.
NOINLINE vf search_scales(const grid_group *g) {
    const pq_grid_search *how = &g->f->search;
    const int n = g->f->group, dimensions = dimensions_of(g->f), codewords = n / dimensions;
    const int tries = 2 * how->steps + 1;
    const float top = (float)top_value(dimensions);
    scale_tries t;
    t.f = g->f;
    t.w = g->w;
    ROLLED for (int i = 0; i < n; i += 8) g->signs[i / 8] =
        take_signs(g->f->sign_rule == EVEN_SIGNS, g->x + i, g->w + i, t.x + i);
    vf range = f_zero();
    ROLLED for (int i = 0; i < n; i++) {
        t.near_w[i] = f_sqrt(g->w[i]);
        range = f_max(t.x[i], range);
    }
    vm kept = f_at_most(f_set(how->negligible), range);
    best_fit best = {f_zero(), how->fits_range ? fit_range(t.x, g->w, range) : f_div(range, f_set(top))};
    if (how->fits_range) range = f_mul(best.scale, f_set(3));
    kept = m_and(kept, is_positive(range));

    ROLLED for (int k = 0; k < tries; k++) {
        const vf quotient = f_div(f_set(top + (float)(k - how->steps) * how->step), range);
        t.multipliers[k] = f_select(m_and(kept, f_is_finite(quotient)), quotient, f_zero());
        t.scales[k] = f_div(f_set(1), t.multipliers[k]);
    }
    transpose_to_tries((const vi *)t.scales, tries, &t.turned_scales);
    ROLLED for (int c = 0; c < codewords; c++) {
        round_tries(&t, c, tries);
        finish_tries(&t, c, tries);
    }

    // Until a try wins, the codewords are all the first one. They count as on the grid only for
    // REDO_OFF_GRID.
    vi entries[MAX_GRID_GROUP / 4], numbers[MAX_GRID_GROUP / 4];
    ROLLED for (int c = 0; c < codewords; c++) {
        g->codewords[c] = first_codeword(dimensions);
        entries[c] = i_set(how->redo != REDO_OFF_GRID);
    }
    ROLLED for (int k = 0; k < tries; k++) {
        const vm better = improves(t.sums[k], &best);
        ROLLED for (int c = 0; c < codewords; c++) {
            g->codewords[c] = i_select(better, t.chosen[c][k], g->codewords[c]);
            entries[c] = i_select(better, t.entries[c][k], entries[c]);
        }
    }

    vm redoes = how->redo == REDO_ALL ? kept : no_lanes();
    ROLLED for (int c = 0; c < codewords; c++) {
        numbers[c] = numbers_of(g->f, g->codewords[c]);
        redoes = m_or(redoes, is_off_grid(entries[c], numbers[c]));
    }
    redoes = m_and(m_and(redoes, kept), is_positive(best.scale));
    t.multipliers[0] = inverse(best.scale);
    t.scales[0] = best.scale;
    ROLLED for (int c = 0; c < codewords; c++) {
        const vm again =
            how->redo == REDO_OFF_GRID ? m_and(redoes, is_off_grid(entries[c], numbers[c])) : redoes;
        round_tries(&t, c, 1);
        t.entries[c][0] =
            i_select(again, t.entries[c][0], numbers[c]); // a codeword's only neighbour is itself
        finish_tries(&t, c, 1);
        g->codewords[c] = t.chosen[c][0];
    }
    const fit_sums s = t.sums[0];
    const vf scale = f_select(m_and(redoes, is_positive(s.qq)), f_div(s.xq, s.qq), best.scale);
    const vi flipped = i_select(f_less(scale, f_zero()), i_set(255), i_set(0));
    ROLLED for (int i = 0; i < n / 8; i++) g->signs[i] = i_xor(g->signs[i], flipped);
    return keep_only(g, kept, f_abs(scale));
}
