// The methods rmse, mad and weighted: try many scales, each as float16 stores it, and keep the best.
#include "reference.h"

#include <stdlib.h>

float pq_block_error(const pq_layout *f, const pq_fields *block, const float *x, const float *w,
                     bool absolute) {
    const float scale = pq_from_half(block->scale), offset = pq_from_half(block->offset);
    float error = 0;
    for (int i = 0; i < f->size; i++) {
        const float miss = scale * (float)(block->codes[i] - f->codes.zero_point) + offset - x[i];
        error += w[i] * (absolute ? fabsf(miss) : miss * miss);
    }
    return error;
}

typedef struct {
    const pq_layout *f;
    const float *x, *w;
    bool absolute;
    float least_error;
    pq_fields *best;
} error_search;

// The value of the code that is nearest to weight i.
static float nearest_value(const error_search *s, float scale, float offset, int i) {
    const int zero_point = s->f->codes.zero_point;
    return nearest((s->x[i] - offset) * inverse(scale), -zero_point, top_of(s->f->codes) - zero_point);
}

// Fills in the block for this line, and returns its error.
static float round_block(const error_search *s, float scale, float offset, pq_fields *block) {
    *block = (pq_fields){.scale = pq_to_half(scale), .offset = pq_to_half(offset)};
    scale = as_stored(scale);
    offset = as_stored(offset);
    for (int i = 0; i < s->f->size; i++)
        block->codes[i] = (uint8_t)((int)nearest_value(s, scale, offset, i) + s->f->codes.zero_point);
    return pq_block_error(s->f, block, s->x, s->w, s->absolute);
}

// A first try that overflows must stand, so that the block is refused.
static void start_with(error_search *s, float scale, float offset) {
    const float error = round_block(s, scale, offset, s->best);
    s->least_error = error < INFINITY ? error : 0;
}

static void try_line(error_search *s, float scale, float offset) {
    pq_fields block;
    const float error = round_block(s, scale, offset, &block);
    if (error < s->least_error) {
        s->least_error = error;
        *s->best = block;
    }
}

// Tries the least-squares line through the codes that this line gives. For absolute error, tries this one.
static void try_refitted(error_search *s, float scale, float offset) {
    if (!s->absolute) {
        float sum_w = 0, sum_x = 0, sum_l = 0, sum_ll = 0, sum_xl = 0;
        for (int i = 0; i < s->f->size; i++) {
            const float l = nearest_value(s, scale, offset, i), wl = s->w[i] * l;
            sum_w += s->w[i];
            sum_x += s->w[i] * s->x[i];
            sum_l += wl;
            sum_ll += wl * l;
            sum_xl += wl * s->x[i];
        }
        if (has_offset(s->f)) {
            scale = (sum_w * sum_xl - sum_x * sum_l) / (sum_w * sum_ll - sum_l * sum_l);
            offset = (sum_x - scale * sum_l) / sum_w;
        } else {
            scale = sum_xl / sum_ll;
        }
    }
    try_line(s, scale, offset);
}

// Whether the weights all lie near the line, at whole multiples of its scale.
static bool lies_on(const error_search *s, float scale, float offset) {
    for (int i = 0; i < s->f->size; i++) {
        const float multiple = (s->x[i] - offset) * inverse(scale);
        if (!(fabsf(multiple - rintf(multiple)) <= FIT_MULTIPLE_TOLERANCE)) return false;
    }
    return true;
}

// Weights that were quantized before are multiples of one scale, but may not use the end codes. This tries
// each count of steps, up to `most`, that `range` could be. With an offset, `origin` may have any code too.
static void try_multiples(error_search *s, float range, float origin, int most) {
    for (int steps = 1; steps <= most && s->least_error > 0; steps++) {
        const float scale = range / (float)steps;
        if (!lies_on(s, scale, origin)) continue;
        const int spare_codes = has_offset(s->f) ? most - steps : 0;
        for (int code = 0; code <= spare_codes; code++)
            try_line(s, scale, origin - as_stored(scale) * (float)code);
        try_refitted(s, scale, origin);
    }
}

void pq_choose_least_error(const pq_layout *f, bool absolute, const float *x, const float *w,
                           pq_fields *out) {
    error_search s = {f, x, w, absolute, 0, out};
    float range, origin = 0;
    if (has_offset(f)) {
        const float top = (float)top_of(f->codes);
        float max;
        range_of(f->size, x, &origin, &max);
        range = max - origin;
        start_with(&s, range / top, origin);
        for (int low = 0; low < FIT_INSETS; low++) {
            for (int high = 0; high < FIT_INSETS; high++) {
                const float scale = range / (top + fit_inset(low) + fit_inset(high));
                try_refitted(&s, scale, origin + scale * fit_inset(low));
            }
        }
    } else {
        const float absmax = signed_absmax(f->size, x);
        range = far_end(f) < 0 ? -absmax : absmax;
        start_with(&s, absmax / (float)far_end(f), 0);
        try_line(&s, fabsf(absmax) / (float)abs(near_end(f)), 0);
        for (int step = 0; step < FIT_STEPS; step++) {
            try_refitted(&s, absmax / fit_divisor(far_end(f), step), 0);
            try_refitted(&s, absmax / fit_divisor(near_end(f), step), 0);
        }
    }
    const float scale = pq_from_half(out->scale), offset = pq_from_half(out->offset);
    for (int step = -FIT_NUDGES; step <= FIT_NUDGES; step++)
        try_refitted(&s, scale * fit_nudge(far_end(f), step), offset);
    try_multiples(&s, range, origin, abs(far_end(f)));
}
