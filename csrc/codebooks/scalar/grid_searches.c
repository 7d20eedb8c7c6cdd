// ggml's searches for the grid formats. Each float operation is ggml's, in ggml's order, and so are the
// bytes.
#include "group.h"

// The levels of a group's codewords, and whether each was on the grid as it was rounded.
typedef struct {
    int levels[MAX_GRID_GROUP];
    bool was_on_grid[MAX_GRID_GROUP / 4];
} choice;

// ---- iq2 and iq3: quantize_row_iq2_xxs_impl, and its like for iq2_xs, iq2_s, iq3_xxs and iq3_s

static float range_level(float v) { return nearest(v, RANGE_BOTTOM, RANGE_TOP); }

// ggml keeps these levels in unsigned bytes, so that of a weight with the wrong sign wraps round.
static float as_byte(float level) { return (float)((int)level & 255); }

static float range_error(const group *g, float multiplier, bool wraps) {
    float error = 0;
    for (int i = 0; i < g->n; i++) {
        const float level = range_level(multiplier * g->x[i]);
        const float miss = g->x[i] - 1 / multiplier * (wraps ? as_byte(level) : level);
        error += g->w[i] * miss * miss;
    }
    return error;
}

// The scale of a fit to the whole numbers up to RANGE_TOP (make_qp_quants).
static float fit_range(const group *g, float largest) {
    const float *x = g->x, *w = g->w;
    float best = RANGE_TOP / largest, least = range_error(g, best, true), levels[MAX_GRID_GROUP];
    for (int step = -RANGE_STEPS; step <= RANGE_STEPS; step++) {
        const float multiplier = (0.1f * (float)step + RANGE_TOP) / largest;
        const float error = range_error(g, multiplier, false);
        if (step != 0 && error < least) {
            least = error;
            best = multiplier;
        }
    }
    moments m = {0, 0};
    for (int i = 0; i < g->n; i++) {
        const float level = range_level(best * x[i]);
        m = (moments){m.xq + w[i] * x[i] * level, m.qq + w[i] * level * level};
        levels[i] = as_byte(level);
    }
    for (int pass = 0; pass < RANGE_PASSES; pass++) {
        for (int i = 0; i < g->n; i++) {
            const moments rest = {m.xq - w[i] * x[i] * levels[i], m.qq - w[i] * levels[i] * levels[i]};
            const float moved = range_level(x[i] * rest.qq / rest.xq);
            const moments with = {rest.xq + w[i] * x[i] * moved, rest.qq + w[i] * moved * moved};
            if (rest.xq > 0 && rest.qq > 0 && moved != levels[i] &&
                with.xq * with.xq * m.qq > m.xq * m.xq * with.qq) {
                levels[i] = as_byte(moved);
                m = with;
            }
        }
    }
    return m.qq > 0 ? m.xq / m.qq : 0;
}

static void choose_codeword(const group *g, int c, float multiplier, float scale, choice *out) {
    const int n = g->dimensions;
    for (int i = c * n; i < (c + 1) * n; i++)
        out->levels[i] = (int)nearest(0.5f * (multiplier * g->x[i] - 1), 0, levels_in(n) - 1);
    out->was_on_grid[c] = move_to_grid(g, c * n, scale, 2, 1, out->levels);
}

static moments moments_of(const group *g, const int *levels) {
    moments m = {0, 0};
    for (int i = 0; i < g->n; i++) {
        const float q = (float)(2 * levels[i] + 1);
        m = (moments){m.xq + g->w[i] * g->x[i] * q, m.qq + g->w[i] * q * q};
    }
    return m;
}

// Returns the group's scale. A group that is left at zero keeps the levels and signs that it came with.
static float search_scales(group *g, int *levels, uint16_t *signs) {
    const pq_grid_search *how = &g->f->search;
    const int codewords = g->n / g->dimensions;
    const float top = (float)top_value(g->dimensions);
    uint16_t taken[MAX_GRID_GROUP / 8] = {0};
    take_signs(g, taken);
    float smallest, range;
    range_of(g->n, g->x, &smallest, &range);
    if (range < how->negligible) return 0;
    float scale = how->fits_range ? fit_range(g, range) : range / top, score = 0;
    if (how->fits_range) range = scale * 3;
    if (!(range > 0)) return 0;

    choice best = {{0}, {0}}, next;
    for (int c = 0; c < codewords; c++) best.was_on_grid[c] = how->redo == REDO_OFF_GRID;
    for (int step = -how->steps; step <= how->steps; step++) {
        const float quotient = (top + (float)step * how->step) / range;
        const float multiplier = quotient < INFINITY ? quotient : 0;
        for (int c = 0; c < codewords; c++) choose_codeword(g, c, multiplier, 1 / multiplier, &next);
        if (improves(moments_of(g, next.levels), &score, &scale)) best = next;
    }

    bool redoes = how->redo == REDO_ALL;
    for (int c = 0; c < codewords; c++) redoes |= !best.was_on_grid[c];
    if (redoes && scale > 0) {
        for (int c = 0; c < codewords; c++)
            if (how->redo != REDO_OFF_GRID || !best.was_on_grid[c])
                choose_codeword(g, c, inverse(scale), scale, &best);
        const moments m = moments_of(g, best.levels);
        if (m.qq > 0) scale = m.xq / m.qq;
    }
    memcpy(levels, best.levels, g->n * sizeof *levels);
    for (int i = 0; i < g->n / 8; i++) signs[i] = scale < 0 ? taken[i] ^ 255 : taken[i];
    return fabsf(scale);
}

// ---- iq1: quantize_row_iq1_s_impl and quantize_row_iq1_m_impl
//
// In sorted order, the weights before `low` get level 0, and those from `high` on level 2. Every such split
// is tried with every shift, from running sums of w * x and of w.

typedef struct {
    float x[MAX_GRID_GROUP + 1], w[MAX_GRID_GROUP + 1];
} running_sums;

static float shift_of(int sign) { return sign ? -IQ1_SHIFT : IQ1_SHIFT; }

// iq1_s adds up the three levels' shares.
static moments split_by_levels(const running_sums *s, int n, int low, int high, float shift) {
    const float q[3] = {shift - 1, shift, shift + 1};
    return (moments){s->x[low] * q[0] + (s->x[high] - s->x[low]) * q[1] + (s->x[n] - s->x[high]) * q[2],
                     s->w[low] * q[0] * q[0] + (s->w[high] - s->w[low]) * q[1] * q[1] +
                         (s->w[n] - s->w[high]) * q[2] * q[2]};
}

// iq1_m starts with all at the top level, and takes off the two steps down.
static moments split_by_steps(const running_sums *s, int n, int low, int high, float shift) {
    const float top = shift + 1;
    return (moments){s->x[n] * top - (s->x[low] + s->x[high]),
                     s->w[n] * top * top + s->w[low] * (1 - 2 * shift) + s->w[high] * (-1 - 2 * shift)};
}

// `signs` has a bit for each shift group, the first one highest.
static moments split_moments(const group *g, const running_sums *sums, int low, int high, int signs) {
    if (g->f->shift_group == g->n) return split_by_levels(sums, g->n, low, high, shift_of(signs));
    const moments a = split_by_steps(&sums[0], g->n, low, high, shift_of(signs >> 1));
    const moments b = split_by_steps(&sums[1], g->n, low, high, shift_of(signs & 1));
    return (moments){a.xq + b.xq, a.qq + b.qq};
}

static moments add_shifted(moments m, const group *g, const int *levels, const uint16_t *signs,
                           float factor) {
    for (int i = 0; i < g->n; i++) {
        const float q = ((float)(levels[i] - 1) + shift_of(signs[i / g->f->shift_group])) * factor;
        m = (moments){m.xq + g->w[i] * q * g->x[i], m.qq + g->w[i] * q * q};
    }
    return m;
}

static float search_splits(const group *g, int *levels, uint16_t *signs) {
    const int n = g->n, parts = n / g->f->shift_group;
    if (fabsf(signed_absmax(n, g->x)) < g->f->search.negligible) return 0;

    // Equal values keep their order. ggml leaves that to qsort, and glibc's keeps it too.
    int rank[MAX_GRID_GROUP] = {0}, sorted[MAX_GRID_GROUP];
    for (int i = 0; i < n; i++) {
        for (int j = 0; j < n; j++) rank[i] += j < i ? g->x[j] <= g->x[i] : g->x[j] < g->x[i];
        sorted[rank[i]] = i;
    }
    running_sums sums[2] = {{{0}, {0}}, {{0}, {0}}};
    for (int j = 0; j < n; j++) {
        for (int part = 0, i = sorted[j]; part < parts; part++) {
            const float w = i / g->f->shift_group == part ? g->w[i] : 0;
            sums[part].x[j + 1] = sums[part].x[j] + w * g->x[i];
            sums[part].w[j + 1] = sums[part].w[j] + w;
        }
    }

    float score = -FLT_MAX, scale = 0;
    int best_low = -1, best_high = 0, best_signs = 0;
    for (int low = 0; low <= n; low++)
        for (int high = low; high <= n; high++)
            for (int tried = 0; tried < 1 << parts; tried++)
                if (improves(split_moments(g, sums, low, high, tried), &score, &scale))
                    best_low = low, best_high = high, best_signs = tried;
    if (best_low < 0) return 0;

    for (int i = 0; i < n; i++) {
        const int level = (rank[i] >= best_low) + (rank[i] >= best_high);
        levels[i] = scale < 0 ? 2 - level : level;
    }
    for (int part = 0; part < parts; part++)
        signs[part] = (best_signs >> (parts - 1 - part) & 1) ^ (scale < 0);
    scale = fabsf(scale);
    bool all_on_grid = true;
    for (int first = 0; first < n; first += 8)
        all_on_grid &=
            move_to_grid(g, first, scale, 1, shift_of(signs[first / g->f->shift_group]) - 1, levels);
    const moments m = add_shifted((moments){0, 0}, g, levels, signs, 1);
    return !all_on_grid && m.xq > 0 && m.qq > 0 ? m.xq / m.qq : scale;
}

// ---- The block

static group group_at(const pq_grid_format *f, int first, const float *x, const float *importance,
                      float power) {
    group g = {.f = f, .n = f->group, .dimensions = dimensions_of(f)};
    for (int i = 0; i < g.n; i++) {
        const float v = g.x[i] = x[first + i];
        g.w[i] =
            importance ? importance[first + i] * sqrtf(power + v * v) : f->search.power_share * power + v * v;
        g.near_w[i] = f->sign_rule == SHIFT_SIGNS ? g.w[i] : sqrtf(g.w[i]);
    }
    return g;
}

// For iq3_s, ggml forgets to step past a group of zeros, and so stores the rest of that block in the wrong
// place. That is not reproduced.
float pq_search_grid_as_ggml(const pq_grid_format *f, const float *x, const float *importance, int *levels,
                             pq_grid_fields *fields) {
    const float power = f->search.power_factor * sum_of_squares(GRID_BLOCK, x) / GRID_BLOCK;
    const int top = top_sub_scale(f);
    float scales[GRID_BLOCK / 16], largest = 0;
    for (int first = 0; first < GRID_BLOCK; first += f->group) {
        group g = group_at(f, first, x, importance, power);
        uint16_t *signs = fields->signs + first / weights_per_sign_field(f);
        const float scale = scales[first / f->group] = f->sign_rule == SHIFT_SIGNS
                                                           ? search_splits(&g, levels + first, signs)
                                                           : search_scales(&g, levels + first, signs);
        if (scale > largest) largest = scale;
    }
    float scale = largest / (float)(2 * top + 1);
    moments m = {0, 0};
    for (int first = 0; first < GRID_BLOCK; first += f->group) {
        const float sub_scale = sub_scale_for(f, scales[first / f->group], scale);
        fields->sub_scales[first / f->group] = (uint16_t)sub_scale;
        if (!f->search.refits_scale) continue;
        const group g = group_at(f, first, x, importance, power);
        m = add_shifted(m, &g, levels + first, fields->signs + first / f->shift_group, 2 * sub_scale + 1);
    }
    if (largest > 0 && m.qq > 0) scale = m.xq / m.qq;
    return scale * f->search.fudge;
}
