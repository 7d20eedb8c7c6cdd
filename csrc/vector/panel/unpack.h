// The unpacker for work down a panel, with one row in each lane. It gives four columns at a time:
//     | a0 a1 a2 a3 | b0 b1 b2 b3 | c0 c1 c2 c3 | d0 d1 d2 d3 |      for rows a to d, a byte each
#pragma once
#include "codebooks/vector/ue4m3.h"
#include "vector/basics.h"

INLINE int panel_block_bytes(const pq_layout *f) { return f->bytes * LANES; }

// The word that holds byte `byte` of each row's block, and where in the word that byte is.
INLINE vi panel_word(const pq_layout *f, const uint8_t *block, int byte) {
    return i_load(block + (byte - (byte - words_at(f)) % 4) * LANES);
}
INLINE int byte_in_word(const pq_layout *f, int byte) { return (byte - words_at(f)) % 4; }

// The tail bytes of each row's block, as they are stored.
INLINE vi panel_tail(const pq_layout *f, const uint8_t *block) {
    const uint8_t *p = block + f->scales.at * LANES;
    return tail_bytes(f) == 1 ? i_and(i_load_signed_bytes(p), i_set(0xff)) : h_widen(h_load(p));
}

// ---- Codes

// The columns that one pass of a loop over a block takes. The loop stays rolled, to keep the code small, so
// `start` varies at run time and `length` is a constant.
typedef struct {
    int start, length;
    bool loads_once; // keeps a word in a register, where x86 would load it again for each of its fields
} k_unroll;

INLINE k_unroll first_k_unroll(const pq_layout *f, int length) {
    return (k_unroll){.length = min_int(f->size, length)};
}
INLINE int group_at(const pq_layout *f, k_unroll at, int column) {
    return (int)((unsigned)at.start / f->group) + column / f->group;
}

// Adds one plane's bits to `codes`, from bit `up` on, for four columns at `column` within the K-unroll.
INLINE vi add_panel_plane(const pq_layout *f, pq_plane plane, int up, const uint8_t *block, k_unroll at,
                          int column, vi codes) {
    const pq_field outer = field_of(plane, at.start), inner = field_of(plane, column);
    vi word = panel_word(f, block + (outer.byte - plane.at) * LANES, inner.byte);
    if (at.loads_once) word = in_register(word);
    const int mask = (1 << plane.bits) - 1;
    if (plane.bits == 8) return word;
    if (plane.run == 1) {
        // The four columns share a byte. For columns 8 to 11 of q5_0's top bits, in each lane:
        //     word       | B0 B1 B2 B3 |
        //     shuffled   | B1 B1 B1 B1 |
        //     tested by  |  1  2  4  8 |
        int order[LANES];
        uint32_t first_bits = 0;
        EACH(r, LANES) order[r] = 0x01010101 * (r % 4 * 4 + byte_in_word(f, inner.byte));
        EACH(k, 4) first_bits |= 1u << (8 * k + inner.shift + k * plane.bits);
        const vi bytes = b_shuffle(word, i_of(order));
        EACH(bit, plane.bits)
            codes = b_or_where(codes, bytes, i_set(first_bits << bit), b_set(1 << (up + bit)));
        return codes;
    }
    // Otherwise the word's four bytes are the four columns, at one shift. For q4_0's first word:
    //     | c16:c0 c17:c1 c18:c2 c19:c3 |      high nibble : low nibble
    const bool shift_is_constant = plane.run * 8 <= at.length * plane.bits; // each pass starts at bit 0
    if (shift_is_constant)
        return up ? i_or(codes, i_and(i_shift_right(word, inner.shift - up), b_set(mask << up)))
                  : b_field(word, inner.shift, plane.bits);
    const int shift = outer.shift + inner.shift;
    if (plane.bits == 1) return b_or_where(codes, word, b_set(1 << shift), b_set(1 << up));
    return i_or(codes, i_and(i_shift_right(i_right_by(word, shift), -up), b_set(mask << up)));
}

// Four columns' values plus int8_zero_point(f), one to a byte.
INLINE vi panel_codes(const pq_layout *f, const uint8_t *block, k_unroll at, int column) {
    vi codes = add_panel_plane(f, f->codes.low, 0, block, at, column, i_set(0));
    if (f->codes.high.bits)
        codes = add_panel_plane(f, f->codes.high, f->codes.low.bits, block, at, column, codes);
    return with_zero_point(f, codes, int8_zero_point(f));
}

// ---- Scales

INLINE vf panel_float16(const pq_layout *f, const uint8_t *block, int byte) {
    const vi word = panel_word(f, block, byte);
    return f_from_half(byte_in_word(f, byte) ? i_right(word, 16) : i_and(word, i_set(0xffff)));
}

INLINE vf panel_block_scale(const pq_layout *f, const uint8_t *block) {
    if (has_e8m0_scale(f)) return power_of_two(panel_tail(f, block));
    if (f->scales.type == SCALE_FLOAT32) return f_from_bits(panel_word(f, block, f->scales.at));
    return tail_bytes(f) ? h_to_float(h_load(block + f->scales.at * LANES))
                         : panel_float16(f, block, f->scales.at);
}

// A signed byte of each lane.
typedef struct {
    vi word;
    int byte;
} lane_byte;

// A field's bits, moved to bit `up` of byte `byte`, and the same bits of the word's other bytes beside them.
INLINE vi panel_field(const pq_layout *f, const uint8_t *block, pq_field field, int byte, int up) {
    const int from = 8 * (byte_in_word(f, field.byte) - byte) + field.shift;
    return i_and(i_shift_right(panel_word(f, block, field.byte), from - up),
                 b_set(((1 << field.bits) - 1) << up));
}

// iq4_xs has the top bit pairs of its eight sub-scales in order, in two bytes. This moves those of the even
// or odd groups (`odd` 0 or 1) to bit 4 of four bytes:
//     | 3 2 1 0 | 7 6 5 4 |  ->  | 3 2 1 0 | 3 2 1 0 | 7 6 5 4 | 7 6 5 4 |  ->  | 0 | 2 | 4 | 6 |
INLINE vi alternate_bit_pairs(const pq_layout *f, const uint8_t *block, int byte, int odd) {
    int order[LANES];
    EACH(r, LANES) order[r] = 0x01010101 * (r % 4 * 4 + byte_in_word(f, byte)) + 0x01010000;
    const vi doubled = b_shuffle(panel_word(f, block, byte), i_of(order));
    return i_or(i_and(i_left(doubled, 4 - 2 * odd), i_set(0x00300030)),
                i_and(i_shift_right(doubled, 2 * odd), i_set(0x30003000)));
}

// The sub-scale of group `index` or, past the last group, a min. Neighbours in a run have the same word, so
// the compiler puts four of them together at once.
INLINE lane_byte panel_sub(const pq_layout *f, const uint8_t *block, int index) {
    const pq_field low = sub_field(f, index, false), high = sub_field(f, index, true);
    const int byte = byte_in_word(f, low.byte);
    if (low.bits == 8) return (lane_byte){panel_word(f, block, low.byte), byte};
    vi word = panel_field(f, block, low, byte, 0);
    if (f->scales.sub.high.run == 1)
        word = i_or(word, alternate_bit_pairs(f, block, f->scales.sub.high.at, index % 2));
    else if (high.bits)
        word = i_or(word, panel_field(f, block, high, byte, low.bits));
    return (lane_byte){b_sub(word, b_set(f->scales.sub.zero_point)), byte};
}

INLINE vf byte_to_float(lane_byte b) {
    return f_from_int(i_right_signed(i_shift_right(b.word, 8 * b.byte - 24), 24));
}

// Each group's scale and offset, as floats.
typedef struct {
    vf scale[MAX_GROUPS], offset[MAX_GROUPS];
} group_scales;

INLINE void panel_scales(const pq_layout *f, const uint8_t *block, group_scales *out) {
    if (has_ue4m3_scales(f)) {
        EACH(g, groups_of(f))
            out->scale[g] = from_ue4m3(i_and(i_right(panel_word(f, block, f->scales.at), 8 * g), i_set(255)));
        return;
    }
    const vf scale = panel_block_scale(f, block);
    const vf offset = has_offset(f) ? panel_float16(f, block, f->scales.offset_at) : f_zero();
    EACH(g, groups_of(f)) {
        out->scale[g] = has_sub_scales(f) ? f_mul(scale, byte_to_float(panel_sub(f, block, g))) : scale;
        if (!has_offset(f)) continue;
        out->offset[g] = has_sub_scales(f)
                             ? f_mul(f_negate(offset), byte_to_float(panel_sub(f, block, groups_of(f) + g)))
                             : offset;
    }
}

// ---- Int8 panels

// Prefetches one K-unroll's share of the block at `block`.
INLINE void prefetch_k_unroll(const pq_layout *f, const uint8_t *block, k_unroll at) {
    const int share = panel_block_bytes(f) / (f->size / at.length);
    prefetch_bytes(block + (unsigned)at.start / at.length * share, share);
}

// An int8 panel has, for each group of up to 32 columns: | a vector for each four columns | scale | offset |
INLINE int int8_scale_at(const pq_layout *f) { return slice_group(f) * LANES; }
INLINE int int8_group_bytes(const pq_layout *f) { return int8_scale_at(f) + 2 * VECTOR_BYTES; }

INLINE void unpack_to_int8(const pq_layout *f, const uint8_t *block, size_t columns, uint8_t *out) {
    const int group = slice_group(f);
    for (size_t left = columns / f->size; left; left--, block += panel_block_bytes(f)) {
        group_scales scales;
        panel_scales(f, block, &scales);
        ROLLED for (k_unroll at = first_k_unroll(f, 2 * SLICE); at.start < f->size; at.start += at.length) {
            prefetch_k_unroll(f, block + PREFETCH_BYTES, at);
            EACH(g, at.length / group) {
                const int index = group_at(f, at, g * group);
                EACH(i, group / 4)
                    i_store(out + i * VECTOR_BYTES, panel_codes(f, block, at, g * group + 4 * i));
                f_store(out + int8_scale_at(f), scales.scale[index]);
                if (has_offset(f)) f_store(out + int8_scale_at(f) + VECTOR_BYTES, scales.offset[index]);
                out += int8_group_bytes(f);
            }
        }
    }
}
