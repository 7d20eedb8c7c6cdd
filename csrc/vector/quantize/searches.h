// ggml's searches, with one group in each lane. Each lane takes the reference's steps in the reference's
// order (scalar/searches.c explains them), so it ends with the same bits.
#pragma once
#include "vector/basics.h"

// Four runs scratch by scratch, joined in order, so that the first of two equal values still wins.
INLINE void range_of(int n, const vf *x, vf *min, vf *max) {
    vf low[4], high[4];
    EACH(run, 4) low[run] = high[run] = x[run * (n / 4)];
    for (int i = 1; i < n / 4; i++) {
        EACH(run, 4) {
            low[run] = f_min(x[run * (n / 4) + i], low[run]);
            high[run] = f_max(x[run * (n / 4) + i], high[run]);
        }
    }
    *min = f_min(f_min(low[3], low[2]), f_min(low[1], low[0]));
    *max = f_max(f_max(high[3], high[2]), f_max(high[1], high[0]));
}

// The first value of the largest magnitude, with its sign. +0 if all are zero.
INLINE vf signed_absmax(int n, const vf *x) {
    vf min, max;
    range_of(n, x, &min, &max);
    vf absmax = f_select(f_less(f_negate(min), max), max, min);
    if (m_bits(f_equal(f_negate(min), max))) { // rare: both signs reach it, so order decides
        const vf size = f_abs(absmax);
        ROLLED for (int i = n - 1; i >= 0; i--) absmax = f_select(f_equal(f_abs(x[i]), size), x[i], absmax);
        absmax = f_add(absmax, f_zero());
    }
    return absmax;
}

INLINE vf add_squares(vf sum, int n, const vf *x) {
    for (int i = 0; i < n; i++) sum = f_add(sum, f_mul(x[i], x[i]));
    return sum;
}

INLINE void weigh(int n, const vf *x, const float *importance, vf power, vf *w) {
    for (int i = 0; i < n; i++) w[i] = f_mul(f_set(importance[i]), f_sqrt(f_add(power, f_mul(x[i], x[i]))));
}

typedef struct {
    vf xl, ll;
} moments;

INLINE moments add_moments(moments m, vf x, vf w, vf l) {
    return (moments){f_add(m.xl, f_mul(f_mul(w, x), l)), f_add(m.ll, f_mul(f_mul(w, l), l))};
}

INLINE vf fitted_scale(moments m) { return f_select(f_less(f_zero(), m.ll), f_div(m.xl, m.ll), f_zero()); }
INLINE vm is_negligible(vf v) { return f_less(f_abs(v), f_set(NEGLIGIBLE)); }
INLINE vi code_of(vf l, int zero, vm cleared) {
    return i_select(cleared, i_set(0), i_add(i_truncate(l), i_set(zero)));
}

// The best try so far of a search without an offset.
typedef struct {
    vf multiplier, scale, gain;
} leader;

INLINE leader first_try(vf multiplier, moments m) {
    const vf scale = fitted_scale(m);
    return (leader){multiplier, scale, f_mul(scale, m.xl)};
}

INLINE leader better_of(leader best, vf multiplier, moments m) {
    const vm better = m_and(f_less(f_zero(), m.ll), f_less(f_mul(best.gain, m.ll), f_mul(m.xl, m.xl)));
    const leader next = first_try(multiplier, m);
    return (leader){f_select(better, multiplier, best.multiplier), f_select(better, next.scale, best.scale),
                    f_select(better, next.gain, best.gain)};
}

// Two tries at once: they share w * x, and fill each other's waits.
INLINE void try_multipliers(int n, int zero, const vf multiplier[2], const vf *x, const vf *w, moments m[2]) {
    EACH(k, 2) m[k] = (moments){f_zero(), f_zero()};
    for (int i = 0; i < n; i++)
        EACH(k, 2) m[k] = add_moments(m[k], x[i], w[i], nearest(f_mul(multiplier[k], x[i]), -zero, zero - 1));
}

NOINLINE vf search_scale(int n, int zero, const vf *x, const vf *w, vi *codes) {
    const vf absmax = signed_absmax(n, x);
    leader best = {f_zero(), f_zero(), f_zero()};
    // The steps go 0, -9, .., -1, 1, .., 9, and the last is taken twice to make a pair.
    for (int pair = 0; pair <= SCALE_TRIES; pair++) {
        vf multiplier[2];
        moments m[2];
        EACH(k, 2) {
            const int i = 2 * pair + k, past = i - SCALE_TRIES;
            const int step = i == 0 ? 0 : past <= 0 ? past - 1 : past < SCALE_TRIES ? past : SCALE_TRIES;
            multiplier[k] = f_div(f_set(-((float)zero + 0.1f * (float)step)), absmax);
        }
        try_multipliers(n, zero, multiplier, x, w, m);
        best = pair == 0 ? first_try(multiplier[0], m[0]) : better_of(best, multiplier[0], m[0]);
        if (pair < SCALE_TRIES) best = better_of(best, multiplier[1], m[1]);
    }
    const vm cleared = is_negligible(absmax);
    for (int i = 0; i < n; i++)
        codes[i] = code_of(nearest(f_mul(best.multiplier, x[i]), -zero, zero - 1), zero, cleared);
    return f_select(cleared, f_zero(), best.scale);
}

// Rounds, and then moves one code at a time. Each move waits for the one before, so this takes `ways` groups
// of n at once.
enum { MAX_WAYS = 4 };
INLINE void round_and_refine(int ways, int n, int low, int high, const vf *multiplier, const vm *cleared,
                             const vf *x, const vf *w, vi *codes, vf *scales) {
    vf l[MAX_WAYS * MAX_GROUPS];
    moments m[MAX_WAYS];
    EACH(g, ways) m[g] = (moments){f_zero(), f_zero()};
    for (int i = 0; i < n; i++) {
        EACH(g, ways) {
            const int at = g * n + i;
            l[at] = nearest(f_mul(multiplier[g], x[at]), low, high);
            m[g] = add_moments(m[g], x[at], w[at], l[at]);
        }
    }
    unsigned changed = 1;
    ROLLED for (int pass = 0; pass < REFINE_PASSES; pass++) {
        if (!changed) break;
        changed = 0;
        ROLLED for (int i = 0; i < n; i++) {
            EACH(g, ways) {
                const int at = g * n + i;
                const moments rest = {f_sub(m[g].xl, f_mul(f_mul(w[at], x[at]), l[at])),
                                      f_sub(m[g].ll, f_mul(f_mul(w[at], l[at]), l[at]))};
                const vf moved = nearest(f_div(f_mul(x[at], rest.ll), rest.xl), low, high);
                const moments with = add_moments(rest, x[at], w[at], moved);
                const vm sound =
                    m_and(f_less(f_zero(), rest.xl), f_less(f_zero(), low < 0 ? with.ll : rest.ll));
                const vm helps =
                    f_less(f_mul(f_mul(m[g].xl, m[g].xl), with.ll), f_mul(f_mul(with.xl, with.xl), m[g].ll));
                const vm take = m_and(m_and(sound, helps), m_or(f_less(moved, l[at]), f_less(l[at], moved)));
                l[at] = f_select(take, moved, l[at]);
                m[g] = (moments){f_select(take, with.xl, m[g].xl), f_select(take, with.ll, m[g].ll)};
                changed |= m_bits(take);
            }
        }
    }
    EACH(g, ways) {
        scales[g] = f_select(cleared[g], f_zero(), fitted_scale(m[g]));
        ROLLED for (int at = g * n; at < (g + 1) * n; at++) codes[at] = code_of(l[at], -low, cleared[g]);
    }
}

// MAX_WAYS groups of 16.
NOINLINE void search_refine(int zero, const vf *x, const vf *w, vi *codes, vf *scales) {
    vf multiplier[MAX_WAYS];
    vm cleared[MAX_WAYS];
    ROLLED for (int g = 0; g < MAX_WAYS; g++) {
        const vf absmax = signed_absmax(16, x + 16 * g);
        multiplier[g] = f_div(f_set((float)-zero), absmax);
        cleared[g] = is_negligible(absmax);
    }
    round_and_refine(MAX_WAYS, 16, -zero, zero - 1, multiplier, cleared, x, w, codes, scales);
}

INLINE vf sub_error(int n, int top, vf multiplier, const vf *x, const vf *w) {
    const vf scale = f_div(f_set(1), multiplier);
    vf error = f_zero();
    for (int i = 0; i < n; i++) {
        const vf miss = f_sub(x[i], f_mul(scale, nearest(f_mul(multiplier, x[i]), 0, top)));
        error = f_add(error, f_mul(f_mul(w[i], miss), miss));
    }
    return error;
}

NOINLINE vf search_subs(int n, int top, const vf *x, const vf *w, vi *codes) {
    vf min, max, scale;
    range_of(n, x, &min, &max);
    vf best = f_div(f_set((float)top), max), least = sub_error(n, top, best, x, w);
    ROLLED for (int step = -SUB_TRIES; step <= SUB_TRIES; step++) {
        const vf multiplier = f_div(f_set(0.1f * (float)step + (float)top), max);
        const vf error = sub_error(n, top, multiplier, x, w);
        best = f_select(f_less(error, least), multiplier, best);
        least = f_min(error, least);
    }
    const vm cleared = f_less(max, f_set(NEGLIGIBLE));
    round_and_refine(1, n, 0, top, &best, &cleared, x, w, codes, &scale);
    return scale;
}

// Codes l, and the line scale * l + offset that stands for them.
INLINE vf line_error(int n, bool absolute, vf scale, vf offset, const vf *x, const vf *w, const vf *l) {
    vf error = f_zero();
    for (int i = 0; i < n; i++) {
        const vf miss = f_sub(f_add(f_mul(scale, l[i]), offset), x[i]);
        error = f_add(error, f_mul(w[i], absolute ? f_abs(miss) : f_mul(miss, miss)));
    }
    return error;
}

// The sums that a least-squares line needs.
typedef struct {
    vf w, x, l, ll, xl;
} line_sums;

INLINE line_sums sum_weights(int n, const vf *x, const vf *w) {
    line_sums s = {f_zero(), f_zero(), f_zero(), f_zero(), f_zero()};
    for (int i = 0; i < n; i++) {
        s.w = f_add(s.w, w[i]);
        s.x = f_add(s.x, f_mul(w[i], x[i]));
    }
    return s;
}

// Rounds (x - offset) * multiplier into l, and adds the sums that involve it.
INLINE line_sums sum_codes(line_sums s, int n, int low, int high, vf multiplier, vf offset, const vf *x,
                           const vf *w, vf *l) {
    for (int i = 0; i < n; i++) {
        l[i] = nearest(f_mul(multiplier, f_sub(x[i], offset)), low, high);
        const vf wl = f_mul(w[i], l[i]);
        s.l = f_add(s.l, wl);
        s.ll = f_add(s.ll, f_mul(wl, l[i]));
        s.xl = f_add(s.xl, f_mul(wl, x[i]));
    }
    return s;
}

INLINE vf determinant_of(line_sums s) { return f_sub(f_mul(s.w, s.ll), f_mul(s.l, s.l)); }
INLINE vf slope_of(line_sums s) { return f_div(f_sub(f_mul(s.w, s.xl), f_mul(s.x, s.l)), determinant_of(s)); }

NOINLINE vf search_scale_and_min(int n, int top, pq_range_search how, const vf *x, const vf *w, vi *codes,
                                 vf *found_offset) {
    vf min, max, l[SLICE];
    range_of(n, x, &min, &max);
    min = f_min(f_zero(), min);
    const vm flat = f_equal(max, min);
    const line_sums base = sum_weights(n, x, w);
    // The winning codes are made again at the end, from the multiplier and the origin that gave them.
    vf best = f_div(f_set((float)top), f_sub(max, min)), origin = min;
    vf scale = f_div(f_set(1), best), offset = min;
    sum_codes(base, n, 0, top, best, origin, x, w, l);
    vf least = line_error(n, how.absolute, scale, offset, x, w, l);
    for (int step = 0; step <= how.last; step++) {
        const vf multiplier =
            f_div(f_set(how.first + how.step * (float)step + (float)top), f_sub(max, offset));
        const line_sums s = sum_codes(base, n, 0, top, multiplier, offset, x, w, l);
        vf intercept = f_div(f_sub(f_mul(s.ll, s.x), f_mul(s.l, s.xl)), determinant_of(s));
        const vf slope = f_select(f_less(f_zero(), intercept), f_div(s.xl, s.ll), slope_of(s));
        intercept = f_min(f_zero(), intercept);
        const vf error = line_error(n, how.absolute, slope, intercept, x, w, l);
        const vm better = m_and(f_less(f_zero(), determinant_of(s)), f_less(error, least));
        least = f_select(better, error, least);
        best = f_select(better, multiplier, best);
        origin = f_select(better, offset, origin);
        scale = f_select(better, slope, scale);
        offset = f_select(better, intercept, offset);
    }
    for (int i = 0; i < n; i++)
        codes[i] = code_of(nearest(f_mul(best, f_sub(x[i], origin)), 0, top), 0, flat);
    *found_offset = f_select(flat, min, offset);
    return f_select(flat, f_zero(), scale);
}

// Climbs iq4's levels past every midpoint that `v` has reached. Returns the level, or its index.
INLINE vf nearest_in_codebook(vf v, bool as_index) {
    vf found[2] = {f_set(as_index ? 0 : iq4_codebook[0]), f_zero()};
    EACH(i, 15) {
        const vm reached = f_at_most(f_set(0.5f * (float)(iq4_codebook[i] + iq4_codebook[i + 1])), v);
        found[i % 2] =
            f_add_where(reached, found[i % 2], f_set(as_index ? 1 : iq4_codebook[i + 1] - iq4_codebook[i]));
    }
    return f_add(found[0], found[1]);
}

NOINLINE vf search_codebook(int n, const vf *x, const vf *w) {
    const vf absmax = signed_absmax(n, x);
    leader best = {f_zero(), f_zero(), f_zero()};
    ROLLED for (int step = -CODEBOOK_TRIES - 1; step <= CODEBOOK_TRIES; step++) {
        const bool is_first = step < -CODEBOOK_TRIES;
        const vf multiplier = is_first ? f_div(f_set(1), f_div(f_negate(absmax), f_set(iq4_codebook[0])))
                                       : f_div(f_set((float)(step + iq4_codebook[0])), absmax);
        moments m = {f_zero(), f_zero()};
        for (int i = 0; i < n; i++) {
            const vf level = nearest_in_codebook(f_mul(multiplier, x[i]), false),
                     weighted = f_mul(w[i], level);
            m = (moments){f_add(m.xl, f_mul(weighted, x[i])), f_add(m.ll, f_mul(weighted, level))};
        }
        best = is_first ? first_try(multiplier, m) : better_of(best, multiplier, m);
    }
    return f_select(is_negligible(absmax), f_zero(), best.scale);
}
