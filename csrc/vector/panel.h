// The unpacker for work down a panel, with one row in each lane, and making panels (see kernels.h).
#pragma once
#include "batch.h"

INLINE int panel_block_bytes(const pq_layout *f) { return f->bytes * LANES; }

INLINE void pack(const pq_layout *f, const uint8_t *rows, size_t stride, size_t blocks, uint8_t *panel) {
    for (size_t b = 0; b < blocks; b++, rows += f->bytes, panel += panel_block_bytes(f)) {
        const uint8_t *p = rows + words_at(f);
        uint8_t *out = panel + words_at(f) * LANES;
        const int squares = words_of(f) / LANES;
        ROLLED for (int square = 0; square < squares; square++) {
            vi words[LANES];
            EACH(r, LANES) words[r] = i_load(p + r * stride + square * VECTOR_BYTES);
            transpose(words);
            EACH(i, LANES) i_store(out + (square * LANES + i) * VECTOR_BYTES, words[i]);
        }
        EACH(piece, (words_of(f) % LANES + 3) / 4) {
            const int first = squares * LANES + 4 * piece;
            vi words[4];
            load_words(p + 4 * first, stride, words);
            EACH(i, 4)
                if (first + i < words_of(f)) i_store(out + (first + i) * VECTOR_BYTES, words[i]);
        }
        EACH(r, loose_bytes(f) ? LANES : 0)
            memcpy(panel + f->scale_at * LANES + r * loose_bytes(f), rows + r * stride + f->scale_at,
                   loose_bytes(f));
    }
}

// The loose scales of one block, as they are stored.
INLINE vi panel_loose(const pq_layout *f, const uint8_t *block) {
    const uint8_t *p = block + f->scale_at * LANES;
    return loose_bytes(f) == 1 ? i_and(i_load_signed_bytes(p), i_set(0xff)) : h_widen(h_load(p));
}

INLINE void unpack(const pq_layout *f, const uint8_t *panel, size_t blocks, uint8_t *rows, size_t stride) {
    for (size_t b = 0; b < blocks; b++, panel += panel_block_bytes(f)) {
        vi words[MAX_BLOCK_BYTES / 4];
        EACH(i, words_of(f)) words[i] = i_load(panel + words_at(f) * LANES + i * VECTOR_BYTES);
        store_blocks(f, words, loose_bytes(f) ? panel_loose(f, panel) : i_set(0), rows + b * f->bytes,
                     stride);
    }
}

// The word that holds byte `byte` of each row's block.
INLINE vi panel_word(const pq_layout *f, const uint8_t *block, int byte) {
    return i_load(block + (byte - (byte - words_at(f)) % 4) * LANES);
}
INLINE int bit_in_word(const pq_layout *f, int byte) { return 8 * ((byte - words_at(f)) % 4); }

// A block of 256 is worked through `length` columns at a time, in a loop that stays rolled to keep the code
// small. So `start` varies at run time, and `length` is a constant.
typedef struct {
    int start, length;
    bool loads_once; // x86 would otherwise read a word again for each field in it
} stretch;

// Adds one plane's bits to `codes`, from bit `up` on, for four columns at `column` within the stretch.
INLINE vi add_panel_plane(const pq_layout *f, pq_plane plane, int up, const uint8_t *block, stretch at,
                          int column, vi codes) {
    const pq_field outer = field_of(plane, at.start), inner = field_of(plane, column);
    vi word = panel_word(f, block + (outer.byte - plane.at) * LANES, inner.byte);
#if PQ_X86
    if (at.loads_once) OPAQUE(word, "v");
#endif
    const int mask = (1 << plane.bits) - 1;
    if (plane.bits == 8) return word;
    if (plane.run == 1) { // the four are in one byte: copy it to all four, and test each one's own bits
        int order[LANES];
        uint32_t first_bits = 0;
        EACH(r, LANES) order[r] = 0x01010101 * (r % 4 * 4 + bit_in_word(f, inner.byte) / 8);
        EACH(k, 4) first_bits |= 1u << (8 * k + inner.shift + k * plane.bits);
        const vi bytes = b_shuffle(word, i_of(order));
        EACH(bit, plane.bits)
            codes = b_or_where(codes, bytes, i_set(first_bits << bit), b_set(1 << (up + bit)));
        return codes;
    }
    if (plane.run * 8 <= at.length * plane.bits) // every stretch starts at bit 0
        return up ? i_or(codes, i_and(i_shift_right(word, inner.shift - up), b_set(mask << up)))
                  : b_field(word, inner.shift, plane.bits);
    const int shift = outer.shift + inner.shift;
    if (plane.bits == 1) return b_or_where(codes, word, b_set(1 << shift), b_set(1 << up));
    return i_or(codes, i_and(i_shift_right(i_right_by(word, shift), -up), b_set(mask << up)));
}

// Four columns' integer values plus bias_of(f), one to a byte.
INLINE vi panel_codes(const pq_layout *f, const uint8_t *block, stretch at, int column) {
    vi codes = add_panel_plane(f, f->codes.low, 0, block, at, column, i_set(0));
    if (f->codes.high.bits)
        codes = add_panel_plane(f, f->codes.high, f->codes.low.bits, block, at, column, codes);
    return biased(f, codes, bias_of(f));
}

INLINE vf panel_half(const pq_layout *f, const uint8_t *block, int byte) {
    const vi word = panel_word(f, block, byte);
    return f_from_half(bit_in_word(f, byte) ? i_right(word, 16) : i_and(word, i_set(0xffff)));
}

INLINE vi panel_field(const pq_layout *f, const uint8_t *block, pq_field field, int from, int up,
                      uint32_t repeat) {
    const vi moved = i_shift_right(panel_word(f, block, field.byte), from + field.shift - up);
    return i_and(moved, i_set(repeat * (((1u << field.bits) - 1) << up)));
}

INLINE vf panel_sub(const pq_layout *f, const uint8_t *block, int index) {
    const pq_field low = sub_field(f, index, false), high = sub_field(f, index, true);
    const int bit = bit_in_word(f, low.byte);
    if (low.bits == 8)
        return f_from_int(i_right_signed(i_shift_right(panel_word(f, block, low.byte), bit - 24), 24));
    // Along a run, four numbers are put together in one word, and the compiler shares that work among them.
    const bool in_fours = f->subs.low.run != 1;
    vi sub = panel_field(f, block, low, in_fours ? 0 : bit, 0, in_fours ? 0x01010101 : 1);
    if (high.bits)
        sub = i_or(sub, panel_field(f, block, high, in_fours ? 0 : bit_in_word(f, high.byte), low.bits,
                                    in_fours ? 0x01010101 : 1));
    if (in_fours) sub = bit == 24 ? i_right(sub, 24) : i_and(i_shift_right(sub, bit), i_set(0xff));
    return f_from_int(f->subs.zero ? i_sub(sub, i_set(f->subs.zero)) : sub);
}

typedef struct {
    vf scale[MAX_GROUPS], offset[MAX_GROUPS];
} group_scales;

INLINE void panel_scales(const pq_layout *f, const uint8_t *block, group_scales *out) {
    const vf scale = f->rule == BY_EXPONENT ? power_of_two(panel_loose(f, block))
                     : loose_bytes(f)       ? h_to_float(h_load(block + f->scale_at * LANES))
                                            : panel_half(f, block, f->scale_at);
    const vf offset = has_offset(f) ? panel_half(f, block, f->offset_at) : f_zero();
    EACH(g, groups_of(f)) {
        out->scale[g] = has_subs(f) ? f_mul(scale, panel_sub(f, block, g)) : scale;
        if (has_offset(f))
            out->offset[g] =
                has_subs(f) ? f_mul(f_negate(offset), panel_sub(f, block, groups_of(f) + g)) : offset;
    }
}

INLINE int stretch_length(const pq_layout *f, int wanted) { return f->size < wanted ? f->size : wanted; }
INLINE int group_at(const pq_layout *f, stretch at, int column) {
    return (int)((unsigned)at.start / f->group) + column / f->group;
}

// A stretch's share of the block at `block`.
INLINE void prefetch_stretch(const pq_layout *f, const uint8_t *block, stretch at) {
    const int share = panel_block_bytes(f) / (f->size / at.length);
    prefetch_bytes(block + (unsigned)at.start / at.length * share, share);
}

// An expanded panel has, for each span, a vector for each four codes, then the scales, then the offsets.
INLINE int expanded_bytes(const pq_layout *f) { return record_bytes(f) * LANES; }

INLINE void expand(const pq_layout *f, const uint8_t *block, size_t columns, uint8_t *out) {
    const int span = span_of(f), length = stretch_length(f, 2 * SLICE);
    for (size_t left = columns / f->size; left; left--, block += panel_block_bytes(f)) {
        group_scales scales;
        panel_scales(f, block, &scales);
        ROLLED for (stretch at = {.length = length}; at.start < f->size; at.start += length) {
            prefetch_stretch(f, block + READ_AHEAD, at);
            EACH(s, length / span) {
                const int group = group_at(f, at, s * span);
                EACH(i, span / 4)
                    i_store(out + i * VECTOR_BYTES, panel_codes(f, block, at, s * span + 4 * i));
                f_store(out + span * LANES, scales.scale[group]);
                if (has_offset(f)) f_store(out + span * LANES + VECTOR_BYTES, scales.offset[group]);
                out += expanded_bytes(f);
            }
        }
    }
}
