// The methods for a block with one scale, with one block in each lane. scalar/methods.c is the plain form,
// and names the ggml function that each reproduces.
#pragma once
#include "direct.h"
#include "least_error.h"
#include "scale_search.h"

// full_range, symmetric or min_max, for the blocks that direct.h leaves.
NOINLINE void by_range(const pq_layout *f, range_method how, batch *b) {
    vf min = f_zero(), max = f_zero();
    if (how.method == PQ_MIN_MAX) range_of(f->size, b->x, &min, &max);
    const vf absmax = how.method == PQ_FULL_RANGE ? signed_absmax(f->size, b->x) : b->largest;
    const vf scale = scale_for_range(f, how, absmax, min, max), multiplier = inverse(scale);
    b->scale = to_half(scale);
    b->offset = to_half(min);
    const vf *x = b->x;
    vi *codes = b->codes;
    const pq_layout format = *f; // a copy, which the stores cannot be thought to change
    for (int i = 0; i < format.size; i++)
        codes[i] = code_in_range(&format, how.method, x[i], multiplier, min);
}

INLINE void choose_mxfp4(const pq_layout *f, batch *b) {
    const vi bits = f_bits(b->largest), exponent = i_right(bits, 23);
    const vf power = f_from_int(i_sub(exponent, i_set(126)));
    const vf mantissa = f_from_bits(i_or(i_and(bits, i_set(0x7fffff)), f_bits(f_set(0.5f))));
    const vm rounds_up = f_at_most(power, f_add(power, f_mul(f_sub(mantissa, f_set(1)), f_set(1.442695f))));
    b->scale = i_max(i_sub(exponent, i_select(rounds_up, i_set(1), i_set(2))), i_set(0));
    // The scale's inverse, 2^(128 - scale), can overflow. So this and the midpoints are both divided by 2.
    const vf multiplier = f_from_bits(i_left(i_sub(i_set(254), b->scale), 23));
    const vf *x = b->x;
    vi *codes = b->codes;
    ROLLED for (int i = 0; i < f->size; i++) {
        const vf magnitude = f_mul(f_abs(x[i]), multiplier);
        vf code = f_zero();
        EACH(k, 7) {
            const vf midpoint = f_set(0.25f * (float)(f->codebook[k] + f->codebook[k + 1]));
            code = f_add_where(f_less(midpoint, magnitude), code, f_set(1));
        }
        const vm is_negative = m_and(f_less(x[i], f_zero()), f_less(f_zero(), code));
        codes[i] = i_truncate(f_add_where(is_negative, code, f_set(8)));
    }
}

// ggml's search, for `count` neighbouring blocks of each row. `row_power` is the row's mean square.
NOINLINE void by_importance(const pq_layout *f, vf row_power, int count, batch *b) {
    const int n = f->size;
    vf w[SEARCH_WEIGHTS];
    line found[SEARCH_WEIGHTS / MIN_GROUP];
    weigh(count * n, b->x, b->importance, row_power, w);
    if (has_offset(f)) {
        if (count % 2) { // the search takes pairs, so the last block goes in twice
            memcpy(b->x + count * n, b[count - 1].x, n * sizeof(vf));
            memcpy(w + count * n, w + (count - 1) * n, n * sizeof(vf));
        }
        search_scale_and_offset(count + count % 2, n, top_of(f->codes), offset_tries_of(f, true), b->x, w,
                                b->codes, found);
    }
    ROLLED for (int k = 0; k < count; k++) {
        if (!has_offset(f))
            found[k] = (line){search_scale(n, f->codes.zero_point, b[k].x, w + k * n, b[k].codes), f_zero()};
        b[k].scale = to_half(found[k].scale);
        b[k].offset = to_half(found[k].offset);
    }
}

INLINE vf squared_error(const pq_layout *f, const batch *b, const vf *w) {
    const vi top = i_set(top_of(f->codes)), zero_point = i_set(f->codes.zero_point);
    const line fit = {f_from_half(b->scale), f_zero()};
    vf error = f_zero();
    ROLLED for (int i = 0; i < f->size; i++) {
        const vf l = f_from_int(i_sub(i_min(b->codes[i], top), zero_point));
        error = f_add(error, weighted_error(false, fit, b->x[i], w[i], l));
    }
    return error;
}

// tie_break and best_of_two, which choose between full_range and symmetric. A tie keeps the first below.
NOINLINE void by_one_of_two(const pq_layout *f, const pq_rule *rule, batch *b) {
    const range_method full_range = {PQ_FULL_RANGE, (float)abs(far_end(f))}, symmetric = {PQ_SYMMETRIC, 0};
    const bool symmetric_first = rule->method == PQ_BEST_OF_TWO && f->quantizer == QUANTIZER_SYMMETRIC;
    vi other_codes[MAX_PLAIN_BLOCK];
    batch other;
    other.x = b->x;
    other.largest = b->largest;
    other.codes = other_codes;
    by_range(f, symmetric_first ? symmetric : full_range, b);
    by_range(f, symmetric_first ? full_range : symmetric, &other);

    vm takes_other;
    if (rule->method == PQ_TIE_BREAK) {
        vf min, max;
        range_of(f->size, b->x, &min, &max);
        takes_other = f_less(f_abs(f_add(max, min)), f_div(f_sub(max, min), f_set(rule->parameter)));
    } else {
        vf w[MAX_PLAIN_BLOCK];
        error_weights(f, rule->method, b, w);
        takes_other = f_less(squared_error(f, &other, w), squared_error(f, b, w));
    }
    b->scale = i_select(takes_other, other.scale, b->scale);
    vi *codes = b->codes;
    for (int i = 0, n = f->size; i < n; i++) codes[i] = i_select(takes_other, other_codes[i], codes[i]);
}
