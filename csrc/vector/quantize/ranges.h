// Loading blocks of floats and finding their ranges. The floats stay as they lie; only the ranges are turned.
#pragma once
#include "vector/basics.h"

enum {

    TOGETHER = 4, // batches to load at a time, so that one's divisions hide behind the others'
};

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
    vi quads[2][LANES_128];
    vf sum[4] = {f_zero(), f_zero(), f_zero(), f_zero()};
    EACH(q, LANES_128) {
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
            l128_transpose(four[e]);
            quads[e][q] = outer_of(by_size ? LARGEST : e, four[e], 4);
        }
    }
    EACH(e, ends) l128_swap(quads[e]);
    out->max = f_from_bits(outer_of(by_size ? LARGEST : HIGHEST, quads[HIGHEST], LANES_128));
    out->min = by_size ? f_zero() : f_from_bits(outer_of(LOWEST, quads[LOWEST], LANES_128));
    return by_size ? out->max : f_add(f_add(sum[0], sum[1]), f_add(sum[2], sum[3]));
}

INLINE bool load_ranges(const uint8_t *p, pq_dtype dtype, int size, bool by_size, int count, ranged *out) {
    const size_t bytes = LANES * size * dtype_bytes(dtype);
    const uint8_t *ahead = p + PREFETCH_BYTES;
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
