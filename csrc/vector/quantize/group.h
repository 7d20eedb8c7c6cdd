// Steps that the searches share. A group is n weights with one scale. Each lane holds a group of its own, so
// x[i] is weight i of LANES groups. In every search, x are the weights, w say how much each one's error
// counts, and l are the codes less their zero point, as floats.
//
// Each lane rounds every product and sum as the scalar reference does, in the same order, and so ends with
// the same bits. That rules out fused multiply-adds and partial sums.
#pragma once
#include "vector/basics.h"

// The weights whose groups are searched together. More of them hide more latency, until they outgrow L1.
enum { SEARCH_WEIGHTS = 128 };
enum { MIN_GROUP = SLICE / 2, MAX_SEARCH_GROUP = MAX_PLAIN_BLOCK }; // limits.c holds the formats to these

// Scans the four quarters at once, and joins them in order: of +0 and -0, the first wins.
INLINE void range_of(int n, const vf *x, vf *min, vf *max) {
    vf low[4], high[4];
    EACH(quarter, 4) low[quarter] = high[quarter] = x[quarter * (n / 4)];
    ROLLED for (int i = 1; i < n / 4;
                i++){EACH(quarter, 4){low[quarter] = f_min(x[quarter * (n / 4) + i], low[quarter]);
    high[quarter] = f_max(x[quarter * (n / 4) + i], high[quarter]);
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
    if (m_bits(f_equal(f_negate(min), max))) { // rare: it occurs with both signs, so order decides
        const vf magnitude = f_abs(absmax);
        ROLLED for (int i = n - 1; i >= 0; i--) {
            absmax = f_select(f_equal(f_abs(x[i]), magnitude), x[i], absmax);
        }
        absmax = f_add(absmax, f_zero());
    }
    return absmax;
}

INLINE vm is_negligible(vf v) { return f_less(f_abs(v), f_set(NEGLIGIBLE)); }

INLINE vf add_squares(vf sum, int n, const vf *x) {
    for (int i = 0; i < n; i++) sum = f_add(sum, f_mul(x[i], x[i]));
    return sum;
}

// ggml's blend of importance and magnitude. `power` is a mean square of the weights around these.
INLINE void weigh(int n, const vf *x, const float *importance, vf power, vf *w) {
    for (int i = 0; i < n; i++) w[i] = f_mul(f_set(importance[i]), f_sqrt(f_add(power, f_mul(x[i], x[i]))));
}

// The code from 0 to `top` whose value, code - zero_point, is nearest to v.
INLINE vi nearest_code(vf v, int zero_point, int top) {
    const vf clamped = f_clamp(v, f_set((float)-zero_point), f_set((float)(top - zero_point)));
    return i_add(i_round(clamped), i_set(zero_point));
}

// ggml gives code 0 to the weights of a group that it does not search.
INLINE void clear_codes(vm lanes, int n, vi *codes) {
    if (!m_bits(lanes)) return;
    ROLLED for (int i = 0; i < n; i++) codes[i] = i_select(lanes, i_set(0), codes[i]);
}

// The sums of w * x * l and w * l * l. The least-squares scale is xl / ll.
typedef struct {
    vf xl, ll;
} moments;

INLINE moments no_moments(void) { return (moments){f_zero(), f_zero()}; }
INLINE moments moments_of(vf wx, vf w, vf l) { return (moments){f_mul(wx, l), f_mul(f_mul(w, l), l)}; }
INLINE moments add_moments(moments a, moments b) { return (moments){f_add(a.xl, b.xl), f_add(a.ll, b.ll)}; }
INLINE moments select_moments(vm m, moments yes, moments no) {
    return (moments){f_select(m, yes.xl, no.xl), f_select(m, yes.ll, no.ll)};
}
INLINE vf fitted_scale(moments m) { return f_select(f_less(f_zero(), m.ll), f_div(m.xl, m.ll), f_zero()); }
