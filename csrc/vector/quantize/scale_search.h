// The searches for a scale with no offset, which reproduce ggml's make_qx_quants and the search in its
// quantize_row_iq4_nl_impl (ggml-quants.c; MIT licence, the ggml authors).
// scalar/searches.c is the plain form.
#pragma once
#include "group.h"

// A try rounds x * multiplier to codes, and fits a scale to them. That lowers the squared error by `gain`.
typedef struct {
    vf multiplier, scale, gain;
} scale_try;

INLINE scale_try first_try(vf multiplier, moments m) {
    const vf scale = fitted_scale(m);
    return (scale_try){multiplier, scale, f_mul(scale, m.xl)};
}

INLINE scale_try better_try(scale_try best, vf multiplier, moments m) {
    const vm better = m_and(f_less(f_zero(), m.ll), f_less(f_mul(best.gain, m.ll), f_mul(m.xl, m.xl)));
    const vf scale = f_div(m.xl, m.ll);
    return (scale_try){f_select(better, multiplier, best.multiplier), f_select(better, scale, best.scale),
                       f_select(better, f_mul(scale, m.xl), best.gain)};
}

// The tries share their loads and hide each other's latency. Three fit in 16 registers.
enum { TRIES_AT_ONCE = 3 };
_Static_assert(2 * SCALE_TRIES % TRIES_AT_ONCE == 0, "the tries after the first come in whole sets");

// A weight without its sign. Rounding is symmetric, and x * l has the multiplier's sign throughout a group,
// so the moments come out the same, with a clamp at one end only.
typedef struct {
    vf magnitude, limit; // of x, and the largest that its l may have
    vf wx;               // w * magnitude, with the multiplier's sign
} unsigned_weight;

INLINE moments unsigned_moments(unsigned_weight u, vf w, vf multiplier) {
    // Floats that are not negative sort as their bits do, and more pipes can compare integers.
    const vi clamped = i_min(f_bits(f_mul(multiplier, u.magnitude)), f_bits(u.limit));
    return moments_of(u.wx, w, f_round(f_from_bits(clamped)));
}

// make_qx_quants: maps the signed absmax to several places near the lowest code.
NOINLINE vf search_scale(int n, int zero_point, const vf *x, const vf *w, vi *codes) {
    const vf absmax = signed_absmax(n, x), largest = f_abs(absmax), lowest = f_set((float)zero_point);
    const vi sign = i_and(f_bits(f_negate(absmax)), i_set(0x80000000));
    unsigned_weight u[MAX_SEARCH_GROUP];
    const vf first = f_div(lowest, largest);
    moments sum = no_moments();
    ROLLED for (int i = 0; i < n; i++) {
        const vm is_below_zero = f_less(f_from_bits(i_xor(f_bits(x[i]), sign)), f_zero());
        u[i].magnitude = f_abs(x[i]);
        u[i].limit = f_select(is_below_zero, lowest, f_set((float)(zero_point - 1)));
        u[i].wx = f_from_bits(i_xor(f_bits(f_mul(w[i], u[i].magnitude)), sign));
        sum = add_moments(sum, unsigned_moments(u[i], w[i], first));
    }
    scale_try best = first_try(first, sum);

    ROLLED for (int done = 0; done < 2 * SCALE_TRIES; done += TRIES_AT_ONCE) {
        vf multiplier[TRIES_AT_ONCE];
        moments m[TRIES_AT_ONCE];
        EACH(k, TRIES_AT_ONCE) {
            const int step = done + k - SCALE_TRIES + (done + k >= SCALE_TRIES); // step 0 was the first try
            multiplier[k] = f_div(f_set((float)zero_point + 0.1f * (float)step), largest);
            m[k] = no_moments();
        }
        ROLLED for (int i = 0; i < n; i++) {
            EACH(k, TRIES_AT_ONCE) m[k] = add_moments(m[k], unsigned_moments(u[i], w[i], multiplier[k]));
        }
        EACH(k, TRIES_AT_ONCE) best = better_try(best, multiplier[k], m[k]);
    }

    const vf multiplier = f_from_bits(i_xor(f_bits(best.multiplier), sign));
    ROLLED for (int i = 0; i < n; i++) {
        codes[i] = nearest_code(f_mul(multiplier, x[i]), zero_point, 2 * zero_point - 1);
    }
    clear_codes(is_negligible(absmax), n, codes);
    return f_select(is_negligible(absmax), f_zero(), best.scale);
}

// The entry of iq4's codebook that is nearest to v, or its index. A tie goes up.
INLINE vf nearest_in_codebook(vf v, bool as_index) {
    vf sums[2] = {f_set(as_index ? 0 : iq4_codebook[0]), f_zero()};
    EACH(i, 15) {
        const vm is_past = f_at_most(f_set(0.5f * (float)(iq4_codebook[i] + iq4_codebook[i + 1])), v);
        const vf step = f_set(as_index ? 1 : iq4_codebook[i + 1] - iq4_codebook[i]);
        sums[i % 2] = f_add_where(is_past, sums[i % 2], step);
    }
    return f_add(sums[0], sums[1]);
}

INLINE moments codebook_moments(vf x, vf w, vf entry) {
    const vf weighted = f_mul(w, entry);
    return (moments){f_mul(weighted, x), f_mul(weighted, entry)};
}

INLINE vf codebook_multiplier(int step, vf absmax) {
    return f_div(f_set((float)(step + iq4_codebook[0])), absmax);
}

// After the first try, the multipliers go steadily from 134 to 120 over the absmax. Each midpoint of the
// codebook is at least 1.23 times the one before it, counting from zero, so a weight crosses one at most.
// Its share of the moments is therefore one of two, which are worked out once.
typedef struct {
    vf midpoint;
    moments below, above;
} codebook_choice;
_Static_assert((127 + CODEBOOK_TRIES) * 100 < (127 - CODEBOOK_TRIES) * 123, "a weight has two choices");

// quantize_row_iq4_nl_impl: maps the signed absmax past the highest entry, then to places near the lowest.
NOINLINE vf search_codebook(int n, const vf *x, const vf *w) {
    const vf absmax = signed_absmax(n, x);
    const vf first = f_div(f_set(1), f_div(f_negate(absmax), f_set(iq4_codebook[0])));
    const vf from = codebook_multiplier(-CODEBOOK_TRIES, absmax),
             to = codebook_multiplier(CODEBOOK_TRIES, absmax);
    codebook_choice choices[MAX_SEARCH_GROUP];
    moments sum = no_moments();
    ROLLED for (int i = 0; i < n; i++) {
        sum = add_moments(sum, codebook_moments(x[i], w[i], nearest_in_codebook(f_mul(first, x[i]), false)));
        const vf a = nearest_in_codebook(f_mul(from, x[i]), false),
                 b = nearest_in_codebook(f_mul(to, x[i]), false);
        choices[i] =
            (codebook_choice){f_mul(f_set(0.5f), f_add(a, b)), codebook_moments(x[i], w[i], f_min(a, b)),
                              codebook_moments(x[i], w[i], f_max(a, b))};
    }
    scale_try best = first_try(first, sum);

    _Static_assert((2 * CODEBOOK_TRIES + 1) % TRIES_AT_ONCE == 0,
                   "the tries after the first come in whole sets");
    ROLLED for (int step = -CODEBOOK_TRIES; step <= CODEBOOK_TRIES; step += TRIES_AT_ONCE) {
        vf multiplier[TRIES_AT_ONCE];
        moments m[TRIES_AT_ONCE];
        EACH(k, TRIES_AT_ONCE) {
            multiplier[k] = codebook_multiplier(step + k, absmax);
            m[k] = no_moments();
        }
        ROLLED for (int i = 0; i < n; i++) {
            EACH(k, TRIES_AT_ONCE) {
                const vm is_above = f_at_most(choices[i].midpoint, f_mul(multiplier[k], x[i]));
                m[k] = add_moments(m[k], select_moments(is_above, choices[i].above, choices[i].below));
            }
        }
        EACH(k, TRIES_AT_ONCE) best = better_try(best, multiplier[k], m[k]);
    }
    return f_select(is_negligible(absmax), f_zero(), best.scale);
}
