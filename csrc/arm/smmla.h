// The microkernel for batches with smmla, which multiplies two tokens by two rows over eight columns: twice
// sdot's work in one instruction. Its four sums, and all that scales them, are in this order:
//     | token 0, row 0 | token 0, row 1 | token 1, row 0 | token 1, row 1 |
#pragma once
#include "sdot.h"
#include "vector/panel/microkernels.h"
#include "vector/panel/superblock.h"

enum { PAIRS = LANES / 2 }; // of rows in a panel

// Stores one group's codes, a pair of rows at a time. They have no zero point, so that sums start from zero.
//     | a0..a3 b0..b3 c0..c3 d0..d3 |, | a4..a7 b4..b7 c4..c7 d4..d7 |  ->  | a0..a7 b0..b7 |, | c0..c7
//     d0..d7 |
INLINE void store_row_pairs(const pq_layout *f, const uint8_t *block, k_unroll at, int column, uint8_t *out) {
    const int group = slice_group(f);
    EACH(i, group / 8) {
        vi words[2];
        EACH(k, 2)
            words[k] = b_sub(panel_codes(f, block, at, column + 8 * i + 4 * k), b_set(int8_zero_point(f)));
        i_store(out + 16 * i, vzip1q_u32(words[0], words[1]));
        i_store(out + 16 * i + 2 * group, vzip2q_u32(words[0], words[1]));
    }
}

// Each pair's two scales are followed by its two offsets, or else repeated.
INLINE void unpack_to_row_pairs(const pq_layout *f, const uint8_t *block, size_t columns, uint8_t *out) {
    const int group = slice_group(f);
    for (size_t left = columns / f->size; left; left--, block += panel_block_bytes(f)) {
        group_scales scales;
        panel_scales(f, block, &scales);
        const vf *others = has_offset(f) ? scales.offset : scales.scale;
        ROLLED for (k_unroll at = first_k_unroll(f, 2 * SLICE); at.start < f->size; at.start += at.length) {
            prefetch_k_unroll(f, block + PREFETCH_BYTES, at);
            EACH(g, at.length / group) {
                const int index = group_at(f, at, g * group);
                const vi scale = f_bits(scales.scale[index]), other = f_bits(others[index]);
                store_row_pairs(f, block, at, g * group, out);
                i_store(out + int8_scale_at(f), low_halves(scale, other));
                i_store(out + int8_scale_at(f) + VECTOR_BYTES, high_halves(scale, other));
                out += int8_group_bytes(f);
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

// One group of two tokens.
typedef struct {
    vi codes[SLICE / 8];
    vf scale, sum;
} token_pair;

INLINE token_pair load_token_pair(int group, const uint8_t *a, const uint8_t *b) {
    token_pair x;
    EACH(i, group / 16) {
        x.codes[2 * i] = low_halves(i_load(a + 16 * i), i_load(b + 16 * i));
        x.codes[2 * i + 1] = high_halves(i_load(a + 16 * i), i_load(b + 16 * i));
    }
    const vi tails = (vi)vcombine_u8(vld1_u8(a + group), vld1_u8(b + group));
    x.sum = f_from_bits(vtrn1q_u32(tails, tails));
    x.scale = f_from_bits(vtrn2q_u32(tails, tails));
    return x;
}

// From a vector for each of two tokens to one for each pair of rows, or back.
//     | a0 b0 c0 d0 |, | a1 b1 c1 d1 |  <->  | a0 b0 a1 b1 |, | c0 d0 c1 d1 |
INLINE void swap_pair(vi *first, vi *second) {
    const vi low = low_halves(*first, *second);
    *second = high_halves(*first, *second);
    *first = low;
}

INLINE void swap_pairs(tile_totals y, int panels, int tokens) {
    EACH(p, panels) {
        EACH(t, tokens / 2) {
            vi a = f_bits(y[p][2 * t]), b = f_bits(y[p][2 * t + 1]);
            swap_pair(&a, &b);
            y[p][2 * t] = f_from_bits(a), y[p][2 * t + 1] = f_from_bits(b);
        }
    }
}

// The exact sums of one pair of rows with each pair of tokens, over one group.
INLINE void multiply_pairs(int group, const uint8_t *rows, const token_pair *x, int tokens, int32x4_t *out) {
    EACH(i, group / 8) {
        const int8x16_t w = (int8x16_t)i_load(rows + 16 * i);
        EACH(t, tokens / 2) out[t] = vmmlaq_s32(i ? out[t] : fresh_zero(), (int8x16_t)x[t].codes[i], w);
    }
}

// Activations stay in registers while the rows pass by, so few integer sums are needed at once.
INLINE void smmla_microkernel(const pq_layout *f, const pq_tile *tile, int panels, int tokens) {
    const uint8_t *w = tile->w;
    const size_t stride = tile->w_stride;
    const int group = slice_group(f);
    prefetcher ahead = prefetcher_for(tile, f, group);
    tile_inputs inputs;
    tile_totals y;
    load_inputs(&inputs, tile, tokens);
    load_totals(y, tile, panels, tokens);
    swap_pairs(y, panels, tokens);
    for (size_t left = tile->columns / group; left; left--, w += int8_group_bytes(f)) {
        prefetch_share(&ahead, group, panels);
        token_pair x[MAX_TILE_TOKENS / 2];
        EACH(t, tokens / 2)
            x[t] = load_token_pair(group, input_of(&inputs, 2 * t), input_of(&inputs, 2 * t + 1));
        inputs.at += record_bytes(panel_activations(f, SLICE));
        EACH(p, panels) {
            EACH(pair, PAIRS) {
                const uint8_t *panel = w + p * stride;
                int32x4_t exact[MAX_TILE_TOKENS / 2];
                multiply_pairs(group, panel + 2 * group * pair, x, tokens, exact);
                const vi both = i_load(panel + int8_scale_at(f) + VECTOR_BYTES * pair);
                const vf scale = f_from_bits(has_offset(f) ? low_halves(both, both) : both);
                const vf offset = f_from_bits(high_halves(both, both));
                EACH(t, tokens / 2) {
                    vf *total = &y[p][2 * t + pair];
                    *total =
                        add_scaled(f, *total, f_from_int((vi)exact[t]), scale, offset, x[t].scale, x[t].sum);
                }
            }
        }
    }
    swap_pairs(y, panels, tokens);
    store_totals(y, tile, panels, tokens);
}

// ---- Superblocks. Their scales are kept as superblock.h has them, one row to a lane.

INLINE void unpack_superblocks_to_row_pairs(const pq_layout *f, const uint8_t *block, size_t columns,
                                            uint8_t *out) {
    for (size_t left = columns / MAX_BLOCK; left; left--, block += panel_block_bytes(f)) {
        unpack_block_scales(f, block, (superblock_scales *)out);
        unpack_sub_scales(f, block, (superblock_scales *)out);
        out += superblock_codes_at(f);
        ROLLED for (k_unroll at = first_k_unroll(f, 2 * SLICE); at.start < MAX_BLOCK; at.start += at.length) {
            prefetch_k_unroll(f, block + PREFETCH_BYTES, at);
            EACH(g, at.length / f->group)
                store_row_pairs(f, block, at, g * f->group, out + g * f->group * LANES);
            out += at.length * LANES;
        }
    }
}

// Two rows' sub-scales, twice over. A load that repeats them leaves the vector pipes to the products.
INLINE vi load_pair_twice(const vi *v, int pair) { return (vi)vld1q_dup_u64((const uint64_t *)v + pair); }

INLINE void smmla_superblock_microkernel(const pq_layout *f, const pq_tile *tile, int panels, int tokens) {
    const uint8_t *block = tile->w;
    const size_t stride = tile->w_stride;
    prefetcher ahead = prefetcher_for(tile, f, f->group);
    tile_inputs inputs;
    tile_totals y;
    load_inputs(&inputs, tile, tokens);
    load_totals(y, tile, panels, tokens);
    for (size_t left = tile->columns / MAX_BLOCK; left; left--, block += int8_superblock_bytes(f)) {
        const superblock_scales *scales[MAX_TILE_PANELS];
        block_sums totals;
        clear_block_sums(totals, panels, tokens);
        EACH(p, panels) scales[p] = (const superblock_scales *)(block + p * stride);
        ROLLED for (int g = 0; g < groups_of(f); g++) {
            prefetch_share(&ahead, f->group, panels);
            token_pair x[MAX_TILE_TOKENS / 2];
            EACH(t, tokens / 2)
                x[t] = load_token_pair(f->group, input_of(&inputs, 2 * t), input_of(&inputs, 2 * t + 1));
            inputs.at += record_bytes(panel_activations(f, MAX_BLOCK));
            EACH(p, panels) {
                const uint8_t *codes = block + p * stride + superblock_codes_at(f) + g * f->group * LANES;
                EACH(pair, PAIRS) {
                    int32x4_t exact[MAX_TILE_TOKENS / 2];
                    multiply_pairs(f->group, codes + 2 * f->group * pair, x, tokens, exact);
                    const vi subs = load_pair_twice(&scales[p]->subs[g], pair);
                    EACH(t, tokens / 2)
                        totals[p][2 * t + pair] = scaled_add(totals[p][2 * t + pair], exact[t], subs);
                }
            }
        }
        EACH(p, panels)
            EACH(t, tokens / 2) swap_pair(&totals[p][2 * t], &totals[p][2 * t + 1]);
        finish_block(f, scales, &inputs, totals, panels, tokens, y);
    }
    store_totals(y, tile, panels, tokens);
}

#define INT8_SUPERBLOCK_UNPACKER unpack_superblocks_to_row_pairs
#define INT8_PANEL_UNPACKER unpack_to_row_pairs
