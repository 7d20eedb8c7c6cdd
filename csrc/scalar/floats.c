// float16, bfloat16 and float64, to and from float32.
#include "reference.h"

float pq_from_half(uint16_t half) {
    const uint32_t exponent = half >> 10 & 31, mantissa = half & 1023;
    const uint32_t bits = (exponent == 31 ? 255 : exponent - 15 + 127) << 23 | mantissa << 13;
    const float magnitude = exponent == 0 ? (float)mantissa * 0x1p-24f : read_f32(&bits);
    return half >> 15 ? -magnitude : magnitude;
}

// Drops the low `count` bits, rounding to nearest even.
static uint32_t round_off(uint32_t bits, int count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

uint16_t pq_to_half(float value) {
    const uint32_t sign = signbit(value) ? 0x8000 : 0;
    const float magnitude = fabsf(value);
    if (isnan(value)) return (uint16_t)(sign | 0x7e00);
    if (magnitude >= 65520) return (uint16_t)(sign | 0x7c00);
    if (magnitude < 0x1p-14f) return (uint16_t)(sign | (uint32_t)rintf(magnitude * 0x1p24f));
    return (uint16_t)(sign | round_off(read_u32(&magnitude) - ((127 - 15) << 23), 13));
}

static uint16_t to_bfloat(float value) {
    const uint32_t bits = read_u32(&value);
    return (uint16_t)(isnan(value) ? bits >> 16 | 0x40 : round_off(bits, 16));
}

static float from_bfloat(uint16_t bfloat) {
    const uint32_t bits = (uint32_t)bfloat << 16;
    return read_f32(&bits);
}

void pq_reference_widen(const uint8_t *x, pq_dtype dtype, size_t count, float *out) {
    for (size_t i = 0; i < count; i++, x += dtype_bytes(dtype)) {
        switch (dtype) {
        case PQ_FLOAT32: write_f32(out + i, read_f32(x)); break;
        case PQ_FLOAT16: write_f32(out + i, pq_from_half(read_u16(x))); break;
        case PQ_BFLOAT16: write_f32(out + i, from_bfloat(read_u16(x))); break;
        case PQ_FLOAT64: write_f32(out + i, (float)read_f64(x)); break;
        }
    }
}

void pq_reference_narrow(const float *x, size_t count, uint8_t *out, pq_dtype dtype) {
    for (size_t i = 0; i < count; i++, out += dtype_bytes(dtype)) {
        switch (dtype) {
        case PQ_FLOAT32: write_f32(out, x[i]); break;
        case PQ_FLOAT16: write_u16(out, pq_to_half(x[i])); break;
        case PQ_BFLOAT16: write_u16(out, to_bfloat(x[i])); break;
        case PQ_FLOAT64: write_f64(out, x[i]); break;
        }
    }
}
