// The microkernels for blocks of 256 with integer sub-scales, against activations with one scale for the
// block. A block's sums are scaled by its sub-scales as they are widened, and meet the float scales only
// once:
//     y += x_scale * (scale * sum(sub_scale * group's products) - min_scale * sum(min * group's activations))
#pragma once
#include "products.h"

// A block's scales, for one panel. In an int8 panel, as much as the format uses comes before the codes.
typedef struct {
    vf scale, min_scale;     // the second is negated
    vi mins[MAX_GROUPS / 4]; // four groups' bytes to a word
    vi subs[MAX_GROUPS];     // as scaled_add takes them
} superblock_scales;

INLINE int superblock_codes_at(const pq_layout *f) {
    return offsetof(superblock_scales, subs) + groups_of(f) * VECTOR_BYTES;
}
INLINE int int8_superblock_bytes(const pq_layout *f) { return superblock_codes_at(f) + MAX_BLOCK * LANES; }

INLINE vi unpack_sub_scale(const pq_layout *f, const uint8_t *block, int group) {
    const lane_byte sub = panel_sub(f, block, group);
    return sub_scale_operand(sub.word, sub.byte, f->scales.sub.zero_point);
}

INLINE void unpack_block_scales(const pq_layout *f, const uint8_t *block, superblock_scales *out) {
    out->scale = panel_block_scale(f, block);
    if (!has_offset(f)) return;
    out->min_scale = f_negate(panel_float16(f, block, f->scales.offset_at));
    EACH(word, groups_of(f) / 4) out->mins[word] = panel_sub(f, block, groups_of(f) + 4 * word).word;
}

INLINE void unpack_sub_scales(const pq_layout *f, const uint8_t *block, superblock_scales *out) {
    EACH(g, groups_of(f)) out->subs[g] = unpack_sub_scale(f, block, g);
}

INLINE void unpack_superblocks_to_int8(const pq_layout *f, const uint8_t *block, size_t columns,
                                       uint8_t *out) {
    for (size_t left = columns / MAX_BLOCK; left; left--, block += panel_block_bytes(f)) {
        unpack_block_scales(f, block, (superblock_scales *)out);
        unpack_sub_scales(f, block, (superblock_scales *)out);
        out += superblock_codes_at(f);
        ROLLED for (k_unroll at = first_k_unroll(f, 4 * SLICE); at.start < MAX_BLOCK; at.start += at.length) {
            prefetch_k_unroll(f, block + PREFETCH_BYTES, at);
            EACH(i, at.length / 4) i_store(out + i * VECTOR_BYTES, panel_codes(f, block, at, 4 * i));
            out += at.length * LANES;
        }
    }
}

typedef scaled_sums block_sums[MAX_TILE_PANELS][MAX_TILE_TOKENS];

INLINE void clear_block_sums(block_sums totals, int panels, int tokens) {
    EACH(t, tokens)
        EACH(p, panels) totals[p][t] = scaled_zero();
}

// Adds one group's products, times each panel's sub-scale, and moves on to the tokens' next records.
INLINE void add_sub_scaled_group(const pq_layout *f, const group_codes *w, const vi *const *subs,
                                 tile_inputs *x, int panels, int tokens, block_sums totals) {
    const pq_activation_format a = panel_activations(f, MAX_BLOCK);
#if HAS_16_BIT_SUMS
    if (a.splits_signs) {
        vi loaded[MAX_TILE_PANELS];
        EACH(p, panels) {
            loaded[p] = *subs[p];
            EACH(t, tokens)
                totals[p][t] = scaled_add(totals[p][t], sums_resume(load_start(a, x, t, 0)), loaded[p]);
        }
        multiply_split_group(f, w, x, loaded, panels, tokens, totals);
    }
#endif
    EACH(run, a.splits_signs ? 0 : a.group / a.run) {
        tile_sums s;
        multiply_run(f, a, w, x, run, panels, tokens, s);
        // With too few registers for both kinds of sum, compilers spill the wrong ones.
        if (2 * panels * tokens + 4 > VECTOR_REGISTERS) OPAQUE_EACH_TIME(totals, "r");
        EACH(p, panels) {
            const vi sub = in_register(*subs[p]);
            EACH(t, tokens) totals[p][t] = scaled_add(totals[p][t], s[p][t], sub);
        }
    }
    x->at += record_bytes(a);
}

// The sum of each group's min times the sum of its activations. With 16-bit sums, a digit's products are at
// most 4 * 63 * 64 for q4_k and 8 * 15 * 63 for q2_k.
INLINE vi sum_mins(const pq_layout *f, const superblock_scales *scales, const uint8_t *records) {
    const pq_activation_format a = panel_activations(f, MAX_BLOCK);
    vi total = i_set(0);
    EACH(is_low, 2) {
        sums s = sums_start(i_left(total, 6));
        EACH(word, groups_of(f) / 4) {
            const vi digits = i_set(read_u32(records + min_digits_at(a, word, !is_low)));
            s = sums_add(s, scales->mins[word], digits, word, top_of(f->scales.sub));
        }
        total = sums_total(s);
    }
    return total;
}

INLINE vf add_block_scaled(const pq_layout *f, vf y, vf sum, vf scale, vf mins, vf min_scale, vf x_scale) {
    const vf scaled = f_mul(sum, scale);
    return f_fma(has_offset(f) ? f_fma(mins, min_scale, scaled) : scaled, x_scale, y);
}

// Adds a block's sums to y. The tokens' current records are those that follow the block.
INLINE void finish_block(const pq_layout *f, const superblock_scales *const *scales, const tile_inputs *x,
                         block_sums totals, int panels, int tokens, tile_totals y) {
    const pq_activation_format a = panel_activations(f, MAX_BLOCK);
    // y changes only once in a block, so a large tile keeps it in memory, and leaves the registers to the
    // sums.
    if (panels * tokens > 2) OPAQUE_EACH_TIME(y, "r");
    EACH(t, tokens) {
        const uint8_t *records = input_of(x, t) - MAX_BLOCK / SLICE * slice_bytes(a);
        const vf x_scale = f_set(read_f32(records + scale_at(a)));
        EACH(p, panels) {
            const vf mins = has_offset(f) ? f_from_int(sum_mins(f, scales[p], records)) : f_zero();
            const vf min_scale = has_offset(f) ? scales[p]->min_scale : f_zero();
            y[p][t] = add_block_scaled(f, y[p][t], scaled_total(totals[p][t]), scales[p]->scale, mins,
                                       min_scale, x_scale);
        }
    }
}

// For a few tokens: it unpacks codes in registers as it goes.
INLINE void packed_superblock_microkernel(const pq_layout *f, const pq_tile *tile, int panels, int tokens) {
    const uint8_t *block = tile->w;
    const size_t stride = tile->w_stride;
    // One token is bound by unpacking, which is cheapest where every shift is a constant.
    const int length = tokens == 1 ? MAX_BLOCK : tuning.superblock_unroll;
    prefetcher ahead = prefetcher_for(tile, f, MAX_BLOCK);
    tile_inputs x;
    tile_totals y;
    load_inputs(&x, tile, tokens);
    load_totals(y, tile, panels, tokens);
    for (size_t left = tile->columns / MAX_BLOCK; left;
         left--, block += panel_block_bytes(f), ahead.at += ahead.step) {
        superblock_scales scales[MAX_TILE_PANELS];
        const superblock_scales *pointers[MAX_TILE_PANELS];
        block_sums totals;
        clear_block_sums(totals, panels, tokens);
        EACH(p, length < MAX_BLOCK ? panels : 0) unpack_sub_scales(f, block + p * stride, &scales[p]);
        int end = MAX_BLOCK;
        if (length < MAX_BLOCK) OPAQUE(end, "r"); // or gcc unrolls a loop of two passes
        ROLLED for (k_unroll at = packed_k_unroll(f, tokens, length); at.start < end; at.start += length) {
            EACH(g, length / f->group) {
                group_codes w = {.is_packed = true, .at = at, .column = g * f->group};
                const vi *subs[MAX_TILE_PANELS];
                EACH(p, panels) {
                    w.panels[p] = block + p * stride;
                    // Loading a word again for its next field is quicker than spilling it.
                    OPAQUE_EACH_TIME(w.panels[p], "r");
                    if (length == MAX_BLOCK) scales[p].subs[g] = unpack_sub_scale(f, block + p * stride, g);
                    subs[p] = &scales[p].subs[group_at(f, at, w.column)];
                }
                prefetch_for_slice(&ahead, f, at.start, w.column, panels);
                add_sub_scaled_group(f, &w, subs, &x, panels, tokens, totals);
            }
        }
        EACH(p, panels) {
            unpack_block_scales(f, block + p * stride, &scales[p]);
            pointers[p] = &scales[p];
        }
        finish_block(f, pointers, &x, totals, panels, tokens, y);
    }
    store_totals(y, tile, panels, tokens);
}

// For many tokens: it reads what unpack_superblocks_to_int8 wrote.
INLINE void int8_panel_superblock_microkernel(const pq_layout *f, const pq_tile *tile, int panels,
                                              int tokens) {
    const uint8_t *block = tile->w;
    const size_t stride = tile->w_stride;
    prefetcher ahead = prefetcher_for(tile, f, SLICE);
    tile_inputs x;
    tile_totals y;
    load_inputs(&x, tile, tokens);
    load_totals(y, tile, panels, tokens);
    for (size_t left = tile->columns / MAX_BLOCK; left; left--, block += int8_superblock_bytes(f)) {
        const superblock_scales *scales[MAX_TILE_PANELS];
        block_sums totals;
        clear_block_sums(totals, panels, tokens);
        EACH(p, panels) scales[p] = (const superblock_scales *)(block + p * stride);
        ROLLED for (size_t slice = 0; slice < MAX_BLOCK / SLICE; slice++) {
            prefetch_share(&ahead, SLICE, panels);
            EACH(g, groups_in_slice(f)) {
                const size_t group = slice * groups_in_slice(f) + g;
                group_codes w = {.is_packed = false};
                const vi *subs[MAX_TILE_PANELS];
                EACH(p, panels) {
                    w.panels[p] = block + p * stride + superblock_codes_at(f) + group * f->group * LANES;
                    subs[p] = &scales[p]->subs[group];
                }
                add_sub_scaled_group(f, &w, subs, &x, panels, tokens, totals);
            }
        }
        finish_block(f, scales, &x, totals, panels, tokens, y);
    }
    store_totals(y, tile, panels, tokens);
}
