// LANES blocks on their way to being quantized, one in each lane, and writing them out.
#pragma once
#include "vector/basics.h"

typedef struct {
    vf largest; // magnitude
    vf row_power;
    const float *importance; // NULL, or this block's
    vi scale, offset;        // as stored
    vi subs[2 * MAX_GROUPS];
    vf x[MAX_BLOCK];
    vi codes[MAX_BLOCK]; // a code past the top one, or below 0, is clamped when it is written
} batch;

INLINE void store_tail_scales(const pq_layout *f, vi scale, uint8_t *out, size_t stride) {
    uint32_t lanes[LANES];
    i_store(lanes, scale);
    const uint32_t *stored = lanes;
    OPAQUE(stored, "r"); // or gcc takes the vector apart in registers, which is slower than reloading
    EACH(r, LANES) memcpy(out + r * stride + f->scales.at, stored + r, tail_bytes(f));
}

// Writes each lane's block: its words, and its scale if that is not among them.
INLINE void store_blocks(const pq_layout *f, const vi *words, vi scale, uint8_t *out, size_t stride) {
    store_words(out + words_at(f), stride, words, words_of(f));
    if (tail_bytes(f)) store_tail_scales(f, scale, out, stride);
}

// Adds `value`, a lane's worth, to the words, with its bit 0 at bit `shift` of byte `byte`.
INLINE void put(const pq_layout *f, vi *words, int byte, int shift, vi value) {
    const int at = byte - words_at(f);
    words[at / 4] = i_or(words[at / 4], i_shift_right(value, -(8 * (at % 4) + shift)));
}

// Writes a plane's share of four codes, which are one to a byte. The share starts at their bit `from`.
INLINE void put_codes(const pq_layout *f, vi *words, pq_plane plane, int from, int first, vi codes) {
    const pq_field field = field_of(plane, first);
    if (plane.bits == 8) codes = i_xor(codes, b_set(0x80));
    if (f->codes.high.bits) codes = i_and(i_shift_right(codes, from), b_set((1 << plane.bits) - 1));
    if (plane.run == 1) { // one product slides the four together into the top byte
        uint32_t slide = 0;
        EACH(k, 4) slide |= 1u << (24 - 8 * k + plane.bits * k);
        codes = i_right(i_mul(codes, i_set(slide)), 24);
    }
    put(f, words, field.byte, field.shift, codes);
}

// `codes` has four to a lane, and is clamped to the top code here.
INLINE void encode(const pq_layout *f, vi scale, vi offset, const vi *subs, const vi *codes, uint8_t *out,
                   size_t stride) {
    vi words[MAX_BLOCK_BYTES / 4];
    EACH(i, words_of(f)) words[i] = i_set(0);
    if (!tail_bytes(f)) put(f, words, f->scales.at, 0, scale);
    if (has_offset(f)) put(f, words, f->scales.offset_at, 0, offset);
    EACH(i, has_sub_scales(f) ? groups_of(f) * (1 + has_offset(f)) : 0) {
        const pq_field low = sub_field(f, i, false), high = sub_field(f, i, true);
        const vi sub = low.bits == 8 ? i_xor(subs[i], i_set(0x80)) : subs[i];
        put(f, words, low.byte, low.shift, i_and(sub, i_set((1 << low.bits) - 1)));
        if (high.bits) put(f, words, high.byte, high.shift, i_right(sub, low.bits));
    }
    EACH(i, f->size / 4) {
        const vi four = bits_of(f->codes) < 8 ? b_min(codes[i], b_set(top_of(f->codes))) : codes[i];
        put_codes(f, words, f->codes.low, 0, 4 * i, four);
        if (f->codes.high.bits) put_codes(f, words, f->codes.high, f->codes.low.bits, 4 * i, four);
    }
    store_blocks(f, words, scale, out, stride);
}

// Whether each lane's stored scale and offset are finite.
INLINE vm fits_float16(const pq_layout *f, vi scale, vi offset) {
    vi size = i_and(scale, i_set(0x7fff));
    if (has_offset(f)) size = i_max(size, i_and(offset, i_set(0x7fff)));
    return f_less(f_from_int(size), f_set(0x7c00));
}

INLINE vi to_half(vf v) { return h_widen(h_from_float(v)); }
