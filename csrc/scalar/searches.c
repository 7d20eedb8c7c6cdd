// ggml's searches for a group's scale. Each names the function of ggml-quants.c whose arithmetic it
// reproduces (MIT licence, the ggml authors). The order of every sum and product is part of the result.
//
// x are the group's n weights, w say how much each one's error counts,
// and l are the codes less their zero point.
#include "reference.h"

// For codes l, the least-squares scale is xl / ll, and it lowers the squared error by xl^2 / ll.
typedef struct {
    float xl, ll;
} moments;

static moments round_all(int n, float multiplier, int low, int high, const float *x, const float *w,
                         float *l) {
    moments m = {0, 0};
    for (int i = 0; i < n; i++) {
        l[i] = nearest(multiplier * x[i], low, high);
        m.xl += w[i] * x[i] * l[i];
        m.ll += w[i] * l[i] * l[i];
    }
    return m;
}

static float fitted_scale(moments m) { return m.ll > 0 ? m.xl / m.ll : 0; }

static void store_codes(int n, const float *l, int zero_point, uint8_t *codes) {
    for (int i = 0; i < n; i++) codes[i] = (uint8_t)((int)l[i] + zero_point);
}

static float all_zero(int n, uint8_t *codes) {
    memset(codes, 0, n);
    return 0;
}

// make_qx_quants: maps the signed absmax to several places near the lowest code.
float pq_search_scale(int n, int zero_point, const float *x, const float *w, uint8_t *codes) {
    const float absmax = signed_absmax(n, x);
    if (fabsf(absmax) < NEGLIGIBLE) return all_zero(n, codes);
    float l[MAX_BLOCK];
    moments m = round_all(n, (float)-zero_point / absmax, -zero_point, zero_point - 1, x, w, l);
    float scale = fitted_scale(m), gain = scale * m.xl;
    store_codes(n, l, zero_point, codes);
    for (int step = -SCALE_TRIES; step <= SCALE_TRIES; step++) {
        if (step == 0) continue;
        m = round_all(n, -((float)zero_point + 0.1f * (float)step) / absmax, -zero_point, zero_point - 1, x,
                      w, l);
        if (m.ll > 0 && m.xl * m.xl > gain * m.ll) {
            scale = m.xl / m.ll;
            gain = scale * m.xl;
            store_codes(n, l, zero_point, codes);
        }
    }
    return scale;
}

// Moves one code at a time to where the others' best scale would put it, as long as that helps.
static float refine(int n, int low, int high, const float *x, const float *w, float *l, moments m) {
    const bool is_signed = low < 0; // make_q3_quants tests ll after the move, make_qp_quants before
    for (int pass = 0; pass < REFINE_PASSES; pass++) {
        for (int i = 0; i < n; i++) {
            const moments rest = {m.xl - w[i] * x[i] * l[i], m.ll - w[i] * l[i] * l[i]};
            const float moved = nearest(x[i] * rest.ll / rest.xl, low, high);
            const moments with = {rest.xl + w[i] * x[i] * moved, rest.ll + w[i] * moved * moved};
            if (rest.xl > 0 && (is_signed ? with.ll : rest.ll) > 0 && moved != l[i] &&
                with.xl * with.xl * m.ll > m.xl * m.xl * with.ll) {
                l[i] = moved;
                m = with;
            }
        }
    }
    return fitted_scale(m);
}

// make_q3_quants: starts with the signed absmax at the lowest code.
float pq_search_by_refining(int n, int zero_point, const float *x, const float *w, uint8_t *codes) {
    const float absmax = signed_absmax(n, x);
    if (fabsf(absmax) < NEGLIGIBLE) return all_zero(n, codes);
    float l[MAX_BLOCK];
    const moments m = round_all(n, (float)-zero_point / absmax, -zero_point, zero_point - 1, x, w, l);
    const float scale = refine(n, -zero_point, zero_point - 1, x, w, l, m);
    store_codes(n, l, zero_point, codes);
    return scale;
}

static float rounding_error(int n, int top, float multiplier, const float *x, const float *w) {
    float error = 0;
    for (int i = 0; i < n; i++) {
        const float miss = x[i] - 1 / multiplier * nearest(multiplier * x[i], 0, top);
        error += w[i] * miss * miss;
    }
    return error;
}

// make_qp_quants, for values that are not negative: a superblock's scales or mins.
float pq_search_sub_scales(int n, int top, const float *x, const float *w, uint8_t *codes) {
    float min, max, l[MAX_GROUPS];
    range_of(n, x, &min, &max);
    if (max < NEGLIGIBLE) return all_zero(n, codes);
    float best = (float)top / max, least = rounding_error(n, top, best, x, w);
    for (int step = -SUB_SCALE_TRIES; step <= SUB_SCALE_TRIES; step++) {
        const float multiplier = (0.1f * (float)step + (float)top) / max;
        const float error = rounding_error(n, top, multiplier, x, w);
        if (error < least) {
            least = error;
            best = multiplier;
        }
    }
    const float scale = refine(n, 0, top, x, w, l, round_all(n, best, 0, top, x, w, l));
    store_codes(n, l, 0, codes);
    return scale;
}

static float line_error(int n, bool absolute, float scale, float offset, const float *x, const float *w,
                        const float *l) {
    float error = 0;
    for (int i = 0; i < n; i++) {
        const float miss = scale * l[i] + offset - x[i];
        error += w[i] * (absolute ? fabsf(miss) : miss * miss);
    }
    return error;
}

// make_qkx2_quants and make_qkx3_quants: each try maps the best offset so far to code 0 and the maximum to
// near the top code, and fits a scale and an offset to the codes. The offset is never above 0.
float pq_search_scale_and_offset(int n, int top, pq_offset_tries tries, const float *x, const float *w,
                                 uint8_t *codes, float *offset) {
    float max, sum_w = 0, sum_x = 0, l[MAX_BLOCK];
    range_of(n, x, offset, &max);
    if (*offset > 0) *offset = 0;
    if (max == *offset) return all_zero(n, codes);
    const float first = (float)top / (max - *offset);
    for (int i = 0; i < n; i++) {
        sum_w += w[i];
        sum_x += w[i] * x[i];
        l[i] = nearest(first * (x[i] - *offset), 0, top);
    }
    float scale = 1 / first, least = line_error(n, tries.absolute, scale, *offset, x, w, l);
    store_codes(n, l, 0, codes);
    for (int step = 0; step <= tries.last; step++) {
        const float multiplier = code_of_maximum(tries, top, step) / (max - *offset);
        float sum_l = 0, sum_ll = 0, sum_xl = 0;
        for (int i = 0; i < n; i++) {
            l[i] = nearest(multiplier * (x[i] - *offset), 0, top);
            sum_l += w[i] * l[i];
            sum_ll += w[i] * l[i] * l[i];
            sum_xl += w[i] * l[i] * x[i];
        }
        const float determinant = sum_w * sum_ll - sum_l * sum_l;
        float slope = (sum_w * sum_xl - sum_x * sum_l) / determinant;
        float intercept = (sum_ll * sum_x - sum_l * sum_xl) / determinant;
        if (intercept > 0) {
            intercept = 0;
            slope = sum_xl / sum_ll;
        }
        const float error = line_error(n, tries.absolute, slope, intercept, x, w, l);
        if (determinant > 0 && error < least) {
            least = error;
            scale = slope;
            *offset = intercept;
            store_codes(n, l, 0, codes);
        }
    }
    return scale;
}

// best_index_int8: the nearest of 16 entries in rising order. A tie goes up.
int pq_nearest_in_codebook(const int8_t *codebook, float value) {
    int index = 0;
    while (index < 15 && value >= 0.5f * (float)(codebook[index] + codebook[index + 1])) index++;
    return index;
}

static moments codebook_moments(int n, const int8_t *codebook, float multiplier, const float *x,
                                const float *w) {
    moments m = {0, 0};
    for (int i = 0; i < n; i++) {
        const float entry = codebook[pq_nearest_in_codebook(codebook, multiplier * x[i])];
        m.xl += w[i] * entry * x[i];
        m.ll += w[i] * entry * entry;
    }
    return m;
}

// The search in quantize_row_iq4_nl_impl: maps the signed absmax past the highest entry, and then to several
// places near the lowest.
float pq_search_codebook(int n, const int8_t *codebook, const float *x, const float *w) {
    const float absmax = signed_absmax(n, x);
    if (fabsf(absmax) < NEGLIGIBLE) return 0;
    moments m = codebook_moments(n, codebook, 1 / (-absmax / codebook[0]), x, w);
    float scale = fitted_scale(m), gain = scale * m.xl;
    for (int step = -CODEBOOK_TRIES; step <= CODEBOOK_TRIES; step++) {
        m = codebook_moments(n, codebook, (float)(step + codebook[0]) / absmax, x, w);
        if (m.ll > 0 && m.xl * m.xl > gain * m.ll) {
            scale = m.xl / m.ll;
            gain = scale * m.xl;
        }
    }
    return scale;
}
