// Rounds a group to codewords of a grid, 8 weights at a time, once for each of a few sub-scales.
//
// An octet's weights are rounded together, so they cannot make up for each other. Its search aims at the
// values that would make all 8 of their terms vanish, and prices each coordinate by itself. The exact cost of
// the result then decides between the sub-scales. Every codeword is tried, since ggml's lists of neighbours
// can miss the best.
#pragma once
#include "lanes.h"

typedef struct {
    vf values[OCTET]; // by coordinate, in units of the group's scale
    vf indices[2], signs;
    vf distance;
} gptq_octet;

// A codeword's distance is the sum of its halves', and there are only 81 or 64 different halves.
INLINE void half_distances(const pq_grid *grid, const vf *x, const float *prices, vf *distances) {
    const int levels = levels_in(grid->dimensions);
    distances[0] = f_set(0);
    for (int i = 0, count = 1; i < grid->dimensions / 2; i++, count *= levels)
        for (int level = levels - 1; level >= 0; level--) {
            const vf miss = f_sub(x[i], f_set(grid->level_values[level]));
            const vf term = f_mul(f_mul(miss, miss), f_set(prices[i]));
            for (int k = 0; k < count; k++) distances[level * count + k] = f_add(distances[k], term);
        }
}

// Replaces x by the nearest codeword, and returns its distance.
NOINLINE vf nearest_codeword(const pq_gptq_codewords *c, vf *x, const float *prices, vf *index) {
    enum { CHAINS = 4 }; // of comparisons, which run side by side
    const int n = c->grid->dimensions;
    vf first[MAX_HALF_POINTS], second[MAX_HALF_POINTS], least[CHAINS], where[CHAINS], at = f_set(0);
    half_distances(c->grid, x, prices, first);
    half_distances(c->grid, x + n / 2, prices + n / 2, second);
    EACH(k, CHAINS) least[k] = f_set(INFINITY), where[k] = at;
    for (int i = 0; i < c->grid->size; i += CHAINS, at = f_add(at, f_set(CHAINS))) {
        EACH(k, CHAINS) {
            const vf distance = f_add(first[c->halves[i + k][0]], second[c->halves[i + k][1]]);
            where[k] = f_select(f_less(distance, least[k]), at, where[k]);
            least[k] = f_min(distance, least[k]);
        }
    }
    for (int k = 1; k < CHAINS; k++) {
        where[0] = f_select(f_less(least[k], least[0]), f_add(where[k], f_set((float)k)), where[0]);
        least[0] = f_min(least[k], least[0]);
    }

    float indices[LANES], values[MAX_DIMENSIONS][LANES];
    store_lanes(indices, 0, *index = where[0]);
    for (int r = 0; r < LANES; r++)
        for (int i = 0; i < n; i++) values[i][r] = c->grid->values[(int)indices[r] * n + i];
    for (int i = 0; i < n; i++) x[i] = load_lanes(values[i], 0);
    return least[0];
}

// iq2 and iq3 store magnitudes and signs. Where the signs must be even, the cheapest one is made wrong.
INLINE gptq_octet round_with_signs(const pq_gptq_codewords *c, const vf *x, const float *prices) {
    vf signs[OCTET], parity = f_set(1), cheapest = f_set(0), least = f_set(INFINITY);
    for (int i = 0; i < OCTET; i++) {
        const vf price = f_mul(magnitude_of(x[i]), f_set(prices[i]));
        signs[i] = f_select(f_less(x[i], f_set(0)), f_set(-1), f_set(1));
        parity = f_mul(parity, signs[i]);
        cheapest = f_select(f_less(price, least), f_set((float)i), cheapest);
        least = f_min(price, least);
    }
    gptq_octet octet = {.signs = f_set(0)};
    for (int i = 0; i < OCTET; i++) {
        if (c->format->sign_rule == EVEN_SIGNS)
            signs[i] = f_select(f_equal(cheapest, f_set((float)i)), f_mul(signs[i], parity), signs[i]);
        octet.values[i] = f_mul(x[i], signs[i]);
        octet.signs =
            f_add(octet.signs, f_select(f_less(signs[i], f_set(0)), f_set((float)(1 << i)), f_set(0)));
    }
    for (int n = c->grid->dimensions, i = 0; i < OCTET; i += n)
        nearest_codeword(c, octet.values + i, prices + i, &octet.indices[i / n]);
    for (int i = 0; i < OCTET; i++) octet.values[i] = f_mul(octet.values[i], signs[i]);
    return octet;
}

// iq1 moves all of a codeword up by 1, or down if its sign is 1.
INLINE gptq_octet round_with_shift(const pq_gptq_codewords *c, const vf *x, const float *prices, int sign) {
    const vf shift = f_set(sign ? -1 : 1);
    gptq_octet octet = {.signs = f_set((float)sign)};
    for (int i = 0; i < OCTET; i++) octet.values[i] = f_sub(x[i], shift);
    octet.distance = nearest_codeword(c, octet.values, prices, &octet.indices[0]);
    for (int i = 0; i < OCTET; i++) octet.values[i] = f_add(octet.values[i], shift);
    return octet;
}

// `sign` counts only where the whole group shares one.
INLINE gptq_octet round_octet(const pq_gptq_codewords *c, const vf *x, const float *prices, int sign) {
    if (c->format->sign_rule != SHIFT_SIGNS) return round_with_signs(c, x, prices);
    gptq_octet octet = round_with_shift(c, x, prices, sign);
    if (c->format->shift_group > OCTET) return octet;
    const gptq_octet other = round_with_shift(c, x, prices, !sign);
    const vm is_better = f_less(other.distance, octet.distance);
    for (int i = 0; i < OCTET; i++) octet.values[i] = f_select(is_better, other.values[i], octet.values[i]);
    octet.indices[0] = f_select(is_better, other.indices[0], octet.indices[0]);
    octet.signs = f_select(is_better, other.signs, octet.signs);
    return octet;
}

INLINE void keep_lanes(vm is_better, float *column, int lane, vf value) {
    store_lanes(column, lane, f_select(is_better, value, load_lanes(column, lane)));
}

// One trial. Lanes where it costs less than `least` keep it in `g`.
NOINLINE void try_sub_scale(pq_gptq_group *g, int lane, const vf *weights, const vf *targets,
                            const float *prices, vf sub_scale, int sign, bool is_first, vf *least) {
    pq_gptq_codewords *c = &g->codewords;
    const size_t columns = g->plan->columns;
    const float *factor = g->plan->factor + g->first * (columns + 1);
    const int *order = g->plan->order + g->first;
    const vf scale = f_mul(load_lanes(c->unit, lane), f_add(f_add(sub_scale, sub_scale), f_set(1)));
    const vf per_scale = inverse_or_zero(scale);
    vf errors[MAX_GRID_GROUP], cost = f_set(0);
    gptq_octet octets[MAX_OCTETS];
    for (int start = 0; start < g->size; start += OCTET) {
        vf x[OCTET];
        for (int j = start; j < start + OCTET; j++) {
            const vf ideal = add_shares(targets[j], factor + j * columns, errors, j);
            x[order[j] % OCTET] = f_mul(ideal, per_scale);
            errors[j] = f_sub(weights[j], ideal);
        }
        const gptq_octet *octet = &octets[start / OCTET];
        octets[start / OCTET] = round_octet(c, x, prices + start, sign);
        for (int j = start; j < start + OCTET; j++) {
            const vf value = f_mul(octet->values[order[j] % OCTET], scale);
            const vf miss = f_sub(add_shares(targets[j], factor + j * columns, errors, j), value);
            errors[j] = f_sub(weights[j], value);
            cost = f_add(cost, f_mul(f_mul(miss, miss), f_set(g->plan->costs[g->first + j])));
        }
    }

    const vm is_better = is_first ? f_less(f_set(0), f_set(1)) : f_less(cost, *least);
    *least = f_select(is_better, cost, *least);
    keep_lanes(is_better, c->sub_scale, lane, sub_scale);
    for (int j = 0; j < g->size; j++) keep_lanes(is_better, g->errors[g->first + j], lane, errors[j]);
    for (int o = 0; o < g->size / OCTET; o++) {
        keep_lanes(is_better, c->signs[o], lane, octets[o].signs);
        for (int i = 0; i < 2; i++) keep_lanes(is_better, c->indices[o][i], lane, octets[o].indices[i]);
    }
}

// What an error in each weight alone costs within its octet. They are listed by octet, and then by
// coordinate.
INLINE void find_prices(const pq_gptq_group *g, float *prices) {
    const pq_gptq_plan *plan = g->plan;
    for (size_t j = g->first; j < g->first + g->size; j++) {
        float price = 0;
        for (size_t k = j; k / OCTET == j / OCTET; k++) {
            const float share = plan->factor[k * plan->columns + j];
            price += plan->costs[k] * share * share;
        }
        prices[(j - g->first) / OCTET * OCTET + plan->order[j] % OCTET] = price;
    }
}

// A trial's first number times the targets' root mean square is a scale. Its second is added to the nearest
// sub-scale to that.
NOINLINE void round_to_codewords(pq_gptq_group *g, int lane, const vf *targets) {
    const pq_gptq_codewords *c = &g->codewords;
    const pq_gptq_plan *plan = g->plan;
    vf weights[MAX_GRID_GROUP], squares = f_set(0), least = f_set(INFINITY);
    float prices[MAX_GRID_GROUP];
    find_prices(g, prices);
    for (int j = 0; j < g->size; j++) {
        weights[j] = load_lanes(g->errors[g->first + j], lane);
        squares = f_add(squares, f_mul(targets[j], targets[j]));
    }
    const vf size =
        f_mul(f_sqrt(f_div(squares, f_set((float)g->size))), inverse_or_zero(load_lanes(c->unit, lane)));
    const vf own = load_lanes(c->sub_scale, lane), top = f_set((float)top_sub_scale(c->format));
    for (int k = -1; k < plan->trial_count; k++) { // the block's own comes first
        vf sub_scale = own;
        if (k >= 0) {
            const vf nearest =
                nearest_whole(f_mul(f_sub(f_mul(size, f_set(plan->trials[2 * k])), f_set(1)), f_set(0.5f)));
            sub_scale =
                f_min(f_max(f_add(f_min(nearest, top), f_set(plan->trials[2 * k + 1])), f_set(0)), top);
        }
        for (int sign = 0; sign <= (c->format->shift_group > OCTET); sign++)
            try_sub_scale(g, lane, weights, targets, prices, sub_scale, sign, k < 0 && !sign, &least);
    }
}
