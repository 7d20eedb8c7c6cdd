// How a block with one scale chooses it: ggml's rules and the other methods.
#include "codebooks/scalar/reference.h"

#include <stdlib.h>

static void full_range(const pq_layout *f, float divisor, const float *x, pq_fields *out) {
    const float scale = signed_absmax(f->size, x) / (far_end(f) < 0 ? -divisor : divisor);
    out->scale = pq_to_half(scale);
    for (int i = 0; i < f->size; i++)
        out->codes[i] = (uint8_t)clamp(x[i] * inverse(scale) + ((float)f->codes.zero_point + 0.5f), 0,
                                       (float)top_of(f->codes));
}

static void symmetric(const pq_layout *f, const float *x, pq_fields *out) {
    const float scale = fabsf(signed_absmax(f->size, x)) / (float)abs(near_end(f));
    out->scale = pq_to_half(scale);
    for (int i = 0; i < f->size; i++)
        out->codes[i] = (uint8_t)((int)roundf(x[i] * inverse(scale)) + f->codes.zero_point);
}

static void min_max(const pq_layout *f, const float *x, pq_fields *out) {
    float min, max;
    range_of(f->size, x, &min, &max);
    const float top = (float)top_of(f->codes), scale = (max - min) / top;
    out->scale = pq_to_half(scale);
    out->offset = pq_to_half(min);
    for (int i = 0; i < f->size; i++)
        out->codes[i] = (uint8_t)clamp((x[i] - min) * inverse(scale) + 0.5f, 0, top);
}

// mxfp4. ggml takes the floor of a rounded log2f, which is one higher for the last few floats below a power
// of two. Near there log2(mantissa) is (mantissa - 1) / ln 2, so a float sum rounds the same way.
static void by_exponent(const pq_layout *f, const float *x, pq_fields *out) {
    const float largest = fabsf(signed_absmax(f->size, x));
    int power;
    const float mantissa = frexpf(largest, &power);
    const int log2_floor = (float)power + (mantissa - 1) * 1.442695f >= (float)power ? power : power - 1;
    out->scale = (uint16_t)(largest > 0 && log2_floor > -125 ? log2_floor - 2 + 127 : 0);
    for (int i = 0; i < f->size; i++) {
        const float size = ldexpf(fabsf(x[i]), 128 - out->scale);
        int code = 0;
        while (code < 7 && size > 0.5f * (float)(f->codebook[code] + f->codebook[code + 1])) code++;
        out->codes[i] = (uint8_t)(x[i] < 0 && code ? code + 8 : code);
    }
}

static void by_importance(const pq_layout *f, const float *x, const float *importance, float row_power,
                          pq_fields *out) {
    float w[MAX_BLOCK], offset = 0;
    weigh(f->size, x, importance, row_power, w);
    out->scale = pq_to_half(has_offset(f)
                                ? pq_search_scale_and_min(f->size, top_of(f->codes), range_search_of(f, true),
                                                          x, w, out->codes, &offset)
                                : pq_search_scale(f->size, f->codes.zero_point, x, w, out->codes));
    out->offset = pq_to_half(offset);
}

static float error_of(const pq_layout *f, const pq_fields *block, const float *x, const float *w,
                      bool absolute) {
    const float scale = pq_from_half(block->scale), offset = pq_from_half(block->offset);
    float error = 0;
    for (int i = 0; i < f->size; i++) {
        const float miss = scale * (float)(block->codes[i] - f->codes.zero_point) + offset - x[i];
        error += w[i] * (absolute ? fabsf(miss) : miss * miss);
    }
    return error;
}

// tie_break and best_of_two. A tie in the error goes to ggml's rule for the format.
static void one_of_two(const pq_layout *f, const pq_rule *rule, const float *x, const float *w,
                       pq_fields *out) {
    pq_fields full = {0}, even = {0};
    full_range(f, (float)abs(far_end(f)), x, &full);
    symmetric(f, x, &even);
    bool take_even;
    if (rule->method == PQ_TIE_BREAK) {
        float min, max;
        range_of(f->size, x, &min, &max);
        take_even = fabsf(max + min) < (max - min) / rule->parameter;
    } else {
        const float full_error = error_of(f, &full, x, w, false),
                    even_error = error_of(f, &even, x, w, false);
        take_even =
            f->quantizer == QUANTIZER_SYMMETRIC ? !(full_error < even_error) : even_error < full_error;
    }
    *out = take_even ? even : full;
}

// ---- rmse, mad and weighted: try many scales, each as float16 stores it, and keep the best.

typedef struct {
    const pq_layout *f;
    const float *x, *w;
    bool absolute;
    float least;
    pq_fields *best;
} fit;

static float nearest_code(const fit *s, float scale, float offset, int i) {
    const int zero = s->f->codes.zero_point;
    return nearest((s->x[i] - offset) * inverse(scale), -zero, top_of(s->f->codes) - zero);
}

static void try_scale(fit *s, float scale, float offset, bool is_first) {
    pq_fields block = {.scale = pq_to_half(scale), .offset = pq_to_half(offset)};
    scale = as_stored(scale);
    offset = as_stored(offset);
    for (int i = 0; i < s->f->size; i++)
        block.codes[i] = (uint8_t)((int)nearest_code(s, scale, offset, i) + s->f->codes.zero_point);
    const float error = error_of(s->f, &block, s->x, s->w, s->absolute);
    if (is_first || error < s->least) {
        s->least = error < INFINITY ? error : 0; // a first try that overflows must stand, to be refused
        *s->best = block;
    }
}

// Tries the least-squares line through the codes that this scale gives. Absolute error has no such short cut.
static void try_near(fit *s, float scale, float offset) {
    if (!s->absolute) {
        float sum_w = 0, sum_x = 0, sum_l = 0, sum_ll = 0, sum_xl = 0;
        for (int i = 0; i < s->f->size; i++) {
            const float l = nearest_code(s, scale, offset, i), wl = s->w[i] * l;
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
    try_scale(s, scale, offset, false);
}

static void least_error(const pq_layout *f, bool absolute, const float *x, const float *w, pq_fields *out) {
    fit s = {f, x, w, absolute, 0, out};
    if (has_offset(f)) {
        const float top = (float)top_of(f->codes);
        float min, max;
        range_of(f->size, x, &min, &max);
        try_scale(&s, (max - min) / top, min, true);
        for (int low = 0; low < FIT_INSETS; low++) {
            for (int high = 0; high < FIT_INSETS; high++) {
                const float scale = (max - min) / (top + fit_inset(low) + fit_inset(high));
                try_near(&s, scale, min + scale * fit_inset(low));
            }
        }
    } else {
        const float absmax = signed_absmax(f->size, x);
        try_scale(&s, absmax / (float)far_end(f), 0, true);
        try_scale(&s, fabsf(absmax) / (float)abs(near_end(f)), 0, false);
        for (int step = 0; step < FIT_STEPS; step++) {
            try_near(&s, absmax / fit_divisor(far_end(f), step), 0);
            try_near(&s, absmax / fit_divisor(near_end(f), step), 0);
        }
    }
    const float scale = pq_from_half(out->scale), offset = pq_from_half(out->offset);
    for (int step = -FIT_NUDGES; step <= FIT_NUDGES; step++)
        try_near(&s, scale * fit_nudge(far_end(f), step), offset);
}

static void as_ggml(const pq_layout *f, const float *x, const float *importance, float row_power,
                    pq_fields *out) {
    if (importance && (f->quantizer == QUANTIZER_FULL_RANGE || f->quantizer == QUANTIZER_MIN_MAX)) {
        by_importance(f, x, importance, row_power, out);
        return;
    }
    switch (f->quantizer) {
    case QUANTIZER_FULL_RANGE: full_range(f, (float)abs(far_end(f)), x, out); break;
    case QUANTIZER_SYMMETRIC: symmetric(f, x, out); break;
    case QUANTIZER_MIN_MAX: min_max(f, x, out); break;
    case QUANTIZER_MXFP4: by_exponent(f, x, out); break;
    case QUANTIZER_IQ4: pq_choose_iq4(f, x, importance, out); break;
    case QUANTIZER_Q2_K:
    case QUANTIZER_Q3_K:
    case QUANTIZER_Q4_K:
    case QUANTIZER_Q6_K: pq_choose_superblock(f, x, importance, out); break;
    case QUANTIZER_TERNARY: pq_choose_ternary(x, out); break;
    case QUANTIZER_SIGN: pq_choose_signs(x, out); break;
    case QUANTIZER_NVFP4: pq_choose_nvfp4(x, out); break;
    case QUANTIZER_GRID: break; // has other fields: see pq_choose_grid_fields
    }
}

void pq_choose_fields(const pq_layout *f, const pq_rule *rule, const float *x, const float *importance,
                      float row_power, pq_fields *out) {
    float w[MAX_BLOCK];
    for (int i = 0; i < f->size; i++)
        w[i] = (importance ? importance[i] : 1) * (rule->method == PQ_WEIGHTED ? x[i] * x[i] : 1);
    memset(out, 0, sizeof *out);
    switch (rule->method) {
    case PQ_GGML: as_ggml(f, x, importance, row_power, out); break;
    case PQ_FULL_RANGE: full_range(f, rule->parameter, x, out); break;
    case PQ_SYMMETRIC: symmetric(f, x, out); break;
    case PQ_MIN_MAX: min_max(f, x, out); break;
    case PQ_TIE_BREAK:
    case PQ_BEST_OF_TWO: one_of_two(f, rule, x, w, out); break;
    case PQ_RMSE:
    case PQ_MAD:
    case PQ_WEIGHTED: least_error(f, rule->method == PQ_MAD, x, w, out); break;
    }
}
