// The search for a scale and an offset, which reproduces ggml's make_qkx2_quants and make_qkx3_quants
// (ggml-quants.c; MIT licence, the ggml authors). scalar/searches.c is the plain form.
#pragma once
#include "group.h"

// The weights that codes l stand for: scale * l + offset.
typedef struct {
    vf scale, offset;
} line;

INLINE line select_line(vm m, line yes, line no) {
    return (line){f_select(m, yes.scale, no.scale), f_select(m, yes.offset, no.offset)};
}

INLINE vf weighted_error(bool absolute, line fit, vf x, vf w, vf l) {
    const vf miss = f_sub(f_add(f_mul(fit.scale, l), fit.offset), x);
    return f_mul(w, absolute ? f_abs(miss) : f_mul(miss, miss));
}

// How weights become codes: (x - origin) * multiplier, rounded.
typedef struct {
    vf multiplier, origin;
} rounding;

INLINE vf unrounded(rounding r, vf x) { return f_mul(r.multiplier, f_sub(x, r.origin)); }

// What a least-squares line needs: the sums of w, w * x, w * l, w * l * l and w * l * x.
typedef struct {
    vf w, x, l, ll, xl;
} line_sums;

// The two sums that do not depend on the codes.
INLINE line_sums sum_weights(int n, const vf *x, const vf *w) {
    line_sums s = {f_zero(), f_zero(), f_zero(), f_zero(), f_zero()};
    ROLLED for (int i = 0; i < n; i++) {
        s.w = f_add(s.w, w[i]);
        s.x = f_add(s.x, f_mul(w[i], x[i]));
    }
    return s;
}

INLINE line_sums add_code(line_sums s, vf x, vf w, vf l) {
    const vf wl = f_mul(w, l);
    return (line_sums){s.w, s.x, f_add(s.l, wl), f_add(s.ll, f_mul(wl, l)), f_add(s.xl, f_mul(wl, x))};
}

INLINE vf determinant_of(line_sums s) { return f_sub(f_mul(s.w, s.ll), f_mul(s.l, s.l)); }
INLINE vf slope_of(line_sums s) { return f_div(f_sub(f_mul(s.w, s.xl), f_mul(s.x, s.l)), determinant_of(s)); }

// The least-squares line among those whose offset is not above 0.
INLINE line fitted_line(line_sums s) {
    const vf offset = f_div(f_sub(f_mul(s.ll, s.x), f_mul(s.l, s.xl)), determinant_of(s));
    return select_line(f_less(f_zero(), offset), (line){f_div(s.xl, s.ll), f_zero()},
                       (line){slope_of(s), offset});
}

enum { UNROLL = 4 };

// One group's search.
typedef struct {
    vf min, max;
    line_sums weights;
    rounding next;  // the try under way,
    line fit;       // its line,
    vm is_solvable; // and whether it has one
    rounding best_rounding;
    line best;
    vf least_error;
} offset_search;

// Rounds a group into l, and fits a line to that.
INLINE void round_and_fit(offset_search *s, int n, int top, const vf *x, const vf *w, vf *l) {
    const rounding r = s->next;
    line_sums sums = s->weights;
    ROLLED for (const vf *end = x + n; x < end; x += UNROLL, w += UNROLL, l += UNROLL) {
        EACH(i, UNROLL) {
            const vf xi = f_from_bits(in_register(f_bits(x[i])));
            const vf code = nearest(unrounded(r, xi), 0, top);
            sums = add_code(sums, xi, w[i], code);
            l[i] = code;
        }
    }
    s->fit = fitted_line(sums);
    s->is_solvable = f_less(f_zero(), determinant_of(sums));
}

// The errors of two groups' lines. One sum alone would wait for its own additions.
INLINE void pair_errors(bool absolute, const offset_search s[2], int n, const vf *x, const vf *w, const vf *l,
                        vf errors[2]) {
    EACH(g, 2) errors[g] = f_zero();
    ROLLED for (const vf *end = x + n; x < end; x += UNROLL, w += UNROLL, l += UNROLL) {
        EACH(i, UNROLL) {
            EACH(g, 2) {
                const size_t at = (size_t)g * n + i;
                errors[g] = f_add(errors[g], weighted_error(absolute, s[g].fit, x[at], w[at], l[at]));
            }
        }
    }
}

INLINE void keep_if(offset_search *s, vm better, vf error) {
    s->least_error = f_select(better, error, s->least_error);
    s->best = select_line(better, s->fit, s->best);
    s->best_rounding = (rounding){f_select(better, s->next.multiplier, s->best_rounding.multiplier),
                                  f_select(better, s->next.origin, s->best_rounding.origin)};
}

// The next try maps the best offset so far to code 0, and the maximum to `code`.
INLINE void prepare_try(offset_search *s, float code) {
    s->next = (rounding){f_div(f_set(code), f_sub(s->max, s->best.offset)), s->best.offset};
}

// The first try maps the ends of the range to the end codes, and fits nothing.
INLINE void start_search(offset_search *s, int n, int top, bool absolute, const vf *x, const vf *w) {
    range_of(n, x, &s->min, &s->max);
    s->min = s->best.offset = f_min(f_zero(), s->min);
    s->weights = sum_weights(n, x, w);
    prepare_try(s, (float)top);
    s->best_rounding = s->next;
    s->best.scale = f_div(f_set(1), s->next.multiplier);
    vf error = f_zero();
    ROLLED for (int i = 0; i < n; i++) {
        error = f_add(
            error, weighted_error(absolute, s->best, x[i], w[i], nearest(unrounded(s->next, x[i]), 0, top)));
    }
    s->least_error = error;
}

// Searches an even number of groups. Each try waits for the one before it, through three divisions, so the
// groups advance together, a try at a time.
NOINLINE void search_scale_and_offset(int groups, int n, int top, pq_offset_tries tries, const vf *x,
                                      const vf *w, vi *codes, line *found) {
    offset_search searches[SEARCH_WEIGHTS / MIN_GROUP];
    vf l[SEARCH_WEIGHTS];
    ROLLED for (int g = 0; g < groups; g++) {
        start_search(searches + g, n, top, tries.absolute, x + g * n, w + g * n);
        prepare_try(searches + g, code_of_maximum(tries, top, 0));
    }
    ROLLED for (int step = 0; step <= tries.last; step++) {
        ROLLED for (int g = 0; g < groups; g++)
            round_and_fit(searches + g, n, top, x + g * n, w + g * n, l + g * n);
        ROLLED for (int g = 0; g < groups; g += 2) {
            vf errors[2];
            if (tries.absolute)
                pair_errors(true, searches + g, n, x + g * n, w + g * n, l + g * n, errors);
            else
                pair_errors(false, searches + g, n, x + g * n, w + g * n, l + g * n, errors);
            EACH(k, 2) {
                offset_search *s = searches + g + k;
                keep_if(s, m_and(s->is_solvable, f_less(errors[k], s->least_error)), errors[k]);
                prepare_try(s, code_of_maximum(tries, top, step + 1));
            }
        }
    }
    ROLLED for (int g = 0; g < groups; g++) {
        const offset_search *s = searches + g;
        const vm is_flat = f_equal(s->max, s->min);
        ROLLED for (int at = g * n; at < (g + 1) * n; at++) {
            codes[at] = nearest_code(unrounded(s->best_rounding, x[at]), 0, top);
        }
        clear_codes(is_flat, n, codes + g * n);
        found[g] = select_line(is_flat, (line){f_zero(), s->min}, s->best);
    }
}
