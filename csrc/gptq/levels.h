// Rounds a group once for each of many scales, feeding errors forward, and keeps the cheapest outcome.
// Which scale suits a group depends on how its weights fall between the levels, and feedback moves them, so
// only a real trial can tell.
#pragma once
#include "lanes.h"

enum { TRIALS_TOGETHER = 4 }; // each column waits for the one before, so one trial would leave the core idle

INLINE vf nearest_storable(const pq_gptq_storable *s, int lane, vf wanted) {
    const vf unit = load_lanes(s->unit, lane), multiple = f_mul(wanted, inverse_or_zero(unit));
    // Veltkamp's split: with c = v * (2^k + 1), c - (c - v) is v rounded to 24 - k bits.
    const vf c = f_mul(multiple, f_set((float)(1 << (24 - s->bits)) + 1));
    const vf whole = nearest_whole(f_sub(c, f_sub(c, multiple)));
    return f_mul(unit, f_min(f_max(whole, f_set(s->low)), f_set(s->high)));
}

// A trial's two numbers are the levels at which the least and the greatest target fall. With no offset, the
// first is the level at which the signed absmax falls.
INLINE void propose(const pq_gptq_group *g, int lane, const float *trial, vf min, vf max, vf *scale,
                    vf *offset) {
    if (g->levels.has_offset) {
        const vf step = f_mul(f_sub(max, min), f_set(1 / (trial[1] - trial[0])));
        *scale = nearest_storable(&g->levels.scales, lane, step);
        *offset = nearest_storable(&g->levels.offsets, lane, f_sub(min, f_mul(step, f_set(trial[0]))));
    } else {
        const vf absmax = f_select(f_less(magnitude_of(max), magnitude_of(min)), min, max);
        const vf step = f_mul(absmax, f_set(1 / trial[0]));
        *scale =
            nearest_storable(&g->levels.scales, lane, g->levels.scales.low < 0 ? step : magnitude_of(step));
        *offset = f_set(0);
    }
}

INLINE void nearest_levels(const pq_gptq_group *g, int count, const vf *steps, vf *levels) {
    if (!g->levels.codebook_size) {
        EACH(k, count)
            levels[k] = f_min(f_max(nearest_whole(steps[k]), f_set(g->levels.low)), f_set(g->levels.high));
        return;
    }
    EACH(k, count) levels[k] = f_set(g->levels.low);
    for (int i = 1; i < g->levels.codebook_size; i++) {
        const vf midpoint = f_set(0.5f * (g->levels.codebook[i - 1] + g->levels.codebook[i])),
                 above = f_set(g->levels.codebook[i]);
        EACH(k, count) levels[k] = f_select(f_less(midpoint, steps[k]), above, levels[k]);
    }
}

// Gives each trial's cost. If `is_final`, the one trial's levels and errors are stored.
INLINE void run_trials(pq_gptq_group *g, int lane, const vf *targets, const vf *scale, const vf *offset,
                       bool is_final, vf *cost) {
    const int count = is_final ? 1 : TRIALS_TOGETHER;
    vf errors[GPTQ_MAX_GROUP][TRIALS_TOGETHER], per_scale[TRIALS_TOGETHER];
    EACH(k, count) per_scale[k] = inverse_or_zero(scale[k]), cost[k] = f_set(0);
    for (int j = 0; j < g->size; j++) {
        const size_t column = g->first + j;
        const float *shares = g->plan->factor + column * g->plan->columns + g->first;
        const vf weight = load_lanes(g->errors[column], lane), price = f_set(g->plan->costs[column]);
        vf moved[TRIALS_TOGETHER], steps[TRIALS_TOGETHER], levels[TRIALS_TOGETHER];
        EACH(k, count) moved[k] = f_sub(targets[j], offset[k]);
        for (int i = 0; i < j; i++)
            EACH(k, count) moved[k] = f_add(moved[k], f_mul(errors[i][k], f_set(shares[i])));
        EACH(k, count) steps[k] = f_mul(moved[k], per_scale[k]);
        nearest_levels(g, count, steps, levels);
        EACH(k, count) {
            const vf value = f_mul(levels[k], scale[k]), miss = f_sub(moved[k], value);
            errors[j][k] = f_sub(f_sub(weight, offset[k]), value);
            cost[k] = f_add(cost[k], f_mul(f_mul(miss, miss), price));
        }
        if (is_final) {
            store_lanes(g->levels.chosen[j], lane, levels[0]);
            store_lanes(g->errors[column], lane, errors[j][0]);
        }
    }
}

INLINE void round_to_levels(pq_gptq_group *g, int lane, const vf *targets) {
    vf min = f_set(INFINITY), max = f_set(-INFINITY);
    for (int j = 0; j < g->size; j++) min = f_min(min, targets[j]), max = f_max(max, targets[j]);
    if (g->levels.offsets.low == 0) min = f_min(min, f_set(0)); // K-quants store mins, which only go down

    vf best_scale = load_lanes(g->levels.scale, lane), best_offset = load_lanes(g->levels.offset, lane);
    vf least = f_set(INFINITY), scale[TRIALS_TOGETHER], offset[TRIALS_TOGETHER], cost[TRIALS_TOGETHER];
    for (int first = 0; first < g->plan->trial_count; first += TRIALS_TOGETHER) {
        EACH(k, TRIALS_TOGETHER)
            propose(g, lane, g->plan->trials + 2 * (first + k), min, max, &scale[k], &offset[k]);
        if (first == 0) scale[0] = best_scale, offset[0] = best_offset; // trial 0 is the block's own
        run_trials(g, lane, targets, scale, offset, false, cost);
        EACH(k, TRIALS_TOGETHER) {
            const vm is_better = f_less(cost[k], least);
            least = f_select(is_better, cost[k], least);
            best_scale = f_select(is_better, scale[k], best_scale);
            best_offset = f_select(is_better, offset[k], best_offset);
        }
    }
    run_trials(g, lane, targets, &best_scale, &best_offset, true, cost);
    store_lanes(g->levels.scale, lane, best_scale);
    store_lanes(g->levels.offset, lane, best_offset);
}
