// The rules that need only a block's smallest and largest value: full_range, symmetric and min_max.
//
// They do so little to each weight that turning floats into lanes would be most of the cost. So their loop
// leaves blocks lying along vectors, and turns only the ranges and the finished codes.
#pragma once
#include "batch.h"

#include <stdlib.h>

enum { MAX_PLAIN_BLOCK = 64 }; // the largest block that has one scale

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
    if (f->rule == BY_SYMMETRIC) return (direct_rule){PQ_SYMMETRIC, 0};
    if (rule->importance) return (direct_rule){PQ_GGML, 0};
    return (direct_rule){has_offset(f) ? PQ_MIN_MAX : PQ_FULL_RANGE, (float)abs(far_end(f))};
}

INLINE vf direct_scale(const pq_layout *f, direct_rule rule, vf extreme, vf min, vf max) {
    if (rule.method == PQ_MIN_MAX) return f_div(f_sub(max, min), f_set((float)top_of(f->codes)));
    if (rule.method == PQ_SYMMETRIC) return f_div(f_abs(extreme), f_set((float)abs(near_end(f))));
    return f_div(extreme, f_set(far_end(f) < 0 ? -rule.divisor : rule.divisor));
}

INLINE vi direct_code(const pq_layout *f, pq_method method, vf x, vf multiplier, vf min) {
    const vf v = f_mul(method == PQ_MIN_MAX ? f_sub(x, min) : x, multiplier);
    if (method != PQ_SYMMETRIC) return i_truncate(f_add(v, f_set((float)f->codes.zero + 0.5f)));
    // Adding the float just below a half, with the value's sign, and truncating is roundf.
    const vi half = f_bits(f_set(0.49999997f)),
             nudge = i_xor(i_and(i_xor(f_bits(v), half), i_set(0x80000000)), half);
    return i_add(i_truncate(f_add(v, f_from_bits(nudge))), i_set(f->codes.zero));
}

// LANES blocks, as float32 and in their own order.
typedef struct {
    vf min, max; // a block to a lane
    vf x[MAX_PLAIN_BLOCK];
} ranged;

enum { HIGHEST, LOWEST, LARGEST }; // the last is of magnitudes, as integers, so that it keeps a NaN

INLINE vi outer(int end, vi a, vi b) {
    if (end == LARGEST) return i_max(a, b);
    return f_bits(end == HIGHEST ? f_max(f_from_bits(a), f_from_bits(b))
                                 : f_min(f_from_bits(a), f_from_bits(b)));
}

INLINE vi outer_of(int end, const vi *v, int count) {
    const vi half = count == 1 ? v[0] : outer(end, v[0], v[1]);
    return count == 4 ? outer(end, half, outer(end, v[2], v[3])) : half;
}

// Returns a sum that is finite only if every value is. `by_size` is quicker, and gives a range from 0 to the
// largest magnitude.
INLINE vf load_ranges_of(const uint8_t *p, pq_dtype dtype, int size, bool by_size, const uint8_t *ahead,
                         ranged *out) {
    const int vectors = size / LANES, bytes = size * (int)dtype_bytes(dtype);
    const int ends = by_size ? 1 : 2;
    vi quads[2][QUADS];
    vf sum[4] = {f_zero(), f_zero(), f_zero(), f_zero()};
    EACH(q, QUADS) {
        vi four[2][4];
        prefetch_bytes(ahead + 2 * q * bytes, 2 * bytes);
        EACH(r, 4) {
            const int block = 4 * q + r;
            EACH(i, vectors) {
                const vf x = load_floats(p + block * bytes + i * LANES * dtype_bytes(dtype), dtype);
                out->x[block * vectors + i] = x;
                if (!by_size) sum[r] = f_add(sum[r], x);
                const vi bits = f_bits(by_size ? f_abs(x) : x);
                EACH(e, ends) four[e][r] = i ? outer(by_size ? LARGEST : e, four[e][r], bits) : bits;
            }
        }
        EACH(e, ends) {
            q_transpose(four[e]);
            quads[e][q] = outer_of(by_size ? LARGEST : e, four[e], 4);
        }
    }
    EACH(e, ends) q_swap(quads[e]);
    out->max = f_from_bits(outer_of(by_size ? LARGEST : HIGHEST, quads[HIGHEST], QUADS));
    out->min = by_size ? f_zero() : f_from_bits(outer_of(LOWEST, quads[LOWEST], QUADS));
    return by_size ? out->max : f_add(f_add(sum[0], sum[1]), f_add(sum[2], sum[3]));
}

INLINE bool load_ranges(const uint8_t *p, pq_dtype dtype, int size, bool by_size, int count, ranged *out) {
    const size_t bytes = LANES * size * dtype_bytes(dtype);
    const uint8_t *ahead = p + READ_AHEAD;
    vf sum = f_zero();
    for (; count; count--, p += bytes, ahead += bytes / 2, out++) {
        switch (dtype) {
        case PQ_FLOAT16: sum = f_add(sum, load_ranges_of(p, PQ_FLOAT16, size, by_size, ahead, out)); break;
        case PQ_BFLOAT16: sum = f_add(sum, load_ranges_of(p, PQ_BFLOAT16, size, by_size, ahead, out)); break;
        case PQ_FLOAT64: sum = f_add(sum, load_ranges_of(p, PQ_FLOAT64, size, by_size, ahead, out)); break;
        default: sum = f_add(sum, load_ranges_of(p, PQ_FLOAT32, size, by_size, ahead, out));
        }
    }
    return m_bits(f_is_finite(sum)) == ALL_LANES;
}

NOINLINE bool load_batches(const uint8_t *p, pq_dtype dtype, int size, bool by_size, int count, ranged *out) {
    if (size != 32)
        return size == 16 ? load_ranges(p, dtype, 16, false, count, out)
                          : load_ranges(p, dtype, 64, false, count, out);
    return by_size ? load_ranges(p, dtype, 32, true, count, out)
                   : load_ranges(p, dtype, 32, false, count, out);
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
        EACH(k, 4) four[k] = code_at(f, method, blocks, multipliers, 4 * i + k);
        const vi bytes = i_xor(q_interleave(b_narrow(four[0], four[1], four[2], four[3])), b_set(0x80));
        EACH(k, VECTOR_BYTES / piece) {
            const int column = i * VECTOR_BYTES + k * piece;
            memcpy(out + column / f->size * f->bytes + f->codes.low.at + column % f->size,
                   (const uint8_t *)&bytes + k * piece, piece);
        }
    }
    store_loose_scales(f, scale, out, f->bytes);
}

INLINE void write_directly(const pq_layout *f, pq_method method, const ranged *blocks, vi scale,
                           const float *multipliers, uint8_t *out) {
    if (f->codes.low.bits == 8) {
        write_bytes(f, method, blocks, scale, multipliers, out);
        return;
    }
    const int vectors = f->size / LANES;
    vi codes[MAX_PLAIN_BLOCK / 4];
    EACH(q, QUADS) {
        EACH(i, vectors) {
            vi four[4];
            EACH(r, 4) four[r] = code_at(f, method, blocks, multipliers, (4 * q + r) * vectors + i);
            codes[i * QUADS + q] = b_narrow(four[0], four[1], four[2], four[3]);
        }
    }
    EACH(i, vectors) q_swap(codes + i * QUADS);
    encode(f, scale, to_half(blocks->min), NULL, codes, out, f->bytes);
}

// Returns how many blocks it wrote. It leaves the last few, and stops short of any that cannot be quantized.
INLINE size_t quantize_directly(const pq_layout *f, direct_rule rule, const uint8_t *x, pq_dtype dtype,
                                size_t blocks, uint8_t *out) {
    enum { TOGETHER = 4 }; // batches, so that one's divisions hide behind the others'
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
            vf extreme = f_select(f_less(depth, b->max), b->max, b->min), range = b->max;
            if (has_offset(f)) {
                const unsigned zeros = m_bits(f_equal(b->min, f_zero()));
                if (zeros) {
                    b->min = settle_signs(b, f->size, zeros, b->min);
                    range = f_add(b->max, f_zero());
                }
            } else if (rule.method == PQ_FULL_RANGE) {
                const unsigned ties = m_bits(f_equal(depth, b->max));
                if (ties) extreme = f_add(settle_signs(b, f->size, ties, extreme), f_zero());
            }
            const vf scale = direct_scale(f, rule, extreme, b->min, range);
            scales[i] = to_half(scale);
            f_store(multipliers[i], inverse(scale));
            if (m_bits(fits_halves(f, scales[i], to_half(b->min))) != ALL_LANES) return done;
        }
        // Memory has to be kept busy throughout: loading prefetched half of what is to come, and this does
        // the rest.
        const size_t half = LANES * f->size * dtype_bytes(dtype) / 2;
        ROLLED for (int i = 0; i < count; i++, done += LANES) {
            prefetch_bytes(out + (done + 2 * TOGETHER * LANES) * f->bytes, LANES * f->bytes);
            for (size_t at = 0; at < half; at += 256)
                prefetch_bytes(source + READ_AHEAD + (count + i) * half + at, 256);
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
