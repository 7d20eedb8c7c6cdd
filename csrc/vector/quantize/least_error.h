// The methods rmse, mad and weighted: try many scales, each as float16 stores it, and keep the best.
// scalar/least_error.c is the plain form.
#pragma once
#include "batch.h"
#include "offset_search.h"

#include <stdlib.h>

// How much each weight's error counts.
NOINLINE void error_weights(const pq_layout *f, pq_method method, const batch *b, vf *w) {
    ROLLED for (int i = 0; i < f->size; i++) {
        w[i] = f_set(b->importance ? b->importance[i] : 1);
        if (method == PQ_WEIGHTED) w[i] = f_mul(w[i], f_mul(b->x[i], b->x[i]));
    }
}

typedef struct {
    int n, low, high; // the block's size, and its lowest and highest value of l
    bool absolute, has_offset;
    const vf *x;
    line_sums weights;
    vm searching; // the lanes that may accept a try
    line best;
    vf least_error;
    vf w[MAX_PLAIN_BLOCK];
} error_search;

INLINE rounding rounding_for(line fit) { return (rounding){inverse(fit.scale), fit.offset}; }

INLINE vf error_of_line(const error_search *s, bool absolute, line fit) {
    const rounding r = rounding_for(fit);
    vf error = f_zero();
    for (const vf *x = s->x, *w = s->w; x < s->x + s->n; x += UNROLL, w += UNROLL) {
        EACH(i, UNROLL) {
            const vf l = nearest(unrounded(r, x[i]), s->low, s->high);
            error = f_add(error, weighted_error(absolute, fit, x[i], w[i], l));
        }
    }
    return error;
}

NOINLINE void try_line(error_search *s, vf scale, vf offset) {
    const line fit = {as_stored(scale), as_stored(offset)};
    const vf error = s->absolute ? error_of_line(s, true, fit) : error_of_line(s, false, fit);
    const vm better = m_and(s->searching, f_less(error, s->least_error));
    s->least_error = f_select(better, error, s->least_error);
    s->best = select_line(better, fit, s->best);
}

// A first try that overflows must stand, so that the block is refused.
INLINE void start_with(error_search *s, vf scale, vf offset) {
    s->best = (line){as_stored(scale), as_stored(offset)};
    s->least_error = f_set(INFINITY);
    try_line(s, scale, offset);
    s->least_error = f_select(f_is_finite(s->least_error), s->least_error, f_zero());
}

// Tries the least-squares line through the codes that this line gives. For absolute error, tries this one.
NOINLINE void try_refitted(error_search *s, vf scale, vf offset) {
    if (!s->absolute) {
        const rounding r = rounding_for((line){scale, offset});
        line_sums sums = s->weights;
        for (int i = 0; i < s->n; i++)
            sums = add_code(sums, s->x[i], s->w[i], nearest(unrounded(r, s->x[i]), s->low, s->high));
        scale = s->has_offset ? slope_of(sums) : f_div(sums.xl, sums.ll);
        if (s->has_offset) offset = f_div(f_sub(sums.x, f_mul(scale, sums.l)), sums.w);
    }
    try_line(s, scale, offset);
}

// The lanes that are not yet exact, and whose weights all lie near the line at whole values of l.
INLINE vm lies_on(const error_search *s, line fit) {
    const rounding r = rounding_for(fit);
    vm lanes = f_less(f_zero(), s->least_error);
    for (int start = 0; start < s->n && m_bits(lanes); start += 4) {
        EACH(k, 4) {
            const vf v = unrounded(r, s->x[start + k]);
            lanes = m_and(lanes, f_at_most(f_abs(f_sub(v, f_round(v))), f_set(FIT_MULTIPLE_TOLERANCE)));
        }
    }
    return lanes;
}

// Weights that were quantized before are multiples of one scale, but may not use the end codes. This tries
// each count of steps, up to `most`, that `range` could be. With an offset, `origin` may have any code too.
NOINLINE void try_multiples(error_search *s, vf range, vf origin, int most) {
    ROLLED for (int steps = 1; steps <= most; steps++) {
        const line fit = {f_div(range, f_set((float)steps)), origin};
        s->searching = lies_on(s, fit);
        if (!m_bits(s->searching)) continue;
        const int spare_codes = s->has_offset ? most - steps : 0;
        ROLLED for (int code = 0; code <= spare_codes; code++) {
            try_line(s, fit.scale, f_sub(origin, f_mul(as_stored(fit.scale), f_set((float)code))));
        }
        try_refitted(s, fit.scale, origin);
    }
}

NOINLINE void by_least_error(const pq_layout *f, pq_method method, batch *b) {
    const int zero_point = f->codes.zero_point, top = top_of(f->codes);
    error_search s = {f->size, -zero_point, top - zero_point, method == PQ_MAD, has_offset(f), .x = b->x};
    error_weights(f, method, b, s.w);
    s.weights = sum_weights(s.n, s.x, s.w);
    s.searching = f_equal(f_zero(), f_zero());
    vf range, origin = f_zero();
    if (has_offset(f)) {
        vf max;
        range_of(s.n, s.x, &origin, &max);
        range = f_sub(max, origin);
        start_with(&s, f_div(range, f_set((float)top)), origin);
        ROLLED for (int pair = 0; pair < FIT_INSETS * FIT_INSETS; pair++) {
            const float low = fit_inset(pair / FIT_INSETS), high = fit_inset(pair % FIT_INSETS);
            const vf scale = f_div(range, f_set((float)top + low + high));
            try_refitted(&s, scale, f_add(origin, f_mul(scale, f_set(low))));
        }
    } else {
        const vf absmax = signed_absmax(s.n, s.x);
        range = far_end(f) < 0 ? f_negate(absmax) : absmax;
        start_with(&s, f_div(absmax, f_set((float)far_end(f))), origin);
        try_line(&s, f_div(b->largest, f_set((float)abs(near_end(f)))), origin);
        ROLLED for (int step = 0; step < FIT_STEPS; step++) {
            try_refitted(&s, f_div(absmax, f_set(fit_divisor(far_end(f), step))), origin);
            try_refitted(&s, f_div(absmax, f_set(fit_divisor(near_end(f), step))), origin);
        }
    }
    const line found = s.best;
    ROLLED for (int step = -FIT_NUDGES; step <= FIT_NUDGES; step++) {
        try_refitted(&s, f_mul(found.scale, f_set(fit_nudge(far_end(f), step))), found.offset);
    }
    try_multiples(&s, range, origin, abs(far_end(f)));

    const rounding r = rounding_for(s.best);
    ROLLED for (int i = 0; i < s.n; i++) b->codes[i] = nearest_code(unrounded(r, s.x[i]), zero_point, top);
    b->scale = to_half(s.best.scale);
    b->offset = to_half(s.best.offset);
}
