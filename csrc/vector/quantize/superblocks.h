// The K-quants and iq4, with one block in each lane. scalar/superblocks.c is the same, a number at a time.
#pragma once
#include "batch.h"
#include "searches.h"

INLINE vf block_power(const pq_layout *f, const batch *b) {
    if (!b->importance) return f_zero();
    const vf sum = f_mul(f_set(f->quantizer == QUANTIZER_Q2_K ? 1 : 2), add_squares(f_zero(), f->size, b->x));
    return f_div(sum, f_set((float)f->size));
}

// For the n weights from `at` on: one group, or several where the weights do not depend on the group.
NOINLINE void search_weights(const pq_layout *f, const batch *b, vf power, int at, int n, vf *w) {
    const bool is_q2 = f->quantizer == QUANTIZER_Q2_K;
    const vf *x = b->x + at;
    if (b->importance && f->quantizer == QUANTIZER_Q6_K) {
        for (int i = 0; i < n; i++) w[i] = f_set(b->importance[at + i]);
    } else if (b->importance) {
        weigh(n, x, b->importance + at, power, w);
    } else if (has_offset(f)) {
        const vf rms = is_q2 ? f_zero() : f_sqrt(f_div(add_squares(f_zero(), n, x), f_set((float)n)));
        for (int i = 0; i < n; i++) w[i] = f_add(rms, f_abs(x[i]));
    } else {
        for (int i = 0; i < n; i++) w[i] = f_mul(x[i], x[i]);
    }
}

NOINLINE vf round_unsigned(int n, int top, const vf *x, vi *codes) {
    vf min, max;
    range_of(n, x, &min, &max);
    max = f_max(max, f_zero());
    const vf multiplier = f_select(f_less(f_zero(), max), f_div(f_set((float)top), max), f_zero());
    for (int i = 0; i < n; i++) {
        const vi code = i_truncate(nearest(f_mul(multiplier, x[i]), -0x100000, 0x100000));
        codes[i] = b_min(code, i_set(top));
    }
    return f_div(max, f_set((float)top));
}

INLINE vf signed_sub(const pq_layout *f, vf multiplier, vf scale) {
    return nearest(f_mul(multiplier, scale), -f->scales.sub.zero_point, f->scales.sub.zero_point - 1);
}

// q3_k and q6_k without a second search: the absmax scale goes to the lowest sub-scale.
INLINE void round_signed(const pq_layout *f, batch *b, const vf *scales) {
    const bool is_q3 = f->quantizer == QUANTIZER_Q3_K;
    const int zero = f->scales.sub.zero_point;
    const vf absmax = signed_absmax(MAX_GROUPS, scales), multiplier = f_div(f_set((float)-zero), absmax);
    const vm empty = is_q3 ? f_equal(absmax, f_zero()) : is_negligible(absmax);
    b->scale = i_select(empty, i_set(0), to_half(f_div(f_set(1), multiplier)));
    ROLLED for (int g = 0; g < MAX_GROUPS; g++) {
        const vi sub = i_add(i_truncate(signed_sub(f, multiplier, scales[g])), i_set(zero));
        b->subs[g] = i_select(empty, i_set(is_q3 ? 0 : zero), sub);
    }
    if (!is_q3 && m_bits(empty))
        for (int i = 0; i < f->size; i++) b->codes[i] = i_select(empty, i_set(0), b->codes[i]);
}

NOINLINE void choose_superblock(const pq_layout *f, batch *b) {
    const int groups = groups_of(f), n = f->group, zero = f->codes.zero_point, top = top_of(f->codes);
    const int sub_top = top_of(f->scales.sub);
    const bool is_q3 = f->quantizer == QUANTIZER_Q3_K, refines = is_q3 && !b->importance;
    const int ways = refines ? MAX_WAYS : 1;
    const vf power = block_power(f, b);
    vf w[MAX_WAYS * 16], scales[MAX_GROUPS], mins[MAX_GROUPS], group_w[MAX_GROUPS];

    for (int g = 0; g < groups; g += ways) {
        const vf *x = b->x + g * n;
        vi *codes = b->codes + g * n;
        vf offset = f_zero();
        search_weights(f, b, power, g * n, ways * n, w);
        if (has_offset(f))
            scales[g] = search_scale_and_min(n, top, range_search_of(f, b->importance), x, w, codes, &offset);
        else if (refines)
            search_refine(zero, x, w, codes, scales + g);
        else
            scales[g] = search_scale(n, zero, x, w, codes);
        mins[g] = f_negate(offset);
        if (b->importance) group_w[g] = sum_weights(n, x, w).w;
    }

    if (has_offset(f) && b->importance) {
        b->scale = to_half(search_subs(groups, sub_top, scales, group_w, b->subs));
        b->offset = to_half(search_subs(groups, sub_top, mins, group_w, b->subs + groups));
    } else if (has_offset(f)) {
        b->scale = to_half(round_unsigned(groups, sub_top, scales, b->subs));
        b->offset = to_half(round_unsigned(groups, sub_top, mins, b->subs + groups));
    } else if (is_q3 && b->importance) {
        b->scale = to_half(search_scale(groups, f->scales.sub.zero_point, scales, group_w, b->subs));
    } else {
        round_signed(f, b, scales);
    }

    for (int g = 0; g < groups; g++) {
        const vf scale =
            f_mul(f_from_half(b->scale), f_from_int(i_sub(b->subs[g], i_set(f->scales.sub.zero_point))));
        const vf depth =
            has_offset(f) ? f_mul(f_from_half(b->offset), f_from_int(b->subs[groups + g])) : f_zero();
        const vm keep = f_equal(scale, f_zero());
        for (int i = g * n; i < (g + 1) * n; i++) {
            const vf l = nearest(f_div(f_add(b->x[i], depth), scale), -zero, top - zero);
            b->codes[i] = i_select(keep, b->codes[i], i_add(i_truncate(l), i_set(zero)));
        }
    }
}

NOINLINE void choose_iq4(const pq_layout *f, batch *b) {
    const int groups = groups_of(f);
    const vf power = block_power(f, b);
    vf w[SLICE], scales[MAX_GROUPS];
    for (int g = 0; g < groups; g++) {
        search_weights(f, b, power, g * SLICE, SLICE, w);
        scales[g] = search_codebook(SLICE, b->x + g * SLICE, w);
    }
    const vf scale = has_sub_scales(f) ? f_div(f_negate(signed_absmax(groups, scales)),
                                               f_set((float)f->scales.sub.zero_point))
                                       : scales[0];
    b->scale = to_half(scale);
    for (int g = 0; g < groups; g++) {
        const vf sub = has_sub_scales(f) ? signed_sub(f, inverse(scale), scales[g]) : f_set(1);
        const vf multiplier = inverse(f_mul(scale, sub));
        b->subs[g] = i_add(i_truncate(sub), i_set(f->scales.sub.zero_point));
        ROLLED for (int i = g * SLICE; i < (g + 1) * SLICE; i++) b->codes[i] =
            i_truncate(nearest_in_codebook(f_mul(multiplier, b->x[i]), true));
    }
}
