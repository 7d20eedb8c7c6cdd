// The microkernels in which each group has a float scale, and each 32 activations have one.
#pragma once
#include "products.h"
#include "vector/activations.h"

// One group's scale and offset in each panel.
typedef struct {
    const void *scale, *offset;
} scale_pointers;

typedef struct {
    vf sum, scale;
} scaled_sum;

// A sum that began at FLOAT_SUM_START is a float already, too large by that. start * scale is exact, so where
// many tokens share it, one fused step takes it off and applies the scale, with the same bits as two steps.
INLINE scaled_sum as_float(const pq_layout *f, vi total, vf scale, bool many_tokens) {
    const vf start = f_from_bits(i_set(FLOAT_SUM_START));
    if (!FLOAT_SUM_START) return (scaled_sum){f_from_int(total), scale};
    if (!many_tokens || has_e8m0_scale(f)) return (scaled_sum){f_sub(f_from_bits(total), start), scale};
    return (scaled_sum){f_fma(f_from_bits(total), scale, f_mul(scale, f_negate(start))), f_set(1)};
}

// The exact sums of one group.
INLINE void sum_group(const pq_layout *f, const group_codes *w, const tile_inputs *x, int panels, int tokens,
                      vi totals[MAX_TILE_PANELS][MAX_TILE_TOKENS]) {
    const pq_activation_format a = panel_activations(f, SLICE);
#if HAS_16_BIT_SUMS
    if (a.splits_signs) {
        vi ones[MAX_TILE_PANELS];
        EACH(p, panels) {
            ones[p] = i_set(0x00010001);
            EACH(t, tokens) totals[p][t] = load_start(a, x, t, 0);
        }
        multiply_split_group(f, w, x, ones, panels, tokens, totals);
        return;
    }
#endif
    EACH(run, a.group / a.run) {
        tile_sums s;
        multiply_run(f, a, w, x, run, panels, tokens, s);
        EACH(t, tokens)
            EACH(p, panels)
                totals[p][t] = run ? i_add(totals[p][t], sums_total(s[p][t])) : sums_total(s[p][t]);
    }
}

// Adds one group's products to y, and moves on to the tokens' next records.
INLINE void add_group(const pq_layout *f, const group_codes *w, const scale_pointers *scales, tile_inputs *x,
                      int panels, int tokens, tile_totals y) {
    const pq_activation_format a = panel_activations(f, SLICE);
    vi totals[MAX_TILE_PANELS][MAX_TILE_TOKENS];
    sum_group(f, w, x, panels, tokens, totals);
    EACH(t, tokens) {
        const vf x_scale = f_set(read_f32(input_of(x, t) + scale_at(a)));
        const vf x_sum = f_set(read_f32(input_of(x, t) + sums_at(a)));
        EACH(p, panels) {
            const vf offset = has_offset(f) ? f_load(scales[p].offset) : f_zero();
            const scaled_sum total = as_float(f, totals[p][t], f_load(scales[p].scale), !w->is_packed);
            y[p][t] = add_scaled(f, y[p][t], total.sum, total.scale, offset, x_scale, x_sum);
        }
    }
    x->at += record_bytes(a);
}

// For a few tokens: it unpacks codes in registers as it goes.
INLINE void packed_microkernel(const pq_layout *f, const pq_tile *tile, int panels, int tokens) {
    const uint8_t *block = tile->w;
    const size_t stride = tile->w_stride;
    const int group = slice_group(f);
    prefetcher ahead = prefetcher_for(tile, f, f->size);
    tile_inputs x;
    tile_totals y;
    load_inputs(&x, tile, tokens);
    load_totals(y, tile, panels, tokens);
    for (size_t left = tile->columns / f->size; left;
         left--, block += panel_block_bytes(f), ahead.at += ahead.step) {
        group_scales scales[MAX_TILE_PANELS];
        EACH(p, panels) panel_scales(f, block + p * stride, &scales[p]);
        ROLLED for (k_unroll at = packed_k_unroll(f, tokens, panels * tokens > 1 ? 2 * SLICE : SLICE);
                    at.start < f->size; at.start += at.length) {
            EACH(g, at.length / group) {
                const int index = group_at(f, at, g * group);
                group_codes w = {.is_packed = true, .at = at, .column = g * group};
                scale_pointers pointers[MAX_TILE_PANELS];
                EACH(p, panels) {
                    w.panels[p] = block + p * stride;
                    pointers[p] = (scale_pointers){&scales[p].scale[index], &scales[p].offset[index]};
                }
                prefetch_for_slice(&ahead, f, at.start, w.column, panels);
                add_group(f, &w, pointers, &x, panels, tokens, y);
            }
        }
    }
    store_totals(y, tile, panels, tokens);
}

// For many tokens: it reads what unpack_to_int8 wrote.
INLINE void int8_panel_microkernel(const pq_layout *f, const pq_tile *tile, int panels, int tokens) {
    const uint8_t *group = tile->w;
    const size_t stride = tile->w_stride;
    prefetcher ahead = prefetcher_for(tile, f, slice_group(f));
    tile_inputs x;
    tile_totals y;
    load_inputs(&x, tile, tokens);
    load_totals(y, tile, panels, tokens);
    for (size_t left = tile->columns / slice_group(f); left; left--, group += int8_group_bytes(f)) {
        prefetch_share(&ahead, slice_group(f), panels);
        group_codes w = {.is_packed = false};
        scale_pointers pointers[MAX_TILE_PANELS];
        EACH(p, panels) {
            w.panels[p] = group + p * stride;
            const uint8_t *scales = w.panels[p] + int8_scale_at(f);
            pointers[p] = (scale_pointers){scales, scales + VECTOR_BYTES};
        }
        add_group(f, &w, pointers, &x, panels, tokens, y);
    }
    store_totals(y, tile, panels, tokens);
}
