// The tile for batches with smmla, which multiplies two tokens by two rows over eight columns: twice sdot's
// work in one instruction. Its four sums, and all that scales them, are in this order:
//     | token 0, row 0 | token 0, row 1 | token 1, row 0 | token 1, row 1 |
#pragma once
#include "sdot.h"
#include "vector/tiles.h"

enum { PAIRS = LANES / 2, paired_is_expanded = true }; // pairs of rows in a panel

// One span as the tile reads it. Each vector of codes is eight columns of one row, then of the next, without
// the bias, so that sums start from zero. Each pair's scales are followed by its offsets, or else repeated.
INLINE void expand_span(const pq_layout *f, const uint8_t *block, stretch at, int column, vi scale, vi other,
                        uint8_t *out) {
    const int span = span_of(f);
    EACH(i, span / 8) {
        vi words[2];
        EACH(k, 2) words[k] = b_sub(panel_codes(f, block, at, column + 8 * i + 4 * k), b_set(bias_of(f)));
        i_store(out + 16 * i, vzip1q_u32(words[0], words[1]));
        i_store(out + 16 * i + 2 * span, vzip2q_u32(words[0], words[1]));
    }
    i_store(out + 4 * span, low_halves(scale, other));
    i_store(out + 4 * span + 16, high_halves(scale, other));
}

INLINE void expand_pairs(const pq_layout *f, const uint8_t *block, size_t columns, uint8_t *out) {
    const int span = span_of(f), length = stretch_length(f, 2 * SLICE);
    for (size_t left = columns / f->size; left; left--, block += panel_block_bytes(f)) {
        group_scales scales;
        panel_scales(f, block, &scales);
        const vf *others = has_offset(f) ? scales.offset : scales.scale;
        ROLLED for (stretch at = {.length = length}; at.start < f->size; at.start += length) {
            prefetch_stretch(f, block + READ_AHEAD, at);
            EACH(s, length / span) {
                const int group = group_at(f, at, s * span);
                expand_span(f, block, at, s * span, f_bits(scales.scale[group]), f_bits(others[group]), out);
                out += expanded_bytes(f);
            }
        }
    }
}

// Neoverse cores clear a register without using a pipe. Compilers would keep one zero, and copy it.
INLINE int32x4_t fresh_zero(void) {
    int32x4_t zero;
    __asm__ volatile("movi %0.2d, #0" : "=w"(zero));
    return zero;
}

// One span of two tokens.
typedef struct {
    vi codes[SLICE / 8];
    vf scale, sum;
} token_pair;

INLINE token_pair load_token_pair(int span, const uint8_t *a, const uint8_t *b) {
    token_pair x;
    EACH(i, span / 16) {
        x.codes[2 * i] = low_halves(i_load(a + 16 * i), i_load(b + 16 * i));
        x.codes[2 * i + 1] = high_halves(i_load(a + 16 * i), i_load(b + 16 * i));
    }
    const vi tails = (vi)vcombine_u8(vld1_u8(a + span), vld1_u8(b + span));
    x.scale = f_from_bits(vtrn1q_u32(tails, tails));
    x.sum = f_from_bits(vtrn2q_u32(tails, tails));
    return x;
}

// Turns the totals from a vector for each of two tokens into one for each pair of rows, or back.
INLINE void swap_pairs(totals y, int panels, int tokens) {
    EACH(p, panels) {
        EACH(t, tokens / 2) {
            const vi a = f_bits(y[p][2 * t]), b = f_bits(y[p][2 * t + 1]);
            y[p][2 * t] = f_from_bits(low_halves(a, b));
            y[p][2 * t + 1] = f_from_bits(high_halves(a, b));
        }
    }
}

// Activations stay in registers while the rows pass by, so few integer sums are alive at once.
INLINE void paired_tile(const pq_layout *f, const pq_tile *tile, int panels, int tokens) {
    const uint8_t *words = tile->w, *records = tile->x;
    upcoming ahead = upcoming_for(tile, f, span_of(f));
    const size_t stride = tile->w_stride, x_stride = tile->x_stride;
    const int span = span_of(f);
    totals y;
    start_totals(y, tile, panels, tokens);
    swap_pairs(y, panels, tokens);
    for (size_t left = tile->columns / span; left;
         left--, words += expanded_bytes(f), records += record_bytes(f)) {
        prefetch_for_span(&ahead, f, panels);
        token_pair x[MAX_TILE_TOKENS / 2];
        EACH(t, tokens / 2)
            x[t] = load_token_pair(span, records + 2 * t * x_stride, records + (2 * t + 1) * x_stride);
        EACH(p, panels) {
            EACH(pair, PAIRS) {
                const uint8_t *panel = words + p * stride;
                int32x4_t whole[MAX_TILE_TOKENS / 2];
                EACH(i, span / 8) {
                    const int8x16_t w = (int8x16_t)i_load(panel + 2 * span * pair + 16 * i);
                    EACH(t, tokens / 2)
                        whole[t] = vmmlaq_s32(i ? whole[t] : fresh_zero(), (int8x16_t)x[t].codes[i], w);
                }
                const vi both = i_load(panel + 4 * span + 16 * pair);
                const vf scale = f_from_bits(has_offset(f) ? low_halves(both, both) : both);
                const vf offset = f_from_bits(high_halves(both, both));
                EACH(t, tokens / 2) {
                    vf *total = &y[p][2 * t + pair];
                    *total =
                        add_scaled(f, *total, f_from_int((vi)whole[t]), scale, offset, x[t].scale, x[t].sum);
                }
            }
        }
    }
    swap_pairs(y, panels, tokens);
    store_totals(y, tile, panels, tokens);
}

// For table.h, in place of panel.h's expand and of sdot's peak.
#define expand(...) expand_pairs(__VA_ARGS__)
#define PEAK_ADD(s, w, x) vmmlaq_s32(s, (int8x16_t)(w), (int8x16_t)(x))
#define PEAK_PRODUCTS 32
