// The search of iq1: ggml's quantize_row_iq1_s_impl and quantize_row_iq1_m_impl.
#pragma once
#include "group.h"

// Running sums of w * x and of w in sorted order, for each shift group.
typedef struct {
    vf x[MAX_GRID_GROUP + 1], w[MAX_GRID_GROUP + 1];
} running_sums;

// Each weight's place in sorted order, where equal values keep their order. Counting needs no branch.
INLINE void rank_weights(int n, const vf *x, vf *ranks) {
    ROLLED for (int i = 0; i < n; i += 4) {
        vf four[4];
        EACH(k, 4) four[k] = f_zero();
        ROLLED for (int j = 0; j < i; j++) EACH(k, 4) four[k] =
            f_add_where(f_at_most(x[j], x[i + k]), four[k], f_set(1));
        EACH(j, 4)
            EACH(k, 4) {
                const vm before = j < k ? f_at_most(x[i + j], x[i + k]) : f_less(x[i + j], x[i + k]);
                if (j != k) four[k] = f_add_where(before, four[k], f_set(1));
            }
        ROLLED for (int j = i + 4; j < n; j++) EACH(k, 4) four[k] =
            f_add_where(f_less(x[j], x[i + k]), four[k], f_set(1));
        EACH(k, 4) ranks[i + k] = four[k];
    }
}

INLINE void sum_in_order(int n, int first, int count, const grid_group *g, const vf *ranks,
                         running_sums *out) {
    _Alignas(64) float wx[MAX_GRID_GROUP][LANES], w[MAX_GRID_GROUP][LANES];
    ROLLED for (int j = 0; j < n; j++) f_store(wx[j], f_zero()), f_store(w[j], f_zero());
    ROLLED for (int i = first; i < first + count; i++) {
        struct {
            uint32_t ranks[LANES];
            float wx[LANES], w[LANES];
        } lanes, *stored = &lanes;
        i_store(lanes.ranks, i_truncate(ranks[i]));
        f_store(lanes.wx, f_mul(g->w[i], g->x[i]));
        f_store(lanes.w, g->w[i]);
        OPAQUE(stored, "r"); // or gcc takes the vectors apart in registers, which is slower than reloading
        EACH(r, LANES) {
            wx[stored->ranks[r]][r] = stored->wx[r];
            w[stored->ranks[r]][r] = stored->w[r];
        }
    }
    vf x_sum = out->x[0] = f_zero(), w_sum = out->w[0] = f_zero();
    ROLLED for (int j = 0; j < n; j++) {
        out->x[j + 1] = x_sum = f_add(x_sum, f_load(wx[j]));
        out->w[j + 1] = w_sum = f_add(w_sum, f_load(w[j]));
    }
}

INLINE vf times_square(vf v, float q) { return f_mul(f_mul(v, f_set(q)), f_set(q)); }

// The sums of one split, for each choice of signs. `parts` is the number of shift groups: 1 for iq1_s, 2 for
// iq1_m.
INLINE void split_sums(int parts, const running_sums *sums, int low, int high, fit_sums out[4]) {
    const int n = MAX_GRID_GROUP / parts;
    fit_sums each[2][2];
    EACH(part, parts)
        EACH(sign, 2) {
            const vf *x = sums[part].x, *w = sums[part].w;
            const float shift = sign ? -IQ1_SHIFT : IQ1_SHIFT;
            fit_sums *s = &each[part][sign];
            if (parts == 1) {
                const vf middle = f_mul(f_sub(x[high], x[low]), f_set(IQ1_SHIFT)),
                         bottom = f_mul(x[low], f_set(shift - 1));
                s->xq = f_add(sign ? f_sub(bottom, middle) : f_add(bottom, middle),
                              f_mul(f_sub(x[n], x[high]), f_set(shift + 1)));
                s->qq = f_add(
                    f_add(times_square(w[low], shift - 1), times_square(f_sub(w[high], w[low]), IQ1_SHIFT)),
                    times_square(f_sub(w[n], w[high]), shift + 1));
            } else {
                s->xq = f_sub(f_mul(x[n], f_set(shift + 1)), f_add(x[low], x[high]));
                s->qq = f_add(f_add(times_square(w[n], shift + 1), f_mul(w[low], f_set(1 - 2 * shift))),
                              f_mul(w[high], f_set(-1 - 2 * shift)));
            }
        }
    EACH(signs, 1 << parts) {
        const fit_sums a = each[0][signs >> (parts - 1)], b = each[parts - 1][signs & 1];
        out[signs] = parts == 1 ? a : (fit_sums){f_add(a.xq, b.xq), f_add(a.qq, b.qq)};
    }
}

// A score to start from that most splits do not max_code, but that changes nothing. It is 0.2% below that of
// a real split. There are too few splits to cross that gap in steps of a rounding error, so one of them
// clearly beats all before it, and from that one on the search goes as ggml's does. That needs products of
// full precision.
INLINE vf starting_score(int parts, const running_sums *sums) {
    const int n = MAX_GRID_GROUP / parts;
    vf score = f_zero();
    ROLLED for (int low = n / 8; low <= 7 * n / 16; low++) {
        ROLLED for (int high = 9 * n / 16; high <= 7 * n / 8; high++) {
            fit_sums s[4];
            split_sums(parts, sums, low, high, s);
            EACH(signs, 1 << parts) score = f_max(f_div(f_mul(s[signs].xq, s[signs].xq), s[signs].qq), score);
        }
    }
    const vf size = f_mul(score, parts == 1 ? sums[0].w[n] : f_add(sums[0].w[n], sums[1].w[n]));
    const vm is_usual =
        m_and(f_less(f_set(1e-30f), f_min(score, size)), f_less(f_max(score, size), f_set(1e30f)));
    return f_select(is_usual, f_mul(score, f_set(0.998f)), f_set(-FLT_MAX));
}

enum { NO_SPLIT = 1 << 24 };

// Returns low << 16 | high << 8 | signs, or NO_SPLIT.
INLINE vi best_split(int parts, const running_sums *sums, vf *scale) {
    const int n = MAX_GRID_GROUP / parts;
    best_fit best = {starting_score(parts, sums), f_zero()};
    vi split = i_set(NO_SPLIT);
    ROLLED for (int low = 0; low <= n; low++) {
        ROLLED for (int high = low; high <= n; high++) {
            fit_sums s[4];
            split_sums(parts, sums, low, high, s);
            vm any = beats(s[0], best);
            EACH(k, (1 << parts) - 1) any = m_or(any, beats(s[k + 1], best));
            if (!m_bits(any)) continue;
            EACH(signs, 1 << parts)
                split = i_select(improves(s[signs], &best), i_set(low << 16 | high << 8 | signs), split);
        }
    }
    *scale = best.scale;
    return split;
}

// The shift of the codeword at weight `first` of a group.
INLINE vf shift_at(const grid_group *g, int first) {
    return f_from_bits(i_or(f_bits(f_set(IQ1_SHIFT)), i_left(g->signs[first / g->f->shift_group], 31)));
}

NOINLINE fit_sums add_shifted(fit_sums s, const grid_group *g, vf factor) {
    ROLLED for (int first = 0; first < g->f->group; first += 8) {
        const vf shift = shift_at(g, first);
        EACH(i, 8) {
            const vf q = f_mul(f_add(value_at(8, g->codewords[first / 8], i, 1, -1), shift), factor);
            const vf wq = f_mul(g->w[first + i], q);
            s = (fit_sums){f_add(s.xq, f_mul(wq, g->x[first + i])), f_add(s.qq, f_mul(wq, q))};
        }
    }
    return s;
}

INLINE vf byte_at(vi v, int byte) { return f_from_int(i_and(i_right(v, 8 * byte), i_set(255))); }

// Returns the group's scale.
NOINLINE vf search_splits(const grid_group *g) {
    const int n = g->f->group, parts = n / g->f->shift_group;
    vf ranks[MAX_GRID_GROUP], largest = f_zero(), scale;
    running_sums sums[2];
    ROLLED for (int i = 0; i < n; i++) largest = f_max(f_abs(g->x[i]), largest);
    rank_weights(n, g->x, ranks);
    ROLLED for (int part = 0; part < parts; part++)
        sum_in_order(n, part * g->f->shift_group, g->f->shift_group, g, ranks, &sums[part]);
    const vi split = parts == 1 ? best_split(1, sums, &scale) : best_split(2, sums, &scale);
    const vm kept =
        m_and(f_at_most(f_set(g->f->search.negligible), largest), f_equal(byte_at(split, 3), f_zero()));

    const vm mirrored = f_less(scale, f_zero());
    const vi signs = i_select(mirrored, i_xor(split, i_set(3)), split);
    ROLLED for (int part = 0; part < parts; part++) g->signs[part] =
        i_and(i_right_by(signs, parts - 1 - part), i_set(1));
    scale = f_abs(scale);

    // To find_nearest, level l is half the scale times 2 * l + lowest.
    const vf low = byte_at(split, 2), high = byte_at(split, 1), half = f_mul(scale, f_set(0.5f));
    const vf multiplier = f_div(f_set(1), scale);
    vm any_off_grid = no_lanes();
    ROLLED for (int first = 0; first < n; first += 8) {
        const vf lowest = f_sub(shift_at(g, first), f_set(1));
        vf levels[8], exact[8];
        EACH(i, 8) {
            const vf rank = ranks[first + i],
                     above_low = f_add_where(f_at_most(low, rank), f_zero(), f_set(1));
            const vf level = f_add_where(f_at_most(high, rank), above_low, f_set(1));
            levels[i] = f_select(mirrored, f_sub(f_set(2), level), level);
            exact[i] = f_clamp(f_sub(f_mul(multiplier, g->x[first + i]), lowest), f_zero(), f_set(2));
        }
        const vi entry = i_select(kept, entry_for(8, levels, exact), i_set(0));
        const vf doubled = f_add(lowest, lowest);
        const nearest_job job = {g->x + first, g->w + first, 1, &half, &doubled, &entry};
        find_nearest(g->f, &job, &g->codewords[first / 8]);
        any_off_grid = m_or(any_off_grid, is_off_grid(entry, numbers_of(g->f, g->codewords[first / 8])));
    }
    const fit_sums s = add_shifted(no_sums(), g, f_set(1));
    const vm refits = m_and(any_off_grid, m_and(is_positive(s.xq), is_positive(s.qq)));
    return keep_only(g, kept, f_select(refits, f_div(s.xq, s.qq), scale));
}
