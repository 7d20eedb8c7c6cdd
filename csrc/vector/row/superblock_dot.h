// A row of superblocks times a q8_k row. That has one scale for 256 codes, and brings the sum of each 16, so
// a block's whole sum is formed in integers. A vector holds consecutive columns.
#pragma once
#include "unpack.h"

enum {
    BLOCK_SLICES = MAX_BLOCK / SLICE,
    SUB_VECTORS = (BLOCK_SLICES + LANES - 1) / LANES,
    SUB_COPIES = SUB_VECTORS * LANES / BLOCK_SLICES,
};

// A block's sub-scales or mins, a word for each 16 columns, as q8_k has its sums. 16 lanes hold them twice.
typedef struct {
    vi words[SUB_VECTORS];
    vi bytes; // only for SUBS_IN_12_BYTES: what unpack_12_bytes gave
} block_subs;

// All the sub-scales and mins of q4_k or q5_k at once, from the bytes B0 to B11 that sub_field draws:
//     low bits   | B0..B3 & 0x3f | B8..B11 & 0x0f     | B4..B7 & 0x3f | B8..B11 >> 4 & 0x0f |
//     high bits  |               | B0..B3 >> 2 & 0x30 |               | B4..B7 >> 2 & 0x30  |
//     result     | s0 s1 s2 s3   | s4 s5 s6 s7        | m0 m1 m2 m3   | m4 m5 m6 m7         |
INLINE vi unpack_12_bytes(row_blocks a) {
    int at[LANES_128];
    EACH(q, LANES_128) at[q] = a.f->scales.sub.low.at;
    const vi packed = l128_gather(a.start, at, a.bytes);
    vi bytes = i_set(0);
    EACH(high, 2) {
        int order[LANES], shifts[LANES], masks[LANES];
        EACH(i, LANES) {
            const pq_field field = sub_field(a.f, i % 4 * 4, high);
            order[i] = 0x03020100 + 0x01010101 * (field.byte - at[0]);
            shifts[i] = high ? 2 : field.shift;
            masks[i] = 0x01010101 * (((1 << field.bits) - 1) << 4 * high);
        }
        bytes = i_or(bytes, i_and(right_each(b_shuffle(packed, i_of(order)), shifts, 0), i_of(masks)));
    }
    return bytes;
}

INLINE block_subs load_subs(row_blocks a, sub_list list) {
    const bool is_12_bytes = a.f->scales.sub_packing == SUBS_IN_12_BYTES;
    block_subs subs = {.bytes = is_12_bytes ? unpack_12_bytes(a) : i_set(0)};
    EACH(v, SUB_VECTORS) {
        lane_columns lanes;
        int order[LANES];
        EACH(i, LANES) {
            const int slice = (v * LANES + i) % BLOCK_SLICES;
            lanes.of[i] = slice * SLICE;
            order[i] = 0x01010101 * (slice + (int)list * BLOCK_SLICES);
        }
        subs.words[v] = is_12_bytes ? w_right_signed(b_shuffle(subs.bytes, i_of(order)), 8)
                                    : row_subs(a, &lanes, list, AS_WORD_PAIR);
    }
    return subs;
}

// SUB_COPIES times the sum of each word times its 16 codes of x, spread over the lanes.
INLINE vi times_x_sums(const block_subs *subs, const uint8_t *x) {
    vi total = i_set(0);
    EACH(v, SUB_VECTORS) {
        int at[LANES_128];
        EACH(q, LANES_128) at[q] = Q8_K_SUMS_AT + (v * VECTOR_BYTES + 16 * q) % 32;
        total = i_add(total, w_dot(l128_gather(x, at, Q8_K_BYTES), subs->words[v]));
    }
    return total;
}

// What scaled_products adds to each weight's value: 0 or a power of two.
INLINE int block_zero_point(const pq_layout *f) {
    return HAS_PAIR_PRODUCTS && is_wide(f) ? 0 : int8_zero_point(f);
}

#if HAS_PAIR_PRODUCTS
// The sub-scale of each word of the vector at `column`. For columns 32 to 63 of q6_k:
//     broadcast  | s0 s1 s2 s3 s4 s5 s6 s7 | s0 s1 s2 s3 s4 s5 s6 s7 |
//     shuffled   | s2 s2 s2 s2 s2 s2 s2 s2 | s3 s3 s3 s3 s3 s3 s3 s3 |
INLINE vi vector_sub_scales(const pq_layout *f, const block_subs *subs, int column) {
    int at[LANES_128], order[LANES];
    if (f->scales.sub_packing == SUBS_IN_12_BYTES) { // x86's shuffle gives 0 for an index of 0x80
        EACH(i, LANES) order[i] = (int)0x80008000 + 0x00010001 * ((column + 4 * i) / SLICE);
        return b_shuffle(subs->bytes, i_of(order));
    }
    const uint8_t *words = (const uint8_t *)subs->words;
    OPAQUE(words, "r"); // a broadcast from memory uses no vector unit
    if (f->group == SLICE && f->group >= VECTOR_BYTES) return i_set(read_u32(words + column / SLICE * 4));
    EACH(q, LANES_128) at[q] = column / 128 * 16;
    EACH(i, LANES) order[i] = 0x01000100 + 0x02020202 * (column % 128 / 16 + i / 4);
    return b_shuffle(l128_gather(words, at, sizeof subs->words), i_of(order));
}

// The sum of codes times sub-scales times x's codes, spread over the lanes. A pair of products is at most
// 2 * 63 * 128. A wide codebook takes x's signs, since it never holds -128: 2 * 127 * 128 = 32512.
INLINE vi scaled_products(row_blocks a, const block_subs *subs, const uint8_t *x) {
    vi total = i_set(0);
    EACH(v, MAX_BLOCK / VECTOR_BYTES) {
        const int column = v * VECTOR_BYTES;
        const vi w = row_codes(a, column, 16, block_zero_point(a.f)), codes = i_load(x + column);
        const vi held = in_register(codes);
        const vi pairs =
            is_wide(a.f) ? b_pair_products(b_abs(held), b_times_sign(w, held)) : b_pair_products(w, codes);
        total = i_add(total, w_dot(pairs, vector_sub_scales(a.f, subs, column)));
    }
    return total;
}
#else
// The same with 32-bit sums and vectors of 16 bytes.
INLINE vi scaled_products(row_blocks a, const block_subs *subs, const uint8_t *x) {
    const int count = a.f->group / 16;   // vectors
    int32_t sub_scales[2][BLOCK_SLICES]; // of each slice's first and last 16 columns
    EACH(part, 2)
        EACH(v, SUB_VECTORS)
            i_store(&sub_scales[part][v * LANES], i_right_signed(i_left(subs->words[v], 16 - 16 * part), 16));
    vi totals[2] = {i_set(0), i_set(0)};
    EACH(group, groups_of(a.f)) {
        const int column = group * a.f->group;
        vi w[2], codes[2];
        EACH(i, count) {
            w[i] = row_codes(a, column + 16 * i, 16, block_zero_point(a.f));
            codes[i] = i_load(x + column + 16 * i);
        }
        const vi sub_scale = i_set(sub_scales[count == 1 ? group % 2 : 1][column / SLICE]);
        totals[group % 2] =
            i_add(totals[group % 2], i_mul(products(w, codes, count, max_code_of(a.f)), sub_scale));
    }
    return i_add(totals[0], totals[1]);
}
#endif

INLINE vf spread_lane(const vf *v, int lane) {
#if PQ_X86
    OPAQUE(v, "r");
#endif
    return f_set(read_f32((const float *)v + lane));
}

// The sum of all lanes, in each.
INLINE vi lane_total(vi v) {
    EACH(level, 2) {
        int order[LANES];
        EACH(i, LANES) order[i] = 0x03020100 + 0x04040404 * ((i % 4) ^ (1 << level));
        v = i_add(v, b_shuffle(v, i_of(order)));
    }
    vi across[LANES_128], total = i_set(0);
    EACH(q, LANES_128) across[q] = v;
    l128_swap(across);
    EACH(q, LANES_128) total = i_add(total, across[q]);
    return total;
}

// The zero point comes off in other lanes than it went into, so lanes cancel each other, and the rounding is
// that of the unsigned codes. linear promises less error than that, so `in_matrix` adds the lanes as integers
// (256 * 32 * 128 * 127 < 2^27). It also prefetches the rows that follow.
INLINE float dot_q8_k(const pq_layout *f, const uint8_t *row, const uint8_t *x, size_t columns,
                      bool in_matrix) {
    const int zero_point = block_zero_point(f);
    const bool adds_lanes = in_matrix && zero_point;
    // One conversion takes in the block's scale and, beside it, its offset.
    const int converted = min_int(f->scales.at, f->bytes - 2 * LANES);
    vf total = f_zero(), mins_total = f_zero();
    for (size_t left = columns / MAX_BLOCK; left; left--, row += f->bytes, x += Q8_K_BYTES) {
        if (in_matrix) prefetch_bytes(row + PREFETCH_BYTES, f->bytes);
        const row_blocks a = blocks_at(f, row, MAX_BLOCK);
        const block_subs subs = load_subs(a, SUB_SCALES);
        // A lane's sum is at most 64 products of a code, a sub-scale and x: 64 * 255 * 32 * 128 < 2^27.
        vi sum = scaled_products(a, &subs, x + Q8_K_CODES_AT);
        if (zero_point) sum = i_sub(sum, i_left(times_x_sums(&subs, x), lowest_bit(zero_point / SUB_COPIES)));
        if (adds_lanes) sum = lane_total(sum);
        const vf scales = f_mul(h_to_float(h_load(row + converted)), f_set(read_f32(x)));
        total = f_fma(f_from_int(sum), spread_lane(&scales, (f->scales.at - converted) / 2), total);
        if (!has_offset(f)) continue;
        const block_subs mins = load_subs(a, MINS);
        const vf offset = spread_lane(&scales, (f->scales.offset_at - converted) / 2);
        mins_total = f_fma(f_from_int(times_x_sums(&mins, x)), offset, mins_total);
    }
    if (has_offset(f)) total = f_fma(mins_total, f_set(-1.0f / SUB_COPIES), total);
    return adds_lanes ? f_sum(total) / LANES : f_sum(total);
}
