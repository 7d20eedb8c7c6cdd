// The K-quants and iq4: search each group, round the groups' scales to a few bits, then choose codes again.
// The names that begin quantize_row_ are the functions of ggml-quants.c whose arithmetic these reproduce
// (MIT licence, the ggml authors).
#include "reference.h"

// How much each weight's error counts.
static void search_weights(const pq_layout *f, const float *x, const float *importance, float *w) {
    const bool is_q2 = f->quantizer == QUANTIZER_Q2_K;
    if (importance && f->quantizer == QUANTIZER_Q6_K) {
        memcpy(w, importance, f->size * sizeof *w);
    } else if (importance) {
        weigh(f->size, x, importance, (is_q2 ? 1 : 2) * sum_of_squares(f->size, x) / (float)f->size, w);
    } else {
        for (int start = 0; start < f->size; start += f->group) {
            const float rms = is_q2 ? 0 : sqrtf(sum_of_squares(f->group, x + start) / (float)f->group);
            for (int i = start; i < start + f->group; i++)
                w[i] = has_offset(f) ? rms + fabsf(x[i]) : x[i] * x[i];
        }
    }
}

// The largest value goes to the top code. ggml keeps the low byte of a negative one, and caps that.
static float round_unsigned(int n, int top, const float *x, uint8_t *codes) {
    float min, max;
    range_of(n, x, &min, &max);
    if (!(max > 0)) max = 0;
    for (int i = 0; i < n; i++) {
        const int code = (int)nearest((max > 0 ? (float)top / max : 0) * x[i], -0x100000, 0x100000) & 255;
        codes[i] = (uint8_t)(code < top ? code : top);
    }
    return max / (float)top;
}

static void round_signed(int n, int zero_point, float multiplier, const float *x, uint8_t *codes) {
    for (int i = 0; i < n; i++)
        codes[i] = (uint8_t)((int)nearest(multiplier * x[i], -zero_point, zero_point - 1) + zero_point);
}

// quantize_row_q2_K_ref to quantize_row_q6_K_ref, or with importance quantize_row_q2_K_impl and its like.
void pq_choose_superblock(const pq_layout *f, const float *x, const float *importance, pq_fields *out) {
    const int groups = groups_of(f), n = f->group, zero_point = f->codes.zero_point, top = top_of(f->codes);
    const int sub_zero_point = f->scales.sub.zero_point, sub_top = top_of(f->scales.sub);
    const bool is_q3 = f->quantizer == QUANTIZER_Q3_K;
    float w[MAX_BLOCK], scales[MAX_GROUPS] = {0}, mins[MAX_GROUPS] = {0}, group_w[MAX_GROUPS] = {0};
    search_weights(f, x, importance, w);

    for (int g = 0; g < groups; g++) {
        const int at = g * n;
        float offset = 0;
        if (has_offset(f))
            scales[g] = pq_search_scale_and_offset(n, top, offset_tries_of(f, importance), x + at, w + at,
                                                   out->codes + at, &offset);
        else if (is_q3 && !importance)
            scales[g] = pq_search_by_refining(n, zero_point, x + at, w + at, out->codes + at);
        else
            scales[g] = pq_search_scale(n, zero_point, x + at, w + at, out->codes + at);
        mins[g] = -offset;
        for (int i = at; i < at + n; i++) group_w[g] += w[i];
    }

    const float absmax = signed_absmax(groups, scales);
    if (has_offset(f) && importance) {
        out->scale = pq_to_half(pq_search_sub_scales(groups, sub_top, scales, group_w, out->sub_scales));
        out->offset = pq_to_half(pq_search_sub_scales(groups, sub_top, mins, group_w, out->sub_offsets));
    } else if (has_offset(f)) {
        out->scale = pq_to_half(round_unsigned(groups, sub_top, scales, out->sub_scales));
        out->offset = pq_to_half(round_unsigned(groups, sub_top, mins, out->sub_offsets));
    } else if (is_q3 && importance) {
        out->scale = pq_to_half(pq_search_scale(groups, sub_zero_point, scales, group_w, out->sub_scales));
    } else if (is_q3 ? absmax != 0 : fabsf(absmax) >= NEGLIGIBLE) {
        const float multiplier = (float)-sub_zero_point / absmax;
        round_signed(groups, sub_zero_point, multiplier, scales, out->sub_scales);
        out->scale = pq_to_half(1 / multiplier);
    } else if (!is_q3) { // q6_k writes a block of zero bytes
        memset(out->sub_scales, sub_zero_point, groups);
        memset(out->codes, 0, f->size);
    }

    for (int g = 0; g < groups; g++) {
        const float scale = pq_from_half(out->scale) * (float)(out->sub_scales[g] - sub_zero_point);
        const float min = pq_from_half(out->offset) * out->sub_offsets[g];
        if (scale == 0) continue; // the search's codes stay
        for (int i = g * n; i < (g + 1) * n; i++)
            out->codes[i] =
                (uint8_t)((int)nearest((x[i] + min) / scale, -zero_point, top - zero_point) + zero_point);
    }
}

// quantize_row_iq4_nl_impl, which serves iq4_xs too.
void pq_choose_iq4(const pq_layout *f, const float *x, const float *importance, pq_fields *out) {
    const int groups = groups_of(f), n = f->group, sub_zero_point = f->scales.sub.zero_point;
    float w[MAX_BLOCK], scales[MAX_GROUPS] = {0};
    search_weights(f, x, importance, w);
    for (int g = 0; g < groups; g++) scales[g] = pq_search_codebook(n, f->codebook, x + g * n, w + g * n);

    const float scale =
        has_sub_scales(f) ? -signed_absmax(groups, scales) / (float)sub_zero_point : scales[0];
    out->scale = pq_to_half(scale);
    if (has_sub_scales(f)) {
        round_signed(groups, sub_zero_point, inverse(scale), scales, out->sub_scales);
        for (int g = 0; g < groups; g++) scales[g] = scale * (float)(out->sub_scales[g] - sub_zero_point);
    }
    for (int i = 0; i < f->size; i++)
        out->codes[i] = (uint8_t)pq_nearest_in_codebook(f->codebook, inverse(scales[i / n]) * x[i]);
}
