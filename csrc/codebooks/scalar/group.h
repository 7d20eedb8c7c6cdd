// What the searches of the grid formats share.
#pragma once
#include "reference.h"

// One group on its way to being quantized.
typedef struct {
    const pq_grid_format *f;
    int n, dimensions;
    float x[MAX_GRID_GROUP];      // for iq2 and iq3, with the signs taken out
    float w[MAX_GRID_GROUP];      // how much each weight's error counts
    float near_w[MAX_GRID_GROUP]; // the same, when a neighbour is chosen
} group;

typedef struct {
    float xq, qq;
} moments;

INLINE int number_of(int dimensions, const int *levels) {
    int number = 0;
    for (int i = dimensions - 1; i >= 0; i--) number = number * levels_in(dimensions) + levels[i];
    return number;
}

// Moves the point at weight `first` to its neighbour of least error, where level l is scale * (step * l +
// lowest). Returns whether it was on the grid already. (iq2_find_best_neighbour, and its like for iq1 and
// iq3.)
NOINLINE bool move_to_grid(const group *g, int first, float scale, float step, float lowest, int *levels) {
    const pq_neighbours *neighbours = pq_neighbours_of(g->f->grid);
    const int n = g->dimensions, number = number_of(n, levels + first);
    const pq_list list = neighbours->of[ALL_NEIGHBOURS + number];
    pq_point best = neighbours->lists[start_of(list)];
    float least = FLT_MAX;
    for (uint32_t c = 0; c < length_of(list); c++) {
        const pq_point point = neighbours->lists[start_of(list) + c];
        float error = 0;
        for (int i = 0; i < n; i++) {
            const float miss = scale * (step * (float)level_at(n, point, i) + lowest) - g->x[first + i];
            error += g->near_w[first + i] * miss * miss;
        }
        if (error < least) {
            least = error;
            best = point;
        }
    }
    for (int i = 0; i < n; i++) levels[first + i] = level_at(n, best, i);
    return number_of(n, levels + first) == number;
}

// Keeps the try of the highest score, which is the error that its least-squares scale removes.
INLINE bool improves(moments m, float *score, float *scale) {
    if (!(m.qq > 0 && m.xq * m.xq > *score * m.qq)) return false;
    *scale = m.xq / m.qq;
    *score = *scale * m.xq;
    return true;
}

// Where 8 weights must have an even number of signs, the one that matters least gets the wrong sign.
INLINE void take_signs(group *g, uint16_t *signs) {
    for (int first = 0; first < g->n; first += 8, signs++) {
        float *x = g->x + first;
        const float *w = g->w + first;
        int negatives = 0, least = 0;
        for (int i = 0; i < 8; i++) {
            if (w[i] * x[i] * x[i] < w[least] * x[least] * x[least]) least = i;
            negatives += x[i] < 0;
            *signs |= (uint16_t)((x[i] < 0) << i);
            x[i] = fabsf(x[i]);
        }
        if (g->f->sign_rule == EVEN_SIGNS && negatives % 2) {
            x[least] = -x[least];
            *signs ^= (uint16_t)(1 << least);
        }
    }
}

// The sub-scale for a group's scale, where 2 * sub-scale + 1 multiplies `step`.
INLINE float sub_scale_for(const pq_grid_format *f, float scale, float step) {
    return nearest(0.5f * (inverse(step) * scale - 1), 0, top_sub_scale(f));
}

// Each search takes a block of weights, and its importance or NULL. It fills the levels, and the fields'
// sub-scales and signs, all zero until then. It returns the block's scale.
float pq_search_grid_as_ggml(const pq_grid_format *f, const float *x, const float *importance, int *levels,
                             pq_grid_fields *fields);
float pq_search_grid_rmse(const pq_grid_format *f, const float *x, const float *importance, int *levels,
                          pq_grid_fields *fields);
