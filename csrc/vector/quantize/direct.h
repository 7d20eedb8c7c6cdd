// The methods that need only a block's range: full_range, symmetric and min_max. They reproduce ggml's
// quantize_row_q4_0_ref, quantize_row_q8_0_ref and quantize_row_q4_1_ref (MIT licence, the ggml authors).
//
// They do so little to each weight that transposing the floats would be most of the cost. So this loop leaves
// the weights in order, and transposes only the ranges and the finished codes.
#pragma once
#include "batch.h"
#include "ranges.h"

#include <stdlib.h>

typedef struct {
    pq_method method; // one of the three
    float divisor;    // full_range's
} range_method;

// ggml's method is one of the three in these formats, unless it searches_with_importance.
INLINE bool needs_only_range(pq_method method) {
    return method == PQ_GGML || method == PQ_FULL_RANGE || method == PQ_SYMMETRIC || method == PQ_MIN_MAX;
}

INLINE range_method range_method_of(const pq_layout *f, const pq_rule *rule) {
    if (has_offset(f)) return (range_method){PQ_MIN_MAX, 0};
    if (rule->method != PQ_GGML) return (range_method){rule->method, rule->parameter};
    if (f->quantizer == QUANTIZER_SYMMETRIC) return (range_method){PQ_SYMMETRIC, 0};
    return (range_method){PQ_FULL_RANGE, (float)abs(far_end(f))};
}

INLINE vf scale_for_range(const pq_layout *f, range_method how, vf absmax, vf min, vf max) {
    if (how.method == PQ_MIN_MAX) return f_div(f_sub(max, min), f_set((float)top_of(f->codes)));
    if (how.method == PQ_SYMMETRIC) return f_div(f_abs(absmax), f_set((float)abs(near_end(f))));
    return f_div(absmax, f_set(far_end(f) < 0 ? -how.divisor : how.divisor));
}

// roundf, which takes a tie away from zero. A tie such as 2.5 has its lowest bit clear, so setting that bit
// moves it outward, to 2.5000002. The float just inside the tie has the bit set already, and does not move.
INLINE vi round_ties_away(vf v) { return i_round(f_from_bits(i_or(f_bits(v), i_set(1)))); }

INLINE vi code_in_range(const pq_layout *f, pq_method method, vf x, vf multiplier, vf min) {
    const vf v = f_mul(method == PQ_MIN_MAX ? f_sub(x, min) : x, multiplier);
    if (method == PQ_SYMMETRIC) return i_add(round_ties_away(v), i_set(f->codes.zero_point));
    return i_truncate(f_add(v, f_set((float)f->codes.zero_point + 0.5f)));
}

// For each block in `lanes`, replaces `value` with the first weight of that magnitude. Where a block has it
// with both signs, that is the one that ggml takes.
NOINLINE vf first_of_magnitude(const loaded_batch *blocks, int size, unsigned lanes, vf value) {
    float values[LANES];
    f_store(values, value);
    for (; lanes; lanes &= lanes - 1) {
        const int lane = lowest_bit(lanes);
        const uint8_t *x = blocks->x + lane * size * sizeof(float);
        const vf magnitude = f_set(fabsf(values[lane]));
        uint64_t found = 1ull << (size - 1); // so that it stays in bounds if another thread writes to x
        for (int i = 0; i < size / LANES; i++)
            found |= (uint64_t)m_bits(f_equal(f_abs(vector_at(x, i)), magnitude)) << i * LANES;
        values[lane] = read_f32(x + lowest_bit(found) * sizeof(float));
    }
    return f_load(values);
}

// Each block's scale. Adding 0 below makes -0 into +0, as ggml's comparisons leave it.
INLINE vf choose_range_scales(const pq_layout *f, range_method how, loaded_batch *blocks) {
    const vf below = f_negate(blocks->min);
    vf absmax = f_select(f_less(below, blocks->max), blocks->max, blocks->min), max = blocks->max;
    if (has_offset(f)) {
        const unsigned zeros = m_bits(f_equal(blocks->min, f_zero()));
        if (zeros) {
            blocks->min = first_of_magnitude(blocks, f->size, zeros, blocks->min);
            max = f_add(max, f_zero());
        }
    } else if (how.method == PQ_FULL_RANGE) {
        const unsigned ties = m_bits(f_equal(below, max));
        if (ties) absmax = f_add(first_of_magnitude(blocks, f->size, ties, absmax), f_zero());
    }
    return scale_for_range(f, how, absmax, blocks->min, max);
}

// The codes of one vector of x. That is blocks->x, held by the caller, or each store would reload it.
INLINE vi code_at(const pq_layout *f, pq_method method, const loaded_batch *blocks, const float *multipliers,
                  int vector, const uint8_t *x) {
    const int block = vector * LANES / f->size;
    const vf min = f_set(read_f32((const float *)&blocks->min + block));
    return code_in_range(f, method, vector_at(x, vector), f_set(multipliers[block]), min);
}

// Codes that are whole bytes are in order as soon as they are narrowed, and need no transposing.
INLINE void write_bytes(const pq_layout *f, pq_method method, const loaded_batch *blocks, vi scale,
                        const float *multipliers, uint8_t *out) {
    const uint8_t *x = blocks->x;
    const int piece = VECTOR_BYTES < f->size ? VECTOR_BYTES : f->size;
    EACH(i, f->size / 4) {
        vi four[4];
        EACH(k, 4)
            four[k] =
                i_sub(code_at(f, method, blocks, multipliers, 4 * i + k, x), i_set(f->codes.zero_point));
        const vi bytes = signed_bytes(four);
        EACH(k, VECTOR_BYTES / piece) {
            const int column = i * VECTOR_BYTES + k * piece;
            memcpy(out + column / f->size * f->bytes + f->codes.low.at + column % f->size,
                   (const uint8_t *)&bytes + k * piece, piece);
        }
    }
    store_tail_scales(f, scale, out, f->bytes);
}

INLINE void write_directly(const pq_layout *f, pq_method method, const loaded_batch *blocks, vi scale,
                           const float *multipliers, uint8_t *out) {
    if (f->codes.low.bits == 8) {
        write_bytes(f, method, blocks, scale, multipliers, out);
        return;
    }
    const uint8_t *x = blocks->x;
    const int vectors = f->size / LANES;
    // Narrowing four blocks together gives each a 32-bit lane, so only 128-bit lanes are left to transpose:
    //     | a0-3 b0-3 c0-3 d0-3 | a4-7 b4-7 c4-7 d4-7 |        | a0-3 b0-3 c0-3 d0-3 | e0-3 f0-3 g0-3 h0-3 |
    //     | e0-3 f0-3 g0-3 h0-3 | e4-7 f4-7 g4-7 h4-7 |   ->   | a4-7 b4-7 c4-7 d4-7 | e4-7 f4-7 g4-7 h4-7 |
    vi codes[MAX_PLAIN_BLOCK / 4];
    EACH(q, LANES_128) {
        EACH(i, vectors) {
            vi four[4];
            EACH(r, 4) four[r] = code_at(f, method, blocks, multipliers, (4 * q + r) * vectors + i, x);
            codes[i * LANES_128 + q] = b_narrow(four[0], four[1], four[2], four[3]);
        }
    }
    EACH(i, vectors) l128_swap(codes + i * LANES_128);
    encode(f, scale, to_half(blocks->min), NULL, codes, out, f->bytes);
}

// Returns how many blocks it wrote. It leaves the last few, and stops short of any that cannot be quantized.
INLINE size_t quantize_directly(const pq_layout *f, range_method how, const uint8_t *x, pq_dtype dtype,
                                size_t blocks, uint8_t *out) {
    size_t done = 0;
    while (blocks - done >= LANES) {
        const int count = (int)min_size(BATCHES_AT_ONCE, (blocks - done) / LANES);
        loaded_batch batches[BATCHES_AT_ONCE];
        vi scales[BATCHES_AT_ONCE];
        float multipliers[BATCHES_AT_ONCE][LANES];
        const uint8_t *source = x + done * f->size * dtype_bytes(dtype);
        if (!load_batches(source, dtype, f->size, how.method == PQ_SYMMETRIC, count, batches)) break;
        ROLLED for (int i = 0; i < count; i++) {
            const vf scale = choose_range_scales(f, how, &batches[i]);
            scales[i] = to_half(scale);
            f_store(multipliers[i], inverse(scale));
            if (m_bits(fits_float16(f, scales[i], to_half(batches[i].min))) != ALL_LANES) return done;
        }
        // Prefetches are spread over both loops, to keep memory busy. load_batches issued the first half.
        const size_t share = LANES * f->size * dtype_bytes(dtype) / 2;
        ROLLED for (int i = 0; i < count; i++, done += LANES) {
            prefetch_bytes(out + (done + 2 * BATCHES_AT_ONCE * LANES) * f->bytes, LANES * f->bytes);
            for (size_t at = 0; at < share; at += 256)
                prefetch_bytes(source + PREFETCH_BYTES + (count + i) * share + at, 256);
            if (!has_offset(f) && how.method == PQ_SYMMETRIC)
                write_directly(f, PQ_SYMMETRIC, &batches[i], scales[i], multipliers[i],
                               out + done * f->bytes);
            else
                write_directly(f, has_offset(f) ? PQ_MIN_MAX : PQ_FULL_RANGE, &batches[i], scales[i],
                               multipliers[i], out + done * f->bytes);
        }
    }
    return done;
}
