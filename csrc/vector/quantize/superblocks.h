// The K-quants and iq4, with one block in each lane: search each group, round the groups' scales to a few
// bits, and choose the codes again. scalar/superblocks.c is the plain form, and names ggml's functions.
#pragma once
#include "batch.h"
#include "offset_search.h"
#include "refine.h"
#include "scale_search.h"

// The mean square that `weigh` is given: ggml's sigma2.
INLINE vf block_power(const pq_layout *f, const batch *b) {
    if (!b->importance || f->quantizer == QUANTIZER_Q6_K) return f_zero();
    const vf sum = f_mul(f_set(f->quantizer == QUANTIZER_Q2_K ? 1 : 2), add_squares(f_zero(), f->size, b->x));
    return f_div(sum, f_set((float)f->size));
}

// How much the error counts for each of the `count` weights from `at` on, which are whole groups.
NOINLINE void search_weights(const pq_layout *f, const batch *b, vf power, int at, int count, vf *w) {
    const bool is_q2 = f->quantizer == QUANTIZER_Q2_K;
    const int n = f->group;
    const vf *x = b->x + at;
    if (b->importance && f->quantizer == QUANTIZER_Q6_K) {
        for (int i = 0; i < count; i++) w[i] = f_set(b->importance[at + i]);
    } else if (b->importance) {
        weigh(count, x, b->importance + at, power, w);
    } else if (has_offset(f)) {
        ROLLED for (int start = 0; start < count; start += n) {
            const vf rms =
                is_q2 ? f_zero() : f_sqrt(f_div(add_squares(f_zero(), n, x + start), f_set((float)n)));
            for (int i = start; i < start + n; i++) w[i] = f_add(rms, f_abs(x[i]));
        }
    } else {
        for (int i = 0; i < count; i++) w[i] = f_mul(x[i], x[i]);
    }
}

// Finds each group's scale, followed in `scales` by each group's min if the format has an offset. With
// importance, `group_w` has for each of those the sum of its group's w.
INLINE void search_groups(const pq_layout *f, batch *b, vf *scales, vf *group_w) {
    const int groups = groups_of(f), n = f->group, zero_point = f->codes.zero_point;
    const bool refines = f->quantizer == QUANTIZER_Q3_K && !b->importance;
    const int at_once = refines ? groups : has_offset(f) ? SEARCH_WEIGHTS / n : 1;
    const vf power = block_power(f, b);
    vf w[MAX_BLOCK];
    ROLLED for (int g = 0; g < groups; g += at_once) {
        const vf *x = b->x + g * n;
        vi *codes = b->codes + g * n;
        search_weights(f, b, power, g * n, at_once * n, w);
        if (has_offset(f)) {
            line found[SEARCH_WEIGHTS / MIN_GROUP];
            search_scale_and_offset(at_once, n, top_of(f->codes), offset_tries_of(f, b->importance), x, w,
                                    codes, found);
            ROLLED for (int k = 0; k < at_once; k++) {
                scales[g + k] = found[k].scale;
                scales[groups + g + k] = f_negate(found[k].offset);
            }
        } else if (refines) {
            search_by_refining(zero_point, x, w, codes, scales + g);
        } else {
            scales[g] = search_scale(n, zero_point, x, w, codes);
        }
        if (!b->importance) continue;
        ROLLED for (int k = 0; k < at_once; k++) {
            group_w[g + k] = group_w[groups + g + k] = sum_weights(n, x + k * n, w + k * n).w;
        }
    }
}

// Maps the largest value to the top code, and returns the scale. b_min takes the low byte of a negative code,
// as ggml does.
NOINLINE vf round_unsigned(int n, int top, const vf *x, vi *codes) {
    vf min, max;
    range_of(n, x, &min, &max);
    max = f_max(max, f_zero());
    const vf multiplier = f_select(f_less(f_zero(), max), f_div(f_set((float)top), max), f_zero());
    ROLLED for (int i = 0; i < n; i++) {
        const vi code = i_truncate(nearest(f_mul(multiplier, x[i]), -0x100000, 0x100000));
        codes[i] = b_min(code, i_set(top));
    }
    return f_div(max, f_set((float)top));
}

INLINE vi nearest_sub_scale(const pq_layout *f, vf v) {
    return nearest_code(v, f->scales.sub.zero_point, top_of(f->scales.sub));
}

// The value of a stored sub-scale or min.
INLINE vf sub_value(const pq_layout *f, vi sub) {
    return f_from_int(i_sub(sub, i_set(f->scales.sub.zero_point)));
}

// For q3_k and q6_k: maps the scales' signed absmax to the lowest sub-scale.
INLINE void round_signed(const pq_layout *f, batch *b, const vf *scales) {
    const bool is_q3 = f->quantizer == QUANTIZER_Q3_K;
    const int zero_point = f->scales.sub.zero_point;
    const vf absmax = signed_absmax(MAX_GROUPS, scales),
             multiplier = f_div(f_set((float)-zero_point), absmax);
    const vm is_empty = is_q3 ? f_equal(absmax, f_zero()) : is_negligible(absmax);
    b->scale = i_select(is_empty, i_set(0), to_half(f_div(f_set(1), multiplier)));
    ROLLED for (int g = 0; g < MAX_GROUPS; g++) {
        b->subs[g] = i_select(is_empty, i_set(is_q3 ? 0 : zero_point),
                              nearest_sub_scale(f, f_mul(multiplier, scales[g])));
    }
    if (!is_q3) clear_codes(is_empty, f->size, b->codes);
}

// Chooses the block's scale and offset, and its groups' sub-scales and mins.
INLINE void quantize_scales(const pq_layout *f, batch *b, const vf *scales, const vf *group_w) {
    const int groups = groups_of(f), top = top_of(f->scales.sub);
    if (has_offset(f) && b->importance) {
        vf found[2];
        search_sub_scales(groups, top, scales, group_w, b->subs, found);
        b->scale = to_half(found[0]);
        b->offset = to_half(found[1]);
    } else if (has_offset(f)) {
        b->scale = to_half(round_unsigned(groups, top, scales, b->subs));
        b->offset = to_half(round_unsigned(groups, top, scales + groups, b->subs + groups));
    } else if (f->quantizer == QUANTIZER_Q3_K && b->importance) {
        b->scale = to_half(search_scale(groups, f->scales.sub.zero_point, scales, group_w, b->subs));
    } else {
        round_signed(f, b, scales);
    }
}

NOINLINE void choose_superblock(const pq_layout *f, batch *b) {
    const int groups = groups_of(f), n = f->group, zero_point = f->codes.zero_point, top = top_of(f->codes);
    vf scales[2 * MAX_GROUPS], group_w[2 * MAX_GROUPS];
    search_groups(f, b, scales, group_w);
    quantize_scales(f, b, scales, group_w);

    const vf *x = b->x;
    vi *codes = b->codes;
    ROLLED for (int g = 0; g < groups; g++) {
        const vf scale = f_mul(f_from_half(b->scale), sub_value(f, b->subs[g]));
        const vf min =
            has_offset(f) ? f_mul(f_from_half(b->offset), sub_value(f, b->subs[groups + g])) : f_zero();
        const vm keeps_codes = f_equal(scale, f_zero()); // the search's
        for (int i = g * n; i < (g + 1) * n; i++) {
            const vi code = nearest_code(f_div(f_add(x[i], min), scale), zero_point, top);
            codes[i] = i_select(keeps_codes, codes[i], code);
        }
    }
}

NOINLINE void choose_iq4(const pq_layout *f, batch *b) {
    const int groups = groups_of(f);
    const vf power = block_power(f, b);
    vf w[SLICE], scales[MAX_GROUPS];
    ROLLED for (int g = 0; g < groups; g++) {
        search_weights(f, b, power, g * SLICE, SLICE, w);
        scales[g] = search_codebook(SLICE, b->x + g * SLICE, w);
    }
    const vf scale = has_sub_scales(f) ? f_div(f_negate(signed_absmax(groups, scales)),
                                               f_set((float)f->scales.sub.zero_point))
                                       : scales[0];
    b->scale = to_half(scale);
    ROLLED for (int g = 0; g < groups; g++) {
        b->subs[g] = nearest_sub_scale(f, f_mul(inverse(scale), scales[g]));
        const vf multiplier = inverse(has_sub_scales(f) ? f_mul(scale, sub_value(f, b->subs[g])) : scale);
        ROLLED for (int i = g * SLICE; i < (g + 1) * SLICE; i++) {
            b->codes[i] = i_truncate(nearest_in_codebook(f_mul(multiplier, b->x[i]), true));
        }
    }
}
