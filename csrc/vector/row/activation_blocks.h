// Quantizing to q8_1 and q8_k, and back, a block at a time. scalar/activation_blocks.c is the reference.
#pragma once
#include "vector/basics.h"

// The largest magnitude. Compared as integers, a NaN is larger than any number.
INLINE float absmax_of(const vf *x, int count) {
    vi largest = i_set(0);
    EACH(v, count) largest = i_max(largest, f_bits(f_abs(x[v])));
    int32_t lanes[LANES], bits = 0;
    i_store(lanes, largest);
    EACH(i, LANES) bits = max_int(bits, lanes[i]);
    return read_f32(&bits);
}

// The first value of that magnitude.
INLINE float first_absmax(const vf *x, int count) {
    const float size = absmax_of(x, count);
    ROLLED for (int v = 0; v < count; v++) {
        const unsigned found = m_bits(f_equal(f_abs(x[v]), f_set(size)));
        if (found) return read_f32((const float *)&x[v] + lowest_bit(found));
    }
    return size;
}

// Stores `count` vectors of whole numbers as signed bytes.
INLINE void store_codes(const vf *codes, int count, uint8_t *out) {
    EACH(v, (count + 3) / 4) {
        vi four[4];
        EACH(k, 4) four[k] = i_truncate(codes[(4 * v + k) % count]);
        const vi bytes = signed_bytes(four);
        memcpy(out + v * VECTOR_BYTES, &bytes, min_int(count, 4) * LANES);
    }
}

INLINE float sum_of_vectors(const vf *v, int count) {
    vf sum = v[0];
    EACH(i, count - 1) sum = f_add(sum, v[i + 1]);
    return f_sum(sum);
}

// Writes a float16, and returns whether it is finite.
INLINE bool store_float16(float value, uint8_t *out) {
    uint8_t copies[2 * LANES];
    h_store(copies, h_from_float(f_set(value)));
    memcpy(out, copies, 2);
    return (read_u16(copies) & 0x7c00) != 0x7c00;
}

INLINE bool quantize_q8_1_block(vf *x, float absmax, uint8_t *block) {
    const float scale = fabsf(absmax) / 127;
    const vf multiplier = inverse(f_set(scale));
    EACH(v, SLICE / LANES) {
        // Adding just under a half, with the value's sign, and truncating rounds ties away from zero.
        const vf scaled = f_mul(x[v], multiplier);
        const vi half = i_or(i_and(f_bits(scaled), i_set(0x80000000)), f_bits(f_set(0x1.fffffep-2f)));
        x[v] = f_from_int(i_truncate(f_add(scaled, f_from_bits(half))));
    }
    store_codes(x, SLICE / LANES, block + Q8_1_CODES_AT);
    return store_float16(scale, block) &&
           store_float16(sum_of_vectors(x, SLICE / LANES) * scale, block + Q8_1_SUM_AT);
}

NOINLINE void store_q8_k_block(const vf *x, float multiplier, float scale, uint8_t *block) {
    write_f32(block, scale);
    ROLLED for (int at = 0; at < MAX_BLOCK; at += 64) {
        vf codes[64 / LANES];
        EACH(v, 64 / LANES) codes[v] = f_from_int(i_round(f_mul(x[at / LANES + v], f_set(multiplier))));
        store_codes(codes, 64 / LANES, block + Q8_K_CODES_AT + at);
        EACH(g, 4) {
            const int sum = (int)sum_of_vectors(codes + g * 16 / LANES, 16 / LANES);
            write_u16(block + Q8_K_SUMS_AT + 2 * (at / 16 + g), (uint16_t)sum);
        }
    }
}

INLINE bool quantize_q8_k_block(const vf *x, float absmax, uint8_t *block) {
    const float multiplier = isfinite(-127 / absmax) ? -127 / absmax : 0;
    store_q8_k_block(x, multiplier, multiplier ? 1 / multiplier : 0, block);
    return true;
}

NOINLINE void widen_block(const uint8_t *x, pq_dtype dtype, int size, vf *out) {
    for (int v = 0; v < size / LANES; v++) out[v] = load_floats(x + v * LANES * dtype_bytes(dtype), dtype);
}

INLINE size_t quantize_activation_blocks(const pq_layout *f, const uint8_t *x, pq_dtype dtype, size_t blocks,
                                         uint8_t *out) {
    for (size_t b = 0; b < blocks; b++, x += f->size * dtype_bytes(dtype), out += f->bytes) {
        vf values[MAX_BLOCK / LANES];
        widen_block(x, dtype, f->size, values);
        const float absmax = first_absmax(values, f->size / LANES);
        if (!isfinite(absmax)) return b;
        if (!(f->size == SLICE ? quantize_q8_1_block(values, absmax, out)
                               : quantize_q8_k_block(values, absmax, out)))
            return b;
    }
    return NO_BLOCK;
}

INLINE void dequantize_activation_blocks(const pq_layout *f, const uint8_t *block, size_t blocks,
                                         float *out) {
    for (; blocks; blocks--, block += f->bytes, out += f->size) {
        const vf scale =
            f->scales.type == SCALE_FLOAT32 ? f_set(read_f32(block)) : f_from_half(i_set(read_u16(block)));
        for (int i = 0; i < f->size; i += LANES)
            f_store(out + i, f_mul(f_from_int(i_load_signed_bytes(block + f->codes.low.at + i)), scale));
    }
}
