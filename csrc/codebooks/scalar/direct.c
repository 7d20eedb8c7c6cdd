// The quantizers that need no search: ggml's quantize_row_tq1_0_ref, and its like for tq2_0, q1_0 and nvfp4.
#include "reference.h"

void pq_choose_ternary(const float *x, pq_fields *fields) {
    const int size = pq_layouts[PQ_tq2_0].size;
    const float scale = fabsf(signed_absmax(size, x));
    fields->scale = pq_to_half(scale);
    for (int i = 0; i < size; i++) fields->codes[i] = (uint8_t)(roundf(x[i] * inverse(scale)) + 1);
}

void pq_choose_signs(const float *x, pq_fields *fields) {
    const int size = pq_layouts[PQ_q1_0].size;
    float sum = 0;
    for (int i = 0; i < size; i++) {
        sum += fabsf(x[i]);
        fields->codes[i] = x[i] >= 0;
    }
    fields->scale = pq_to_half(sum / (float)size);
}

// Halved, as the codebook is doubled. 0x7f is a NaN, which ggml reads as 0, and the top bit is not used.
float pq_from_ue4m3(uint8_t byte) {
    const int exponent = byte >> 3 & 15, mantissa = byte & 7;
    if (byte == 0x7f) return 0;
    return exponent ? ldexpf((float)(8 + mantissa), exponent - 11) : ldexpf((float)mantissa, -10);
}

// As in ggml, halves round up, a subnormal stays one, and all that would round to 256 or more become 448.
static uint8_t to_ue4m3(float value) {
    if (value < 0x1p-6f) return (uint8_t)fminf(value * 512 + 0.5f, 7);
    if (value >= 248) return 0x7e;
    int exponent;
    const float mantissa = frexpf(value, &exponent);
    return (uint8_t)(8 * (exponent + 5) + (int)roundf(16 * mantissa));
}

void pq_choose_nvfp4(const float *x, pq_fields *fields) {
    const pq_layout *f = &pq_layouts[PQ_nvfp4];
    for (int g = 0; g < groups_of(f); g++) {
        fields->sub_scales[g] = to_ue4m3(fabsf(signed_absmax(f->group, x + g * f->group)) / 6);
        const float scale = pq_from_ue4m3(fields->sub_scales[g]);
        for (int i = g * f->group; i < (g + 1) * f->group; i++) {
            int best = 0;
            for (int code = 1; code < 16; code++)
                if (fabsf(f->codebook[code] * scale - x[i]) < fabsf(f->codebook[best] * scale - x[i]))
                    best = code;
            fields->codes[i] = (uint8_t)best;
        }
    }
}
