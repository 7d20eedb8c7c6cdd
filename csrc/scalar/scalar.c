// The reference's table.
#include "analysis/sums.h"
#include "codebooks/scalar/reference.h"

static bool is_finite_half(uint16_t half) { return (half & 0x7c00) != 0x7c00; }

static float mean_square(const uint8_t *row, pq_dtype dtype, size_t columns) {
    float sum = 0, x;
    for (size_t i = 0; i < columns; i++) {
        pq_reference_widen(row + i * dtype_bytes(dtype), dtype, 1, &x);
        sum += x * x;
    }
    return sum / (float)columns;
}

// Returns whether the block's scales are finite.
static bool quantize_block(int format, const pq_rule *rule, const float *x, const float *importance,
                           float row_power, uint8_t *out) {
    const pq_layout *f = &pq_layouts[format];
    if (format == PQ_q8_1) return pq_quantize_q8_1_block(x, out);
    if (format == PQ_q8_k) return pq_quantize_q8_k_block(x, out);
    if (f->grid) {
        pq_grid_fields fields;
        pq_choose_grid_fields(f->grid, rule->method, x, importance, &fields);
        pq_write_grid_block(f->grid, &fields, out);
        return is_finite_half(fields.scale);
    }
    pq_fields fields;
    pq_choose_fields(f, rule, x, importance, row_power, &fields);
    pq_write_block(format, &fields, out);
    return is_finite_half(fields.scale) && is_finite_half(fields.offset);
}

static size_t quantize(int format, const pq_rule *rule, const uint8_t *source, pq_dtype dtype, size_t rows,
                       size_t columns, uint8_t *out) {
    const pq_layout *f = &pq_layouts[format];
    const float limit = has_e8m0_scale(f) || format == PQ_q8_k ? INFINITY
                        : has_ue4m3_scales(f)                  ? TOO_LARGE_FOR_NVFP4
                                                               : TOO_LARGE;
    size_t index = 0;
    for (size_t row = 0; row < rows; row++) {
        const float row_power = rule->importance ? mean_square(source, dtype, columns) : 0;
        for (size_t at = 0; at < columns; at += f->size, index++) {
            float x[MAX_BLOCK];
            pq_reference_widen(source, dtype, f->size, x);
            source += f->size * dtype_bytes(dtype);
            for (int i = 0; i < f->size; i++)
                if (!(fabsf(x[i]) < limit)) return index;
            const float *importance = rule->importance ? rule->importance + at : NULL;
            if (!quantize_block(format, rule, x, importance, row_power, out + index * f->bytes)) return index;
        }
    }
    return NO_BLOCK;
}

#define DEFINE_KERNELS(name)                                                                                 \
    static size_t pq_quantize_##name##_scalar(const pq_rule *rule, const uint8_t *x, pq_dtype dtype,         \
                                              size_t rows, size_t columns, uint8_t *out) {                   \
        return quantize(PQ_##name, rule, x, dtype, rows, columns, out);                                      \
    }                                                                                                        \
    static void pq_dequantize_##name##_scalar(const uint8_t *data, size_t blocks, float *out) {              \
        pq_reference_dequantize(PQ_##name, data, blocks, out);                                               \
    }                                                                                                        \
    DEFINE_DOT(name, q8_0, PQ_q8_0) DEFINE_DOT(name, self, PQ_##name) DEFINE_DOT(name, float, FLOAT_ROW)

#define DEFINE_DOT(name, other, b_format)                                                                    \
    static double pq_dot_##name##_##other##_scalar(const uint8_t *a, const uint8_t *b, size_t columns) {     \
        return pq_reference_dot(PQ_##name, a, b_format, b, columns);                                         \
    }

#define SET_KERNELS(name)                                                                                    \
    table->formats[PQ_##name] = (pq_format_kernels){.quantize = pq_quantize_##name##_scalar,                 \
                                                    .dequantize = pq_dequantize_##name##_scalar,             \
                                                    .dot_q8_0 = pq_dot_##name##_q8_0_scalar,                 \
                                                    .dot_self = pq_dot_##name##_self_scalar,                 \
                                                    .dot_float = pq_dot_##name##_float_scalar};

PQ_FORMATS(DEFINE_KERNELS)
PQ_ACTIVATION_FORMATS(DEFINE_KERNELS)

static double pq_dot_q4_1_q8_1_scalar(const uint8_t *a, const uint8_t *b, size_t columns) {
    return pq_reference_dot_q8_1(PQ_q4_1, a, b, columns);
}
static double pq_dot_q5_1_q8_1_scalar(const uint8_t *a, const uint8_t *b, size_t columns) {
    return pq_reference_dot_q8_1(PQ_q5_1, a, b, columns);
}

// No panels and no microkernels: pq_linear hands this ISA's work to pq_reference_linear.
void pq_overlay_scalar(pq_kernels *table) {
    table->common = (pq_common_kernels){.widen = pq_reference_widen,
                                        .narrow = pq_reference_narrow,
                                        .sum_pair = sum_pair,
                                        .attention = pq_attention_scalar,
                                        .gptq = pq_gptq_scalar};
    PQ_FORMATS(SET_KERNELS)
    PQ_ACTIVATION_FORMATS(SET_KERNELS)
    table->formats[PQ_q4_1].dot_q8_1 = pq_dot_q4_1_q8_1_scalar;
    table->formats[PQ_q5_1].dot_q8_1 = pq_dot_q5_1_q8_1_scalar;
}
