// Loading blocks of floats and finding their ranges. Only the ranges are transposed into lanes.
#pragma once
#include "vector/basics.h"

enum { BATCHES_AT_ONCE = 64 / LANES }; // so that their divisions overlap

// LANES blocks, as float32.
typedef struct {
    vf min, max;      // a block to a lane
    const uint8_t *x; // one block after another: the source itself if that is float32, or else `converted`
    vf converted[MAX_PLAIN_BLOCK];
} loaded_batch;

INLINE vf vector_at(const uint8_t *x, int index) { return f_load(x + index * VECTOR_BYTES); }

// Magnitudes are compared as integers, which keeps a NaN: its bits are above those of any number.
typedef enum { MAXIMUM, MINIMUM, LARGEST_MAGNITUDE } reduction;

INLINE vi reduce_pair(reduction kind, vi a, vi b) {
    if (kind == LARGEST_MAGNITUDE) return i_max(a, b);
    const vf x = f_from_bits(a), y = f_from_bits(b);
    return f_bits(kind == MAXIMUM ? f_max(x, y) : f_min(x, y));
}

// Of 1, 2 or 4 vectors, lane by lane.
INLINE vi reduce(reduction kind, const vi *v, int count) {
    const vi first = count == 1 ? v[0] : reduce_pair(kind, v[0], v[1]);
    return count == 4 ? reduce_pair(kind, first, reduce_pair(kind, v[2], v[3])) : first;
}

// Returns a vector that is not finite if any value is not, or if some are far too large to quantize.
// `magnitudes` is quicker, and gives a range from 0 to the largest magnitude.
INLINE vf load_batch(const uint8_t *p, pq_dtype dtype, int size, bool magnitudes, const uint8_t *ahead,
                     loaded_batch *out) {
    const int vectors = size / LANES, bytes = size * (int)dtype_bytes(dtype), ends = magnitudes ? 1 : 2;
    const reduction kinds[2] = {magnitudes ? LARGEST_MAGNITUDE : MAXIMUM, MINIMUM};
    vi partial[2][LANES_128]; // for each end of the range and each four blocks
    vf products[4] = {f_zero(), f_zero(), f_zero(), f_zero()}; // one multiply-add tests two vectors
    EACH(q, LANES_128) {
        vi four[2][4];
        prefetch_bytes(ahead + 2 * q * bytes, 2 * bytes);
        EACH(r, 4) {
            const int block = 4 * q + r;
            vf previous = f_set(1);
            EACH(i, vectors) {
                const vf x = load_floats(p + block * bytes + i * LANES * dtype_bytes(dtype), dtype);
                if (dtype != PQ_FLOAT32) out->converted[block * vectors + i] = x;
                if (!magnitudes && (i % 2 || vectors == 1)) products[r] = f_fma(previous, x, products[r]);
                previous = x;
                const vi bits = f_bits(magnitudes ? f_abs(x) : x);
                EACH(e, ends) four[e][r] = i ? reduce_pair(kinds[e], four[e][r], bits) : bits;
            }
        }
        EACH(e, ends) {
            l128_transpose(four[e]);
            partial[e][q] = reduce(kinds[e], four[e], 4);
        }
    }
    EACH(e, ends) l128_swap(partial[e]);
    out->x = dtype == PQ_FLOAT32 ? p : (const uint8_t *)out->converted;
    out->max = f_from_bits(reduce(kinds[0], partial[0], LANES_128));
    out->min = magnitudes ? f_zero() : f_from_bits(reduce(MINIMUM, partial[1], LANES_128));
    return magnitudes ? out->max : f_add(f_add(products[0], products[1]), f_add(products[2], products[3]));
}

INLINE bool load_batches_of(const uint8_t *p, pq_dtype dtype, int size, bool magnitudes, int count,
                            loaded_batch *out) {
    const size_t bytes = LANES * size * dtype_bytes(dtype);
    const uint8_t *ahead = p + PREFETCH_BYTES;
    vf sum = f_zero();
    for (; count; count--, p += bytes, ahead += bytes / 2, out++) {
        switch (dtype) {
        case PQ_FLOAT16: sum = f_add(sum, load_batch(p, PQ_FLOAT16, size, magnitudes, ahead, out)); break;
        case PQ_BFLOAT16: sum = f_add(sum, load_batch(p, PQ_BFLOAT16, size, magnitudes, ahead, out)); break;
        case PQ_FLOAT64: sum = f_add(sum, load_batch(p, PQ_FLOAT64, size, magnitudes, ahead, out)); break;
        default: sum = f_add(sum, load_batch(p, PQ_FLOAT32, size, magnitudes, ahead, out));
        }
    }
    return m_bits(f_is_finite(sum)) == ALL_LANES;
}

// Loads `count` batches of blocks of `size` values, and returns false if any value may not be finite. It
// prefetches half as many bytes as it reads.
NOINLINE bool load_batches(const uint8_t *p, pq_dtype dtype, int size, bool magnitudes, int count,
                           loaded_batch *out) {
    if (size == 16) return load_batches_of(p, dtype, 16, false, count, out);
    if (size == 64) return load_batches_of(p, dtype, 64, false, count, out);
    return magnitudes ? load_batches_of(p, dtype, 32, true, count, out)
                      : load_batches_of(p, dtype, 32, false, count, out);
}
