// A batch is LANES blocks, one in each lane. This file has its fields, and writes them in a format's layout.
#pragma once
#include "vector/basics.h"

typedef struct {
    vf *x;                   // the weights
    vf largest;              // their largest magnitude
    const float *importance; // NULL, or that of the block's columns
    vi scale, offset;        // as stored
    vi subs[2 * MAX_GROUPS]; // the sub-scales, then the mins, as stored
    vi *codes;               // a code above the top one, or below 0, is clamped when it is written
} batch;

// Writes the scale of a block whose size is not a multiple of 4 bytes. It lies before or after the words.
INLINE void store_tail_scales(const pq_layout *f, vi scale, uint8_t *out, size_t stride) {
    scatter_lanes(out + f->scales.at, stride, scale, tail_bytes(f));
}

// Writes each lane's block: its 32-bit words, and its scale if that is not among them.
INLINE void store_blocks(const pq_layout *f, const vi *words, vi scale, uint8_t *out, size_t stride) {
    store_words(out + words_at(f), stride, words, words_of(f));
    if (tail_bytes(f)) store_tail_scales(f, scale, out, stride);
}

// Sets each lane's `value` in its block's words, starting at bit `shift` of the block's byte `byte`.
INLINE void put_bits(const pq_layout *f, vi *words, int byte, int shift, vi value) {
    const int at = byte - words_at(f);
    words[at / 4] = i_or(words[at / 4], i_shift_right(value, -(8 * (at % 4) + shift)));
}

// Sets one bit plane of the four codes from number `first` on, which are a byte each of `codes`. The plane
// holds their bits from bit `from` up.
INLINE void put_codes(const pq_layout *f, vi *words, pq_plane plane, int from, int first, vi codes) {
    const pq_field field = field_of(plane, first);
    if (plane.bits == 8) codes = i_xor(codes, b_set(0x80));
    if (f->codes.high.bits) codes = i_and(i_shift_right(codes, from), b_set((1 << plane.bits) - 1));
    if (plane.run == 1) {
        // Neighbours share a byte, and one product gathers them in the top one. With 1 bit each:
        //     0000000d 0000000c 0000000b 0000000a  *  0x01020408  =  0000dcba ...
        uint32_t gather = 0;
        EACH(k, 4) gather |= 1u << (24 - 8 * k + plane.bits * k);
        codes = i_right(i_mul(codes, i_set(gather)), 24);
    }
    put_bits(f, words, field.byte, field.shift, codes);
}

INLINE void put_sub_scales(const pq_layout *f, vi *words, const vi *subs) {
    EACH(i, groups_of(f) * (1 + has_offset(f))) {
        const pq_field low = sub_field(f, i, false), high = sub_field(f, i, true);
        const vi sub = low.bits == 8 ? i_xor(subs[i], i_set(0x80)) : subs[i];
        put_bits(f, words, low.byte, low.shift, i_and(sub, i_set((1 << low.bits) - 1)));
        if (high.bits) put_bits(f, words, high.byte, high.shift, i_right(sub, low.bits));
    }
}

// Writes each lane's block. `codes` has four to a lane, a byte each, which are clamped to the top code here.
INLINE void encode(const pq_layout *f, vi scale, vi offset, const vi *subs, const vi *codes, uint8_t *out,
                   size_t stride) {
    vi words[MAX_BLOCK_BYTES / 4];
    EACH(i, words_of(f)) words[i] = i_set(0);
    if (!tail_bytes(f)) put_bits(f, words, f->scales.at, 0, scale);
    if (has_offset(f)) put_bits(f, words, f->scales.offset_at, 0, offset);
    if (has_sub_scales(f)) put_sub_scales(f, words, subs);
    EACH(i, f->size / 4) {
        const vi four = bits_of(f->codes) < 8 ? b_min(codes[i], b_set(top_of(f->codes))) : codes[i];
        put_codes(f, words, f->codes.low, 0, 4 * i, four);
        if (f->codes.high.bits) put_codes(f, words, f->codes.high, f->codes.low.bits, 4 * i, four);
    }
    store_blocks(f, words, scale, out, stride);
}

// Whether each lane's stored scale and offset are finite.
INLINE vm fits_float16(const pq_layout *f, vi scale, vi offset) {
    vi magnitude = i_and(scale, i_set(0x7fff));
    if (has_offset(f)) magnitude = i_max(magnitude, i_and(offset, i_set(0x7fff)));
    return f_less(f_from_int(magnitude), f_set(0x7c00));
}

INLINE vi to_half(vf v) { return h_widen(h_from_float(v)); }
