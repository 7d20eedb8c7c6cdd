// q8_1 and q8_k, ggml's formats for a row of activations. formats.h draws their blocks.
#include "reference.h"

void pq_read_activation_block(int format, const uint8_t *block, pq_fields *fields) {
    const pq_layout *f = &pq_layouts[format];
    if (format == PQ_q8_k)
        fields->float32_scale = read_f32(block);
    else
        fields->scale = read_u16(block);
    for (int i = 0; i < f->size; i++) fields->codes[i] = block[f->codes.low.at + i] ^ 0x80;
}

static int sum_of_codes(const uint8_t *codes, int count) {
    int sum = 0;
    for (int i = 0; i < count; i++) sum += (int8_t)codes[i];
    return sum;
}

bool pq_quantize_q8_1_block(const float *x, uint8_t *block) {
    const float scale = fabsf(signed_absmax(SLICE, x)) / 127, multiplier = inverse(scale);
    for (int i = 0; i < SLICE; i++) block[Q8_1_CODES_AT + i] = (uint8_t)(int)roundf(x[i] * multiplier);
    const uint16_t stored = pq_to_half(scale);
    const uint16_t sum = pq_to_half((float)sum_of_codes(block + Q8_1_CODES_AT, SLICE) * scale);
    write_u16(block, stored);
    write_u16(block + Q8_1_SUM_AT, sum);
    return isfinite(pq_from_half(stored)) && isfinite(pq_from_half(sum));
}

// The signed absmax goes to -127. A block that is too small to divide by is zero.
bool pq_quantize_q8_k_block(const float *x, uint8_t *block) {
    const float multiplier = -127 / signed_absmax(MAX_BLOCK, x);
    memset(block, 0, Q8_K_BYTES);
    if (!isfinite(multiplier)) return true;
    write_f32(block, 1 / multiplier);
    uint8_t *codes = block + Q8_K_CODES_AT;
    for (int i = 0; i < MAX_BLOCK; i++) codes[i] = (uint8_t)(int)rintf(x[i] * multiplier);
    for (int g = 0; g < MAX_BLOCK / 16; g++)
        write_u16(block + Q8_K_SUMS_AT + 2 * g, (uint16_t)sum_of_codes(codes + 16 * g, 16));
    return true;
}

// As in ggml, an offset multiplies the stored sum, which was rounded, and not the sum of the values.
double pq_reference_dot_q8_1(int format, const uint8_t *a, const uint8_t *b, size_t columns) {
    double total = 0;
    for (size_t at = 0; at < columns; at += SLICE, a += pq_layouts[format].bytes, b += Q8_1_BYTES) {
        pq_fields w;
        pq_read_block(format, a, &w);
        int products = 0;
        for (int i = 0; i < SLICE; i++) products += w.codes[i] * (int8_t)b[Q8_1_CODES_AT + i];
        total += (double)pq_from_half(w.scale) * pq_from_half(read_u16(b)) * products +
                 (double)pq_from_half(w.offset) * pq_from_half(read_u16(b + Q8_1_SUM_AT));
    }
    return total;
}
