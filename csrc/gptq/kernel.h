// GPTQ's kernel, one row to a lane. No multiply-add is fused, so that every ISA gives the same bytes.
#pragma once
#include "codewords.h"
#include "levels.h"

// A column's target is its weight, plus its share of the errors of all earlier groups.
INLINE void find_targets(const pq_gptq_group *g, int lane, vf *targets) {
    enum { TOGETHER = 8 }; // columns that share each load of the errors
    const size_t columns = g->plan->columns;
    for (int j = 0; j < g->size; j += TOGETHER) {
        const float *shares = g->plan->factor + (g->first + j) * columns;
        vf sums[TOGETHER];
        EACH(k, TOGETHER) sums[k] = f_set(0);
        for (size_t i = 0; i < g->first; i++) {
            const vf error = load_lanes(g->errors[i], lane);
            EACH(k, TOGETHER) sums[k] = f_add(sums[k], f_mul(error, f_set(shares[k * columns + i])));
        }
        EACH(k, TOGETHER) targets[j + k] = f_add(load_lanes(g->errors[g->first + j + k], lane), sums[k]);
    }
}

NOINLINE void gptq_round_group(pq_gptq_group *g) {
    for (int lane = 0; lane < GPTQ_ROWS; lane += LANES) {
        vf targets[GPTQ_MAX_GROUP];
        find_targets(g, lane, targets);
        if (g->codewords.format)
            round_to_codewords(g, lane, targets);
        else
            round_to_levels(g, lane, targets);
    }
}
