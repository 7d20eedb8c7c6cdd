// How a block with one scale chooses it, with one block in each lane. scalar/rules.c explains the rules.
#pragma once
#include "direct.h"
#include "searches.h"

// full_range, symmetric or min_max.
NOINLINE void by_direct_rule(const pq_layout *f, direct_rule rule, batch *b) {
    vf min = f_zero(), max = f_zero();
    if (rule.method == PQ_MIN_MAX) range_of(f->size, b->x, &min, &max);
    const vf absmax = rule.method == PQ_FULL_RANGE ? signed_absmax(f->size, b->x) : b->largest;
    const vf scale = direct_scale(f, rule, absmax, min, max), multiplier = inverse(scale);
    b->scale = to_half(scale);
    b->offset = to_half(min);
    for (int i = 0; i < f->size; i++) b->codes[i] = direct_code(f, rule.method, b->x[i], multiplier, min);
}

INLINE void by_exponent(const pq_layout *f, batch *b) {
    const vi bits = f_bits(b->largest), field = i_right(bits, 23);
    const vf power = f_from_int(i_sub(field, i_set(126)));
    const vf mantissa = f_from_bits(i_or(i_and(bits, i_set(0x7fffff)), f_bits(f_set(0.5f))));
    const vm rounds_up = f_at_most(power, f_add(power, f_mul(f_sub(mantissa, f_set(1)), f_set(1.442695f))));
    b->scale = i_max(i_sub(field, i_select(rounds_up, i_set(1), i_set(2))), i_set(0));
    // 2^(128 - exponent) may not be a float, but half of it is.
    const vf multiplier = f_from_bits(i_left(i_sub(i_set(254), b->scale), 23));
    ROLLED for (int i = 0; i < f->size; i++) {
        const vf half_size = f_mul(f_abs(b->x[i]), multiplier);
        vf code = f_zero();
        EACH(k, 7) {
            const vf midpoint = f_set(0.25f * (float)(f->codebook[k] + f->codebook[k + 1]));
            code = f_add_where(f_less(midpoint, half_size), code, f_set(1));
        }
        b->codes[i] =
            i_truncate(f_add_where(m_and(f_less(b->x[i], f_zero()), f_less(f_zero(), code)), code, f_set(8)));
    }
}

NOINLINE void by_importance(const pq_layout *f, batch *b) {
    vf w[SLICE], offset = f_zero();
    weigh(f->size, b->x, b->importance, b->row_power, w);
    b->scale =
        to_half(has_offset(f) ? search_scale_and_min(f->size, top_of(f->codes), range_search_of(f, true),
                                                     b->x, w, b->codes, &offset)
                              : search_scale(f->size, f->codes.zero_point, b->x, w, b->codes));
    b->offset = to_half(offset);
}

NOINLINE void error_weights(const pq_layout *f, const pq_rule *rule, const batch *b, vf *w) {
    for (int i = 0; i < f->size; i++) {
        w[i] = f_set(b->importance ? b->importance[i] : 1);
        if (rule->method == PQ_WEIGHTED) w[i] = f_mul(w[i], f_mul(b->x[i], b->x[i]));
    }
}

INLINE vf error_of(const pq_layout *f, vi scale, const vi *codes, const vf *x, const vf *w) {
    const vf top = f_set((float)top_of(f->codes)), zero = f_set((float)f->codes.zero_point);
    vf l[MAX_PLAIN_BLOCK];
    for (int i = 0; i < f->size; i++) l[i] = f_sub(f_min(f_from_int(codes[i]), top), zero);
    return line_error(f->size, false, f_from_half(scale), f_zero(), x, w, l);
}

// tie_break and best_of_two.
NOINLINE void one_of_two(const pq_layout *f, const pq_rule *rule, batch *b) {
    vi full[MAX_PLAIN_BLOCK];
    by_direct_rule(f, (direct_rule){PQ_FULL_RANGE, (float)abs(far_end(f))}, b);
    memcpy(full, b->codes, f->size * sizeof(vi));
    const vi full_scale = b->scale;
    by_direct_rule(f, (direct_rule){PQ_SYMMETRIC, 0}, b);

    const bool prefers_full = rule->method == PQ_TIE_BREAK || f->quantizer != QUANTIZER_SYMMETRIC;
    vm other;
    if (rule->method == PQ_TIE_BREAK) {
        vf min, max;
        range_of(f->size, b->x, &min, &max);
        other = f_less(f_abs(f_add(max, min)), f_div(f_sub(max, min), f_set(rule->parameter)));
    } else {
        vf w[MAX_PLAIN_BLOCK];
        error_weights(f, rule, b, w);
        const vf full_error = error_of(f, full_scale, full, b->x, w),
                 even_error = error_of(f, b->scale, b->codes, b->x, w);
        other = prefers_full ? f_less(even_error, full_error) : f_less(full_error, even_error);
    }
    b->scale = prefers_full ? i_select(other, b->scale, full_scale) : i_select(other, full_scale, b->scale);
    for (int i = 0; i < f->size; i++)
        b->codes[i] =
            prefers_full ? i_select(other, b->codes[i], full[i]) : i_select(other, full[i], b->codes[i]);
}

// ---- rmse, mad and weighted

typedef struct {
    int n, low, high;
    bool absolute, has_offset;
    const vf *x;
    line_sums base;
    vf least, scale, offset;
    vf w[MAX_PLAIN_BLOCK], l[MAX_PLAIN_BLOCK];
} fit;

NOINLINE void try_scale(fit *s, vf scale, vf offset, bool is_first) {
    scale = as_stored(scale);
    offset = as_stored(offset);
    sum_codes(s->base, s->n, s->low, s->high, inverse(scale), offset, s->x, s->w, s->l);
    const vf error = line_error(s->n, s->absolute, scale, offset, s->x, s->w, s->l);
    const vm better = f_less(error, s->least);
    s->least = is_first ? f_select(f_is_finite(error), error, f_zero()) : f_select(better, error, s->least);
    s->scale = is_first ? scale : f_select(better, scale, s->scale);
    s->offset = is_first ? offset : f_select(better, offset, s->offset);
}

NOINLINE void try_near(fit *s, vf scale, vf offset) {
    if (!s->absolute) {
        const line_sums sum =
            sum_codes(s->base, s->n, s->low, s->high, inverse(scale), offset, s->x, s->w, s->l);
        scale = s->has_offset ? slope_of(sum) : f_div(sum.xl, sum.ll);
        if (s->has_offset) offset = f_div(f_sub(sum.x, f_mul(scale, sum.l)), sum.w);
    }
    try_scale(s, scale, offset, false);
}

NOINLINE void least_error(const pq_layout *f, const pq_rule *rule, batch *b) {
    const int zero = f->codes.zero_point, top = top_of(f->codes);
    fit s = {f->size, -zero, top - zero, rule->method == PQ_MAD, has_offset(f), .x = b->x};
    error_weights(f, rule, b, s.w);
    s.base = sum_weights(s.n, s.x, s.w);
    if (has_offset(f)) {
        vf min, max;
        range_of(s.n, s.x, &min, &max);
        try_scale(&s, f_div(f_sub(max, min), f_set((float)top)), min, true);
        ROLLED for (int both = 0; both < FIT_INSETS * FIT_INSETS; both++) {
            const float low = fit_inset(both / FIT_INSETS), high = fit_inset(both % FIT_INSETS);
            const vf scale = f_div(f_sub(max, min), f_set((float)top + low + high));
            try_near(&s, scale, f_add(min, f_mul(scale, f_set(low))));
        }
    } else {
        const vf absmax = signed_absmax(s.n, s.x);
        try_scale(&s, f_div(absmax, f_set((float)far_end(f))), f_zero(), true);
        try_scale(&s, f_div(b->largest, f_set((float)abs(near_end(f)))), f_zero(), false);
        ROLLED for (int step = 0; step < FIT_STEPS; step++) {
            try_near(&s, f_div(absmax, f_set(fit_divisor(far_end(f), step))), f_zero());
            try_near(&s, f_div(absmax, f_set(fit_divisor(near_end(f), step))), f_zero());
        }
    }
    const vf scale = s.scale, offset = s.offset;
    ROLLED for (int step = -FIT_NUDGES; step <= FIT_NUDGES; step++)
        try_near(&s, f_mul(scale, f_set(fit_nudge(far_end(f), step))), offset);

    sum_codes(s.base, s.n, s.low, s.high, inverse(s.scale), s.offset, s.x, s.w, s.l);
    for (int i = 0; i < s.n; i++) b->codes[i] = i_add(i_truncate(s.l[i]), i_set(zero));
    b->scale = to_half(s.scale);
    b->offset = to_half(s.offset);
}
