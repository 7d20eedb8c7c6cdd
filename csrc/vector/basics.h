// Small steps on top of the primitives, and moving data between memory and lanes.
#pragma once
#include "search_constants.h"

#include <math.h>

// Capabilities that most ISAs lack: see primitives.h.
#ifndef HAS_FLOAT_LOOK_UP
#define HAS_FLOAT_LOOK_UP 0
#endif
#ifndef VECTOR_REGISTERS
#define VECTOR_REGISTERS 32
#endif
#ifndef HAS_ROTATE
#define HAS_ROTATE 0
#endif
#ifndef HAS_16_BIT_SUMS
#define HAS_16_BIT_SUMS 0
#endif
#ifndef HAS_PAIR_PRODUCTS
#define HAS_PAIR_PRODUCTS 0
#endif
#ifndef FLOAT_SUM_START
#define FLOAT_SUM_START 0
#endif

#if !HAS_16_BIT_SUMS
INLINE vi sums_times(sums s, int factor) { return i_mul(sums_total(s), i_set(factor)); }
INLINE sums sums_resume(vi start) { return sums_start(start); }
INLINE vi sums_difference(sums a, sums b) { return i_sub(sums_total(a), sums_total(b)); }
#endif

#define ALL_LANES ((1u << LANES) - 1)

// The same value, but the compiler must hold it in a register. Compilers for x86 would load it again for each
// use.
INLINE vi in_register(vi v) {
#if PQ_X86
    OPAQUE(v, "v");
#endif
    return v;
}

INLINE vf f_zero(void) { return f_set(0); }
INLINE vf f_abs(vf v) { return f_from_bits(i_and(f_bits(v), i_set(0x7fffffff))); }
INLINE vf f_negate(vf v) { return f_from_bits(i_xor(f_bits(v), i_set(0x80000000))); }
INLINE vi i_select(vm m, vi yes, vi no) { return f_bits(f_select(m, f_from_bits(yes), f_from_bits(no))); }
INLINE vm f_is_finite(vf v) { return f_less(f_abs(v), f_set(INFINITY)); }
INLINE vi b_set(int byte) { return i_set(0x01010101u * (uint8_t)byte); }
INLINE vi i_shift_right(vi v, int n) { return n > 0 ? i_right(v, n) : n < 0 ? i_left(v, -n) : v; }
INLINE vf f_from_half(vi bits) { return h_to_float(h_narrow(bits)); }
INLINE vf as_stored(vf scale) { return h_to_float(h_from_float(scale)); }

// Each lane's bytes are that lane of four[0], [1], [2] and [3], clamped to 0..255.
INLINE vi b_pack(const vi four[4]) {
    int order[LANES];
    EACH(i, LANES) order[i] = 0x0c080400 + 0x01010101 * (i % 4);
    return b_shuffle(b_narrow(four[0], four[1], four[2], four[3]), i_of(order));
}

// All the lanes of four[0], then of the others, as bytes clamped to -128..127.
INLINE vi signed_bytes(const vi four[4]) {
    return l128_interleave(b_narrow_signed(four[0], four[1], four[2], four[3]));
}

// The nearest whole number in low..high.
INLINE vf nearest(vf v, int low, int high) {
    return f_round(f_clamp(v, f_set((float)low), f_set((float)high)));
}

// 1 / scale, or 0 where that is not finite.
INLINE vf inverse(vf scale) {
    const vf v = f_div(f_set(1), scale);
    return f_select(f_is_finite(v), v, f_zero());
}

// mxfp4's scale, 2^(exponent - 128). The two smallest are subnormal, and only for them is that the larger.
INLINE vf power_of_two(vi exponent) {
    const vi subnormal = i_left(i_add(exponent, i_set(1)), 21),
             normal = i_left(i_sub(exponent, i_set(1)), 23);
    return f_from_bits(i_max(subnormal, normal));
}

// The codebook of `f` plus `zero_point`, in every 128-bit lane, for b_shuffle.
INLINE vi codebook_table(const pq_layout *f, int zero_point) {
    int words[LANES];
    EACH(i, LANES) {
        uint32_t word = 0;
        EACH(k, 4) word |= (uint32_t)(uint8_t)(f->codebook[i % 4 * 4 + k] + zero_point) << 8 * k;
        words[i] = (int)word;
    }
    return i_of(words);
}

// What the int8 kernels add to each weight's value, and the largest code that results.
INLINE int int8_zero_point(const pq_layout *f) { return is_wide(f) ? WIDE_ZERO_POINT : negative_range(f); }
INLINE int max_code_of(const pq_layout *f) {
    return is_wide(f) ? WIDE_CODES : negative_range(f) + positive_range(f);
}

// Stored codes, one to a byte, as their integer values plus `zero_point`.
INLINE vi with_zero_point(const pq_layout *f, vi codes, int zero_point) {
    if (f->codebook) return b_shuffle(codebook_table(f, zero_point), codes);
    if (f->codes.low.bits == 8) return zero_point ? i_xor(codes, b_set(zero_point)) : codes;
    return zero_point == f->codes.zero_point ? codes : b_sub(codes, b_set(f->codes.zero_point - zero_point));
}

// Four vectors of LANES_128 slices each, with four partial sums a slice -> one whole sum a lane.
// Lane j of 128-bit lane q has the sum from 128-bit lane q of parts[j].
INLINE vi slice_sums(const vi parts[4], int largest) {
    const vi pairs[2] = {l128_add_pairs(parts[0], parts[1], largest),
                         l128_add_pairs(parts[2], parts[3], largest)};
    return l128_add_pairs(pairs[0], pairs[1], 2 * largest);
}

// The sum of w times x over `count` vectors.
INLINE sums sum_of(const vi *w, const vi *x, int count, int max_code) {
    sums s = sums_start(i_set(0));
    EACH(i, count) s = sums_add(s, w[i], x[i], i, max_code);
    return s;
}
INLINE vi products(const vi *w, const vi *x, int count, int max_code) {
    return sums_total(sum_of(w, x, count, max_code));
}

INLINE vf load_floats(const uint8_t *p, pq_dtype dtype) {
    switch (dtype) {
    case PQ_FLOAT16: return h_to_float(h_load(p));
    case PQ_BFLOAT16: return f_from_bits(i_left(h_widen(h_load(p)), 16));
    case PQ_FLOAT64: return f_load_doubles(p);
    default: return f_load(p);
    }
}

INLINE void transpose(vi v[LANES]) {
    EACH(q, LANES_128) l128_transpose(v + 4 * q);
    EACH(i, 4) {
        vi across[LANES_128];
        EACH(q, LANES_128) across[q] = v[4 * q + i];
        l128_swap(across);
        EACH(q, LANES_128) v[4 * q + i] = across[q];
    }
}

// Lane r of words[i] is word i of the 16 bytes at p + r * stride.
INLINE void load_words(const uint8_t *p, size_t stride, vi words[4]) {
    EACH(r, 4) words[r] = l128_load(p + r * stride, 4 * stride);
    l128_transpose(words);
}

// Writes the low `bytes` bytes of lane r at p + r * stride.
INLINE void scatter_lanes(uint8_t *p, size_t stride, vi v, int bytes) {
    uint32_t lanes[LANES];
    i_store(lanes, v);
    const uint32_t *stored = lanes;
    OPAQUE(stored, "r"); // or gcc takes the vector apart in registers, which is slower than reloading
    EACH(r, LANES) memcpy(p + r * stride, stored + r, bytes);
}

// The reverse of load_words, for any `count` of words. It writes nothing else.
INLINE void store_words(uint8_t *p, size_t stride, const vi *words, int count) {
    if (count < 4) {
        EACH(i, count) scatter_lanes(p + 4 * i, stride, words[i], 4);
        return;
    }
    EACH(piece, (count + 3) / 4) {
        const int first = 4 * piece + 4 <= count ? 4 * piece : count - 4;
        vi rows[4];
        EACH(i, 4) rows[i] = words[first + i];
        l128_transpose(rows);
        EACH(r, 4) l128_store(p + r * stride + 4 * first, 4 * stride, rows[r]);
    }
}

INLINE vi load_columns_of(const uint8_t *p, pq_dtype dtype, size_t stride, int rows, int columns, vf *out) {
    vi largest = i_set(0);
    for (int c = 0; c < columns; c += LANES, p += LANES * dtype_bytes(dtype)) {
        vi v[LANES];
        EACH(r, LANES) v[r] = f_bits(load_floats(p + (r < rows ? r : 0) * stride, dtype));
        transpose(v);
        EACH(i, LANES) {
            out[c + i] = f_from_bits(v[i]);
            v[i] = i_and(v[i], i_set(0x7fffffff));
        }
        EACH(i, LANES / 2) largest = i_max(largest, i_max(v[2 * i], v[2 * i + 1]));
    }
    return largest;
}

// Lane r of out[c] is value c of row r. Lanes past `rows` repeat row 0. Returns each row's largest magnitude;
// compared as integers, a NaN is larger than any number, so it is never lost.
NOINLINE vf load_columns(const uint8_t *p, pq_dtype dtype, size_t stride, int rows, int columns, vf *out) {
    if (rows < LANES) return f_from_bits(load_columns_of(p, dtype, stride, rows, columns, out));
    switch (dtype) {
    case PQ_FLOAT16: return f_from_bits(load_columns_of(p, PQ_FLOAT16, stride, LANES, columns, out));
    case PQ_BFLOAT16: return f_from_bits(load_columns_of(p, PQ_BFLOAT16, stride, LANES, columns, out));
    case PQ_FLOAT64: return f_from_bits(load_columns_of(p, PQ_FLOAT64, stride, LANES, columns, out));
    default: return f_from_bits(load_columns_of(p, PQ_FLOAT32, stride, LANES, columns, out));
    }
}

// Not inlined: given a size that it knows, gcc uses string instructions, which are slow to start.
NOINLINE const uint8_t *padded(const uint8_t *p, size_t bytes, uint8_t *scratch, size_t room) {
    memset(scratch + bytes, 0, room - bytes);
    return memcpy(scratch, p, bytes);
}

INLINE void prefetch_bytes(const uint8_t *p, int count) {
    OPAQUE(p, "r"); // or gcc keeps a register for each line's address, and runs out
    EACH(line, (count + 63) / 64) prefetch(p + 64 * line);
}
