// The searches that round once and then move one code at a time, which reproduce ggml's make_q3_quants and
// make_qp_quants (ggml-quants.c; MIT licence, the ggml authors). scalar/searches.c is the plain form.
#pragma once
#include "group.h"

// Where one weight's code would go if the scale were fitted to the rest of its group.
typedef struct {
    moments rest;
    vf l;
    vm is_new; // and the fit is one that ggml accepts
} proposal;

INLINE proposal propose(int low, int high, vf x, vf w, vf l, moments sum) {
    const moments own = moments_of(f_mul(w, x), w, l), rest = {f_sub(sum.xl, own.xl), f_sub(sum.ll, own.ll)};
    const vf moved = nearest(f_div(f_mul(x, rest.ll), rest.xl), low, high);
    return (proposal){rest, moved,
                      m_and(f_less(f_zero(), rest.xl), f_less(f_zero(), f_abs(f_sub(moved, l))))};
}

// Moves the code in each lane where that lowers the error. Returns whether any did.
INLINE bool move_code(int low, int high, vf x, vf w, vf *l, moments *sum) {
    const proposal p = propose(low, high, x, w, *l, *sum);
    const moments with = add_moments(p.rest, moments_of(f_mul(w, x), w, p.l));
    const vm has_scale = f_less(f_zero(), low < 0 ? with.ll : p.rest.ll); // as each of ggml's two tests it
    const vm helps = f_less(f_mul(f_mul(sum->xl, sum->xl), with.ll), f_mul(f_mul(with.xl, with.xl), sum->ll));
    const vm moves = m_and(p.is_new, m_and(has_scale, helps));
    *l = f_select(moves, p.l, *l);
    *sum = select_moments(moves, with, *sum);
    return m_bits(moves);
}

// Each move waits for the one before it in its group, so the groups advance together, a weight at a time.
INLINE void round_and_refine(int groups, int n, int low, int high, const vf *multipliers, const vf *x,
                             const vf *w, vi *codes, vf *scales) {
    vf l[MAX_BLOCK];
    moments sums[MAX_GROUPS];
    ROLLED for (int g = 0; g < groups; g++) {
        moments sum = no_moments();
        ROLLED for (int at = g * n; at < (g + 1) * n; at++) {
            l[at] = nearest(f_mul(multipliers[g], x[at]), low, high);
            sum = add_moments(sum, moments_of(f_mul(w[at], x[at]), w[at], l[at]));
        }
        sums[g] = sum;
    }
    // A group is finished once all its weights have been tried since its last move: it would only repeat
    // that. Each of these sets has a bit for each group.
    unsigned moved_from[MAX_SEARCH_GROUP]; // those that moved in the last pass, at weight i or a later one
    ROLLED for (int i = 0; i < n; i++) moved_from[i] = (1u << groups) - 1;
    for (int pass = 0; pass < REFINE_PASSES && moved_from[0]; pass++) {
        unsigned moved_so_far = 0;
        ROLLED for (int i = 0; i < n; i++) {
            // Few proposals are new. Finding them first, with no branch, spares the others half of the work.
            unsigned proposed = 0, moved = 0;
            for (unsigned left = moved_from[i] | moved_so_far; left; left &= left - 1) {
                const size_t g = (unsigned)lowest_bit(left), at = g * n + i;
                const proposal p = propose(low, high, x[at], w[at], l[at], sums[g]);
                proposed |= (unsigned)(m_bits(p.is_new) != 0) << g;
            }
            for (; proposed; proposed &= proposed - 1) {
                const size_t g = (unsigned)lowest_bit(proposed), at = g * n + i;
                moved |= (unsigned)move_code(low, high, x[at], w[at], l + at, sums + g) << g;
            }
            moved_so_far |= moved;
            moved_from[i] = moved;
        }
        ROLLED for (int i = n - 2; i >= 0; i--) moved_from[i] |= moved_from[i + 1];
    }
    ROLLED for (int g = 0; g < groups; g++) scales[g] = fitted_scale(sums[g]);
    for (int at = 0; at < groups * n; at++) codes[at] = i_sub(i_truncate(l[at]), i_set(low));
}

INLINE void clear_group(vm lanes, int n, vi *codes, vf *scale) {
    clear_codes(lanes, n, codes);
    *scale = f_select(lanes, f_zero(), *scale);
}

// make_q3_quants, on all the groups of a superblock: starts with the signed absmax at the lowest code.
NOINLINE void search_by_refining(int zero_point, const vf *x, const vf *w, vi *codes, vf *scales) {
    const int groups = MAX_GROUPS, n = MAX_BLOCK / MAX_GROUPS;
    vf absmax[MAX_GROUPS], multipliers[MAX_GROUPS];
    ROLLED for (int g = 0; g < groups; g++) {
        absmax[g] = signed_absmax(n, x + g * n);
        multipliers[g] = f_div(f_set((float)-zero_point), absmax[g]);
    }
    round_and_refine(groups, n, -zero_point, zero_point - 1, multipliers, x, w, codes, scales);
    ROLLED for (int g = 0; g < groups; g++)
        clear_group(is_negligible(absmax[g]), n, codes + g * n, scales + g);
}

INLINE vf rounding_error(int n, int top, vf multiplier, const vf *x, const vf *w) {
    const vf scale = f_div(f_set(1), multiplier);
    vf error = f_zero();
    ROLLED for (int i = 0; i < n; i++) {
        const vf miss = f_sub(x[i], f_mul(scale, nearest(f_mul(multiplier, x[i]), 0, top)));
        error = f_add(error, f_mul(f_mul(w[i], miss), miss));
    }
    return error;
}

INLINE vf best_multiplier(int n, int top, vf max, const vf *x, const vf *w) {
    vf best = f_div(f_set((float)top), max), least = rounding_error(n, top, best, x, w);
    ROLLED for (int step = -SUB_SCALE_TRIES; step <= SUB_SCALE_TRIES; step++) {
        const vf multiplier = f_div(f_set(0.1f * (float)step + (float)top), max);
        const vf error = rounding_error(n, top, multiplier, x, w);
        best = f_select(f_less(error, least), multiplier, best);
        least = f_min(error, least);
    }
    return best;
}

// make_qp_quants, on two lists at once: a superblock's n scales, and then its n mins.
NOINLINE void search_sub_scales(int n, int top, const vf *x, const vf *w, vi *codes, vf scales[2]) {
    vf min, max[2], multipliers[2];
    ROLLED for (int g = 0; g < 2; g++) {
        range_of(n, x + g * n, &min, max + g);
        multipliers[g] = best_multiplier(n, top, max[g], x + g * n, w + g * n);
    }
    round_and_refine(2, n, 0, top, multipliers, x, w, codes, scales);
    ROLLED for (int g = 0; g < 2; g++)
        clear_group(f_less(max[g], f_set(NEGLIGIBLE)), n, codes + g * n, scales + g);
}
