// The rules that need only a block's smallest and largest value: full_range, symmetric and min_max.
//
// They do so little to each weight that turning floats into lanes would be most of the cost. So their loop
// leaves blocks lying along vectors, and turns only the ranges and the finished codes.
#pragma once
#include "batch.h"
#include "ranges.h"

#include <stdlib.h>

typedef struct {
    pq_method method;
    float divisor;
} direct_rule;

INLINE bool is_direct(pq_method method) {
    return method == PQ_FULL_RANGE || method == PQ_SYMMETRIC || method == PQ_MIN_MAX;
}

// `rule`, with ggml's named for what it is in this format.
INLINE direct_rule spelled_out(const pq_layout *f, const pq_rule *rule) {
    if (rule->method != PQ_GGML) return (direct_rule){rule->method, rule->parameter};
    if (f->quantizer == QUANTIZER_SYMMETRIC) return (direct_rule){PQ_SYMMETRIC, 0};
    if (rule->importance) return (direct_rule){PQ_GGML, 0};
    return (direct_rule){has_offset(f) ? PQ_MIN_MAX : PQ_FULL_RANGE, (float)abs(far_end(f))};
}

INLINE vf direct_scale(const pq_layout *f, direct_rule rule, vf absmax, vf min, vf max) {
    if (rule.method == PQ_MIN_MAX) return f_div(f_sub(max, min), f_set((float)top_of(f->codes)));
    if (rule.method == PQ_SYMMETRIC) return f_div(f_abs(absmax), f_set((float)abs(near_end(f))));
    return f_div(absmax, f_set(far_end(f) < 0 ? -rule.divisor : rule.divisor));
}

INLINE vi direct_code(const pq_layout *f, pq_method method, vf x, vf multiplier, vf min) {
    const vf v = f_mul(method == PQ_MIN_MAX ? f_sub(x, min) : x, multiplier);
    if (method != PQ_SYMMETRIC) return i_truncate(f_add(v, f_set((float)f->codes.zero_point + 0.5f)));
    // Adding the float just below a half, with the value's sign, and truncating is roundf.
    const vi half = f_bits(f_set(0.49999997f)),
             nudge = i_xor(i_and(i_xor(f_bits(v), half), i_set(0x80000000)), half);
    return i_add(i_truncate(f_add(v, f_from_bits(nudge))), i_set(f->codes.zero_point));
}

// Where a block holds `value` with both signs, the first of them is the one that ggml takes.
NOINLINE vf settle_signs(const ranged *blocks, int size, unsigned lanes, vf value) {
    float values[LANES];
    f_store(values, value);
    for (; lanes; lanes &= lanes - 1) {
        const int lane = lowest_bit(lanes);
        const vf *x = blocks->x + lane * (size / LANES), size_wanted = f_set(fabsf(values[lane]));
        uint64_t found = 0;
        for (int i = 0; i < size / LANES; i++)
            found |= (uint64_t)m_bits(f_equal(f_abs(x[i]), size_wanted)) << i * LANES;
        values[lane] = read_f32((const float *)x + lowest_bit(found));
    }
    return f_load(values);
}

INLINE vi code_at(const pq_layout *f, pq_method method, const ranged *blocks, const float *multipliers,
                  int vector) {
    const int block = vector * LANES / f->size;
    const vf min = f_set(read_f32((const float *)&blocks->min + block));
    return direct_code(f, method, blocks->x[vector], f_set(multipliers[block]), min);
}

// Codes that are whole bytes are in order as soon as they are narrowed, and need no turning.
INLINE void write_bytes(const pq_layout *f, pq_method method, const ranged *blocks, vi scale,
                        const float *multipliers, uint8_t *out) {
    const int piece = VECTOR_BYTES < f->size ? VECTOR_BYTES : f->size;
    EACH(i, f->size / 4) {
        vi four[4];
        EACH(k, 4)
            four[k] = i_sub(code_at(f, method, blocks, multipliers, 4 * i + k), i_set(f->codes.zero_point));
        const vi bytes = signed_bytes(four);
        EACH(k, VECTOR_BYTES / piece) {
            const int column = i * VECTOR_BYTES + k * piece;
            memcpy(out + column / f->size * f->bytes + f->codes.low.at + column % f->size,
                   (const uint8_t *)&bytes + k * piece, piece);
        }
    }
    store_tail_scales(f, scale, out, f->bytes);
}

INLINE void write_directly(const pq_layout *f, pq_method method, const ranged *blocks, vi scale,
                           const float *multipliers, uint8_t *out) {
    if (f->codes.low.bits == 8) {
        write_bytes(f, method, blocks, scale, multipliers, out);
        return;
    }
    const int vectors = f->size / LANES;
    vi codes[MAX_PLAIN_BLOCK / 4];
    EACH(q, LANES_128) {
        EACH(i, vectors) {
            vi four[4];
            EACH(r, 4) four[r] = code_at(f, method, blocks, multipliers, (4 * q + r) * vectors + i);
            codes[i * LANES_128 + q] = b_narrow(four[0], four[1], four[2], four[3]);
        }
    }
    EACH(i, vectors) l128_swap(codes + i * LANES_128);
    encode(f, scale, to_half(blocks->min), NULL, codes, out, f->bytes);
}

// Returns how many blocks it wrote. It leaves the last few, and stops short of any that cannot be quantized.
INLINE size_t quantize_directly(const pq_layout *f, direct_rule rule, const uint8_t *x, pq_dtype dtype,
                                size_t blocks, uint8_t *out) {
    if (has_offset(f)) rule.method = PQ_MIN_MAX;
    size_t done = 0;
    while (blocks - done >= LANES) {
        const int count = (int)min_size(TOGETHER, (blocks - done) / LANES);
        ranged batches[TOGETHER];
        vi scales[TOGETHER];
        float multipliers[TOGETHER][LANES];
        const uint8_t *source = x + done * f->size * dtype_bytes(dtype);
        if (!load_batches(source, dtype, f->size, rule.method == PQ_SYMMETRIC, count, batches)) break;
        ROLLED for (int i = 0; i < count; i++) {
            ranged *b = &batches[i];
            const vf depth = f_negate(b->min);
            vf absmax = f_select(f_less(depth, b->max), b->max, b->min), range = b->max;
            if (has_offset(f)) {
                const unsigned zeros = m_bits(f_equal(b->min, f_zero()));
                if (zeros) {
                    b->min = settle_signs(b, f->size, zeros, b->min);
                    range = f_add(b->max, f_zero());
                }
            } else if (rule.method == PQ_FULL_RANGE) {
                const unsigned ties = m_bits(f_equal(depth, b->max));
                if (ties) absmax = f_add(settle_signs(b, f->size, ties, absmax), f_zero());
            }
            const vf scale = direct_scale(f, rule, absmax, b->min, range);
            scales[i] = to_half(scale);
            f_store(multipliers[i], inverse(scale));
            if (m_bits(fits_float16(f, scales[i], to_half(b->min))) != ALL_LANES) return done;
        }
        // Memory has to be kept busy throughout: loading prefetched half of what is to come, and this does
        // the rest.
        const size_t half = LANES * f->size * dtype_bytes(dtype) / 2;
        ROLLED for (int i = 0; i < count; i++, done += LANES) {
            prefetch_bytes(out + (done + 2 * TOGETHER * LANES) * f->bytes, LANES * f->bytes);
            for (size_t at = 0; at < half; at += 256)
                prefetch_bytes(source + PREFETCH_BYTES + (count + i) * half + at, 256);
            if (!has_offset(f) && rule.method == PQ_SYMMETRIC)
                write_directly(f, PQ_SYMMETRIC, &batches[i], scales[i], multipliers[i],
                               out + done * f->bytes);
            else
                write_directly(f, has_offset(f) ? PQ_MIN_MAX : PQ_FULL_RANGE, &batches[i], scales[i],
                               multipliers[i], out + done * f->bytes);
        }
    }
    return done;
}
