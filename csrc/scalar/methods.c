// The methods that choose a block's scale. The names that begin quantize_row_ are the functions of
// ggml-quants.c whose arithmetic these reproduce (MIT licence, the ggml authors).
#include "codebooks/scalar/reference.h"

#include <stdlib.h>

// quantize_row_q4_0_ref and quantize_row_q5_0_ref, with the divisor that they use.
static void full_range(const pq_layout *f, float divisor, const float *x, pq_fields *out) {
    const float scale = signed_absmax(f->size, x) / (far_end(f) < 0 ? -divisor : divisor);
    out->scale = pq_to_half(scale);
    for (int i = 0; i < f->size; i++)
        out->codes[i] = (uint8_t)clamp(x[i] * inverse(scale) + ((float)f->codes.zero_point + 0.5f), 0,
                                       (float)top_of(f->codes));
}

// quantize_row_q8_0_ref and quantize_row_q2_0_ref.
static void symmetric(const pq_layout *f, const float *x, pq_fields *out) {
    const float scale = fabsf(signed_absmax(f->size, x)) / (float)abs(near_end(f));
    out->scale = pq_to_half(scale);
    for (int i = 0; i < f->size; i++)
        out->codes[i] = (uint8_t)((int)roundf(x[i] * inverse(scale)) + f->codes.zero_point);
}

// quantize_row_q4_1_ref and quantize_row_q5_1_ref.
static void min_max(const pq_layout *f, const float *x, pq_fields *out) {
    float min, max;
    range_of(f->size, x, &min, &max);
    const float top = (float)top_of(f->codes), scale = (max - min) / top;
    out->scale = pq_to_half(scale);
    out->offset = pq_to_half(min);
    for (int i = 0; i < f->size; i++)
        out->codes[i] = (uint8_t)clamp((x[i] - min) * inverse(scale) + 0.5f, 0, top);
}

// quantize_row_mxfp4_ref. It takes the floor of a rounded log2f, which is one higher for the last few floats
// below a power of two. Near there log2(mantissa) is (mantissa - 1) / ln 2, so a float sum rounds alike.
static void choose_mxfp4(const pq_layout *f, const float *x, pq_fields *out) {
    const float largest = fabsf(signed_absmax(f->size, x));
    int power;
    const float mantissa = frexpf(largest, &power);
    const int log2_floor = (float)power + (mantissa - 1) * 1.442695f >= (float)power ? power : power - 1;
    out->scale = (uint16_t)(largest > 0 && log2_floor > -125 ? log2_floor - 2 + 127 : 0);
    for (int i = 0; i < f->size; i++) {
        const float magnitude = ldexpf(fabsf(x[i]), 128 - out->scale);
        int code = 0;
        while (code < 7 && magnitude > 0.5f * (float)(f->codebook[code] + f->codebook[code + 1])) code++;
        out->codes[i] = (uint8_t)(x[i] < 0 && code ? code + 8 : code);
    }
}

// quantize_row_q4_0_impl, and its like for q4_1, q5_0 and q5_1.
static void by_importance(const pq_layout *f, const float *x, const float *importance, float row_power,
                          pq_fields *out) {
    float w[MAX_BLOCK], offset = 0;
    weigh(f->size, x, importance, row_power, w);
    out->scale = pq_to_half(has_offset(f) ? pq_search_scale_and_offset(f->size, top_of(f->codes),
                                                                       offset_tries_of(f, true), x, w,
                                                                       out->codes, &offset)
                                          : pq_search_scale(f->size, f->codes.zero_point, x, w, out->codes));
    out->offset = pq_to_half(offset);
}

// tie_break and best_of_two. A tie in the error goes to the one that ggml uses for the format.
static void one_of_two(const pq_layout *f, const pq_rule *rule, const float *x, const float *w,
                       pq_fields *out) {
    pq_fields by_full_range = {0}, by_symmetric = {0};
    full_range(f, (float)abs(far_end(f)), x, &by_full_range);
    symmetric(f, x, &by_symmetric);
    bool takes_symmetric;
    if (rule->method == PQ_TIE_BREAK) {
        float min, max;
        range_of(f->size, x, &min, &max);
        takes_symmetric = fabsf(max + min) < (max - min) / rule->parameter;
    } else {
        const float full_range_error = pq_block_error(f, &by_full_range, x, w, false),
                    symmetric_error = pq_block_error(f, &by_symmetric, x, w, false);
        takes_symmetric = f->quantizer == QUANTIZER_SYMMETRIC ? !(full_range_error < symmetric_error)
                                                              : symmetric_error < full_range_error;
    }
    *out = takes_symmetric ? by_symmetric : by_full_range;
}

static void as_ggml(const pq_layout *f, const float *x, const float *importance, float row_power,
                    pq_fields *out) {
    if (importance && searches_with_importance(f)) {
        by_importance(f, x, importance, row_power, out);
        return;
    }
    switch (f->quantizer) {
    case QUANTIZER_FULL_RANGE: full_range(f, (float)abs(far_end(f)), x, out); break;
    case QUANTIZER_SYMMETRIC: symmetric(f, x, out); break;
    case QUANTIZER_MIN_MAX: min_max(f, x, out); break;
    case QUANTIZER_MXFP4: choose_mxfp4(f, x, out); break;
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
    case PQ_WEIGHTED: pq_choose_least_error(f, rule->method == PQ_MAD, x, w, out); break;
    }
}
