// The `rmse` method for the grid formats. It makes far fewer tries than ggml, and still ends with less error,
// since it weighs errors by importance alone, takes the levels as they decode, chooses the codewords last,
// for the scales that will be stored, and then fits the block's scale to them.
#include "group.h"

static float typical_size(const group *g) {
    const float multiplier = inverse(fabsf(signed_absmax(g->n, g->x)));
    float sum = 0, total = 0;
    for (int i = 0; i < g->n; i++) {
        float share = fabsf(g->x[i]) * multiplier;
        for (int power = 1; power < g->f->rmse.emphasis; power *= 2) share *= share;
        sum += g->w[i] * share * fabsf(g->x[i]);
        total += g->w[i] * share;
    }
    return total > 0 ? sum / total : 0;
}

// Chooses the codewords of `count` weights from `first` on, where each value has `shift` added.
static moments try_scale(const group *g, int first, int count, float scale, float shift, int *levels) {
    const pq_grid *grid = pq_grid_of(g->f->grid);
    const float half_step = scale * half_step_of(grid),
                lowest = (grid->level_values[0] + shift) / half_step_of(grid);
    const float multiplier = 0.5f * inverse(half_step);
    moments m = {0, 0};
    for (int at = first; at < first + count; at += g->dimensions) {
        for (int i = at; i < at + g->dimensions; i++)
            levels[i] = (int)nearest(multiplier * g->x[i] - 0.5f * lowest, 0, levels_in(g->dimensions) - 1);
        move_to_grid(g, at, half_step, 2, lowest, levels);
        for (int i = at; i < at + g->dimensions; i++) {
            const float q = grid->level_values[levels[i]] + shift;
            m = (moments){m.xq + g->w[i] * g->x[i] * q, m.qq + g->w[i] * q * q};
        }
    }
    return m;
}

static float group_scale(const group *g) {
    const pq_rmse_search *how = &g->f->rmse;
    const float top = pq_grid_of(g->f->grid)->level_values[levels_in(g->dimensions) - 1];
    float tried = typical_size(g) * (how->first / top), scale = tried, score = 0;
    int levels[MAX_GRID_GROUP];
    for (int k = 0; k < how->tries; k++, tried *= how->ratio)
        improves(try_scale(g, 0, g->n, tried, 0, levels), &score, &scale);
    return scale;
}

// The same as try_scale, with the better of iq1's two shifts.
static moments try_shifts(const group *g, int first, int count, float scale, int *levels, uint16_t *sign) {
    int other_levels[MAX_GRID_GROUP];
    const moments up = try_scale(g, first, count, scale, 1, levels);
    const moments down = try_scale(g, first, count, scale, -1, other_levels);
    *sign = scale * down.qq - 2 * down.xq < scale * up.qq - 2 * up.xq;
    if (*sign) memcpy(levels + first, other_levels + first, count * sizeof *levels);
    return *sign ? down : up;
}

float pq_search_grid_rmse(const pq_grid_format *f, const float *x, const float *importance, int *levels,
                          pq_grid_fields *fields) {
    const int n = f->group, top = top_sub_scale(f), part = f->shift_group ? f->shift_group : n;
    group groups[GRID_BLOCK / 16];
    float scales[GRID_BLOCK / 16], largest = 0;
    for (int g = 0; g < GRID_BLOCK / n; g++) {
        groups[g] = (group){.f = f, .n = n, .dimensions = dimensions_of(f)};
        for (int i = 0; i < n; i++) {
            groups[g].x[i] = x[g * n + i];
            groups[g].w[i] = groups[g].near_w[i] = importance ? importance[g * n + i] : 1;
        }
        if (!f->shift_group) take_signs(&groups[g], fields->signs + g * n / 8);
        scales[g] = group_scale(&groups[g]);
        if (scales[g] > largest) largest = scales[g];
    }
    const float step = largest / (float)(2 * top + 1);
    moments all = {0, 0};
    for (int g = 0; g < GRID_BLOCK / n; g++) {
        const float sub_scale = sub_scale_for(f, scales[g], step), factor = 2 * sub_scale + 1;
        fields->sub_scales[g] = (uint16_t)sub_scale;
        for (int first = 0; first < n; first += part) {
            uint16_t *sign = &fields->signs[(g * n + first) / part];
            const moments m = f->shift_group
                                  ? try_shifts(&groups[g], first, part, step * factor, levels + g * n, sign)
                                  : try_scale(&groups[g], first, part, step * factor, 0, levels + g * n);
            all = (moments){all.xq + m.xq * factor, all.qq + m.qq * factor * factor};
        }
    }
    return (all.qq > 0 ? all.xq / all.qq : step) / f->unit;
}
