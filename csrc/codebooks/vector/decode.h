// Decodes a panel's blocks to bit planes, with one row in each lane: a grid format to one of
// PQ_DECODED_LAYOUTS, and tq1_0 to tq2_0. All else that is done with these formats starts from there.
#pragma once
#include "look_up.h"
#include "vector/panel/unpack.h"

// `count` bits from bit `at` of each row's block, moved to bit `to`. They lie in one word.
INLINE vi panel_bits(const pq_layout *f, const uint8_t *block, int at, int count, int to) {
    const int from = 8 * byte_in_word(f, at / 8) + at % 8;
    return i_and(i_shift_right(panel_word(f, block, at / 8), from - to), i_set(((1u << count) - 1) << to));
}

// `count` numbers of a list from `first` on, the kth of them at bit to + k * step.
INLINE vi panel_numbers(const pq_layout *f, const uint8_t *block, pq_bit_list list, int first, int count,
                        int to, int step) {
    vi joined = i_set(0);
    EACH(k, count)
        joined = i_or(joined, panel_bits(f, block, bit_position(list, first + k), list.bits, to + k * step));
    return joined;
}

// Numbers `i` and `i + 2` of a list, at bit `to` of the low and the high 16 bits.
INLINE vi panel_pair(const pq_layout *f, const uint8_t *block, pq_bit_list list, int i, int to) {
    const int at = bit_position(list, i), apart = bit_position(list, i + 2) - at;
    const vi mask = i_set(0x00010001 * ((1 << list.bits) - 1) << to);
    if (apart > 16)
        return i_or(panel_bits(f, block, at, list.bits, to),
                    panel_bits(f, block, at + apart, list.bits, 16 + to));
    if (apart == 16) return i_and(i_shift_right(panel_word(f, block, at / 8), at % 16 - to), mask);
    // They share 16 bits of the block with other pairs, so the compiler puts these two copies together once
    // for all.
    const vi half = panel_bits(f, block, at / 16 * 16, 16, 0),
             copies = i_or(half, i_left(i_right(half, apart), 16));
    return i_and(i_shift_right(copies, at % 16 - to), mask);
}

// The sign bytes of a slice's four runs of 8 weights.
INLINE vi slice_signs(const pq_layout *f, const uint8_t *block, int slice) {
    const pq_bit_list list = f->grid->signs;
    if (f->grid->sign_rule == FREE_SIGNS) return panel_word(f, block, list.at / 8 + 4 * slice);
    if (f->grid->sign_rule == SHIFT_SIGNS) {
        const int at = bit_position(list, slice);
        if (f->grid->shift_group == SLICE) return i_right_signed(panel_bits(f, block, at, 1, 31), 31);
        return b_sub(i_set(0), panel_numbers(f, block, list, 4 * slice, 4, 0, 8));
    }
    const vi sevens = panel_numbers(f, block, list, 4 * slice, 4, 0, 8);
    int top_bit_if_odd[LANES];
    EACH(r, LANES) top_bit_if_odd[r] = (int)(r % 4 % 3 ? 0x80000080 : 0x00808000);
    return i_or(sevens, b_shuffle(i_of(top_bit_if_odd), i_and(i_xor(sevens, i_right(sevens, 4)), b_set(15))));
}

INLINE void decode_grid_block(const pq_layout *f, const pq_grid *grid, const uint8_t *block, vi *out) {
    const pq_grid_format *g = f->grid;
    vi indices[GRID_BLOCK / 8], signs[GRID_BLOCK / SLICE];
    EACH(v, GRID_BLOCK / dimensions_of(g) / 2) {
        const int first = v / 2 * 4 + v % 2;
        indices[v] = panel_pair(f, block, g->index_low, first, 0);
        if (g->index_high.bits)
            indices[v] = i_or(indices[v], panel_pair(f, block, g->index_high, first, g->index_low.bits));
    }
    EACH(slice, GRID_BLOCK / SLICE) signs[slice] = slice_signs(f, block, slice);
    const vf scale = tail_bytes(f) ? panel_block_scale(f, block)
                                   : f_from_half(panel_numbers(f, block, g->scale, 0, 4, 0, 4));
    out[0] = f_bits(f_mul(scale, f_set(g->unit)));
    EACH(word, groups_of(f) / 4)
        out[1 + word] = i_or(panel_numbers(f, block, g->sub_scales, 4 * word, 4, 1, 8), b_set(1));
    look_up_codewords(grid, indices, signs, out + 1 + groups_of(f) / 4);
}

// A byte of tq1_0 is a fraction of 256, and times 3 it has the next trit in the lead. 128 is added, so that
// bytes can be compared as signed; times 3, that stays 128.
INLINE void load_fractions(const pq_layout *f, const uint8_t *block, int byte, vi fractions[5]) {
    fractions[0] = i_xor(panel_word(f, block, byte), b_set(128));
    EACH(k, 4) fractions[k + 1] = b_add(b_add(fractions[k], fractions[k]), fractions[k]);
}

// The leading trits of four vectors of fractions as pairs of bits, the first lowest.
INLINE vi leading_trits(vi a, vi b, vi c, vi d) {
    const vi highest_first[4] = {d, c, b, a};
    vi word = i_set(0);
    EACH(k, 4) {
        word = b_sub(i_left(word, 2), b_less(b_set(85 - 128), highest_first[k]));
        word = b_sub(word, b_less(b_set(170 - 128), highest_first[k]));
    }
    return word;
}

// Word i of tq2_0's first 32 bytes has weights 4 * i + 32 * k, which are the first four trits of tq1_0's word
// i. Word i of its last 32 has their fifth trit, and then every other trit of word 8 + i % 4, or at last of
// word 12.
INLINE void decode_tq1_0_block(const pq_layout *f, const uint8_t *block, uint8_t *out) {
    vi last[5];
    load_fractions(f, block, 48, last);
    EACH(i, 4) {
        vi middle[5], first[5];
        load_fractions(f, block, 32 + 4 * i, middle);
        EACH(half, 2) {
            uint8_t *word = out + (4 * half + i) * VECTOR_BYTES;
            load_fractions(f, block, 16 * half + 4 * i, first);
            i_store(word, leading_trits(first[0], first[1], first[2], first[3]));
            i_store(word + 8 * VECTOR_BYTES,
                    leading_trits(first[4], middle[half], middle[2 + half], half ? last[i] : middle[4]));
        }
    }
    h_store(out + 16 * VECTOR_BYTES, h_load(block + f->scales.at * LANES));
}

typedef void panel_decoder(const uint8_t *panel, size_t blocks, uint8_t *out);

// `to` is the layout that `f` decodes to. `out` is aligned for a grid format.
INLINE void decode_panel(const pq_layout *f, const pq_layout *to, const uint8_t *block, size_t blocks,
                         uint8_t *out) {
    const pq_grid *grid = f->grid ? pq_grid_of(f->grid->grid) : NULL;
    for (; blocks; blocks--, block += panel_block_bytes(f), out += panel_block_bytes(to)) {
        prefetch_bytes(block + PREFETCH_BYTES / 2, panel_block_bytes(f));
        if (f->grid)
            decode_grid_block(f, grid, block, (vi *)out);
        else
            decode_tq1_0_block(f, block, out);
    }
}
