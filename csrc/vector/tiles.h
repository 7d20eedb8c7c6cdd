// The tiles of a matrix product. A lane is a row of weights and activations are broadcast, so that no sum
// ever crosses lanes.
#pragma once
#include "panel.h"

enum { MAX_TILE_TOKENS = 12, TILE_AHEAD = 1024 };

typedef struct {
    int panels, tokens;
    vf y[MAX_TILE_PANELS][MAX_TILE_TOKENS];
} totals;

INLINE void start_totals(totals *sum, const pq_tile *tile, int panels, int tokens) {
    sum->panels = panels;
    sum->tokens = tokens;
    EACH(t, tokens)
        EACH(p, panels) sum->y[p][t] = f_load(tile->start + t * tile->start_stride + p * LANES);
}

INLINE void store_totals(const totals *sum, const pq_tile *tile) {
    EACH(t, sum->tokens)
        EACH(p, sum->panels) f_store(tile->y + t * tile->y_stride + p * LANES, sum->y[p][t]);
}

// One span of one panel: where its codes are, packed or expanded, and its scales.
typedef struct {
    const uint8_t *codes;
    const void *scale, *offset;
} span_view;

INLINE void add_span(const pq_layout *f, totals *sum, const span_view *w, bool expanded, int slice,
                     int column, const uint8_t *x, size_t x_stride) {
    const int panels = sum->panels, tokens = sum->tokens, span = span_of(f);
    sums s[MAX_TILE_PANELS][MAX_TILE_TOKENS];
    EACH(t, tokens) {
        const vi start = i_set(has_offset(f) || !bias_of(f) ? 0 : read_u32(x + t * x_stride + span + 4));
        EACH(p, panels) s[p][t] = sums_start(start);
    }
    EACH(quad, span / 16) {
        four_words words[MAX_TILE_TOKENS];
        EACH(t, tokens) words[t] = load_four_words(x + t * x_stride + 16 * quad);
        EACH(word, 4) {
            const int i = 4 * quad + word;
            vi codes[MAX_TILE_PANELS];
            EACH(p, panels)
                codes[p] = expanded ? i_load(w[p].codes + i * VECTOR_BYTES)
                                    : panel_codes(f, w[p].codes, slice, column + 4 * i);
            EACH(t, tokens)
                EACH(p, panels) s[p][t] = sums_add_word(s[p][t], codes[p], words[t], word, i, reach_of(f));
        }
    }
    EACH(t, tokens) {
        const uint8_t *record = x + t * x_stride;
        EACH(p, panels) {
            const vf whole = f_from_int(sums_total(s[p][t])), x_scale = f_set(read_f32(record + span));
            // mxfp4's scale may be too large to go first, and the others' product too small.
            sum->y[p][t] = f->rule == BY_EXPONENT
                               ? f_fma(whole, f_mul(f_load(w[p].scale), x_scale), sum->y[p][t])
                               : f_fma(f_mul(whole, f_load(w[p].scale)), x_scale, sum->y[p][t]);
            if (has_offset(f))
                sum->y[p][t] = f_fma(f_load(w[p].offset), f_set(read_f32(record + span + 4)), sum->y[p][t]);
        }
    }
}

// Unpacks in registers as it goes: the matvec loop, and the tile for a few tokens.
INLINE void packed_tile(const pq_layout *f, const pq_tile *tile, int panels, int tokens) {
    const uint8_t *block = tile->w.words, *loose = tile->w.scales, *x = tile->x;
    const size_t stride = tile->w.stride, x_stride = tile->x_stride;
    totals sum;
    start_totals(&sum, tile, panels, tokens);
    for (size_t left = tile->columns / f->size; left;
         left--, block += panel_block_bytes(f), loose += panel_scale_bytes(f)) {
        group_scales scales[MAX_TILE_PANELS];
        EACH(p, panels) {
            panel_scales(f, block + p * stride, loose + p * stride, &scales[p]);
            if (loose_bytes(f) && panels > 1) prefetch(loose + p * stride + 256);
        }
        ROLLED for (int slice = 0; slice < slices_of(f); slice++) {
            const int share = (panel_block_bytes(f) + slices_of(f) - 1) / slices_of(f);
            if (panels > 1)
                EACH(p, panels) prefetch_bytes(block + p * stride + TILE_AHEAD + slice * share, share);
            EACH(span, spans_per_slice(f)) {
                const int group = group_of(f, slice, span);
                span_view w[MAX_TILE_PANELS];
                EACH(p, panels)
                    w[p] = (span_view){block + p * stride, &scales[p].scale[group], &scales[p].offset[group]};
                add_span(f, &sum, w, false, slice, span * span_of(f), x, x_stride);
                x += record_bytes(f);
            }
        }
    }
    store_totals(&sum, tile);
}

INLINE span_view expanded_span(const pq_layout *f, const uint8_t *p) {
    return (span_view){p, p + span_of(f) * LANES, p + span_of(f) * LANES + VECTOR_BYTES};
}

INLINE void expanded_tile(const pq_layout *f, const pq_tile *tile, int panels, int tokens) {
    const uint8_t *span = tile->w.words, *x = tile->x;
    const size_t stride = tile->w.stride, x_stride = tile->x_stride;
    totals sum;
    start_totals(&sum, tile, panels, tokens);
    for (size_t left = tile->columns / span_of(f); left;
         left--, span += expanded_bytes(f), x += record_bytes(f)) {
        span_view w[MAX_TILE_PANELS];
        EACH(p, panels) w[p] = expanded_span(f, span + p * stride);
        add_span(f, &sum, w, true, 0, 0, x, x_stride);
    }
    store_totals(&sum, tile);
}

// Float activations. It reads expanded panels, so one copy serves every format.
INLINE void float_tile(const pq_tile *tile, int panels, int tokens) {
    const pq_layout *f = tile->f;
    const uint8_t *span = tile->w.words, *x = tile->x;
    const size_t stride = tile->w.stride, x_stride = tile->x_stride;
    const vi bias = b_set(bias_of(f));
    totals sum;
    start_totals(&sum, tile, panels, tokens);
    for (size_t left = tile->columns / span_of(f); left; left--, span += expanded_bytes(f)) {
        vf scale[MAX_TILE_PANELS], offset[MAX_TILE_PANELS];
        EACH(p, panels) {
            const span_view w = expanded_span(f, span + p * stride);
            scale[p] = f_load(w.scale);
            offset[p] = has_offset(f) ? f_load(w.offset) : f_zero();
        }
        ROLLED for (int i = 0; i < span_of(f) / 4; i++, x += 4 * sizeof(float)) {
            vi codes[MAX_TILE_PANELS];
            EACH(p, panels) codes[p] = b_sub(i_load(span + p * stride + i * VECTOR_BYTES), bias);
            EACH(k, 4) {
                vf w[MAX_TILE_PANELS];
                EACH(p, panels) {
                    const vi code = i_right_signed(i_shift_right(codes[p], 8 * k - 24), 24);
                    w[p] = f_fma(f_from_int(code), scale[p], offset[p]);
                }
                EACH(t, tokens) {
                    const vf value = f_set(read_f32(x + t * x_stride + k * sizeof(float)));
                    EACH(p, panels) sum.y[p][t] = f_fma(w[p], value, sum.y[p][t]);
                }
            }
        }
    }
    store_totals(&sum, tile);
}
