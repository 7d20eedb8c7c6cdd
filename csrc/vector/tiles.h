// The tiles of a matrix product. A lane is a row of weights and activations are broadcast, so that no sum
// ever crosses lanes.
#pragma once
#include "activations.h"
#include "panel.h"

enum { MAX_TILE_TOKENS = 12 };
typedef vf totals[MAX_TILE_PANELS][MAX_TILE_TOKENS];

INLINE void start_totals(totals y, const pq_tile *tile, int panels, int tokens) {
    EACH(t, tokens)
        EACH(p, panels) y[p][t] = f_load(tile->start + t * tile->start_stride + p * tile->y_step);
}

INLINE void store_totals(totals y, const pq_tile *tile, int panels, int tokens) {
    float *const out = tile->y;
    const size_t stride = tile->y_stride, step = tile->y_step;
    EACH(t, tokens)
        EACH(p, panels) f_store(out + t * stride + p * step, y[p][t]);
}

// The weights to prefetch, for a loop that takes `columns` at a time.
typedef struct {
    const uint8_t *at;
    size_t stride, step;
} upcoming;

INLINE upcoming upcoming_for(const pq_tile *tile, const pq_layout *f, int columns) {
    return (upcoming){tile->ahead, tile->ahead_stride, divide_up(tile->ahead_step, f->size / columns)};
}

// An expanded tile is one of several, so its share of a span is small.
INLINE void prefetch_for_span(upcoming *ahead, const pq_layout *f, int panels) {
    EACH(p, panels) prefetch_bytes(ahead->at + p * ahead->stride, span_of(f) * LANES / 4);
    ahead->at += ahead->step;
}

// One span of one panel: where its codes are, packed or expanded, and its scales.
typedef struct {
    const uint8_t *codes;
    const void *scale, *offset;
} span_view;

typedef struct {
    vf whole, scale;
} scaled_sum;

// A sum that began at TILE_START is a float already, too large by that. start * scale is exact, so where many
// tokens share it, one fused step takes it off and applies the scale, with the same bits as two.
INLINE scaled_sum as_float(const pq_layout *f, vi total, vf scale, bool many_tokens) {
    const vf start = f_from_bits(i_set(TILE_START));
    if (!TILE_START) return (scaled_sum){f_from_int(total), scale};
    if (!many_tokens || f->rule == BY_EXPONENT) return (scaled_sum){f_sub(f_from_bits(total), start), scale};
    return (scaled_sum){f_fma(f_from_bits(total), scale, f_mul(scale, f_negate(start))), f_set(1)};
}

// `at` has no length if the codes are expanded.
INLINE void add_span(const pq_layout *f, totals y, int panels, int tokens, const span_view *w, stretch at,
                     int column, const uint8_t *x, size_t x_stride) {
    const int span = span_of(f);
    sums s[MAX_TILE_PANELS][MAX_TILE_TOKENS];
    EACH(t, tokens) {
        const vi start =
            i_set(has_offset(f) || !bias_of(f) ? TILE_START : read_u32(x + t * x_stride + span + 4));
        EACH(p, panels) s[p][t] = sums_start(start);
    }
    EACH(step, span / 4) {
        // Few tokens wait for loads, so a word's second nibbles are used while it is still in a register.
        const int i = at.loads_once && span == SLICE ? step / 2 + step % 2 * 4 : step;
        vi codes[MAX_TILE_PANELS];
        EACH(p, panels)
            codes[p] = at.length ? panel_codes(f, w[p].codes, at, column + 4 * i)
                                 : i_load(w[p].codes + i * VECTOR_BYTES);
        EACH(t, tokens) {
            const four_words words = load_four_words(x + t * x_stride + i / 4 * 16);
            EACH(p, panels) s[p][t] = sums_add_word(s[p][t], codes[p], words, i % 4, step, reach_of(f));
        }
    }
    EACH(t, tokens) {
        const vf x_scale = f_set(read_f32(x + t * x_stride + span)),
                 x_sum = f_set(read_f32(x + t * x_stride + span + 4));
        EACH(p, panels) {
            const vf offset = has_offset(f) ? f_load(w[p].offset) : f_zero();
            const scaled_sum sum = as_float(f, sums_total(s[p][t]), f_load(w[p].scale), !at.length);
            y[p][t] = add_scaled(f, y[p][t], sum.whole, sum.scale, offset, x_scale, x_sum);
        }
    }
}

// Over 128 columns, q2_k's and q6_k's shifts are constants. That pays at 256 bits, which waits for unpacking.
INLINE int packed_stretch(const pq_layout *f, int panels, int tokens) {
    if (LANES == 8 && tokens <= 2 && f->group < SLICE && f->codes.high.bits != 1)
        return stretch_length(f, 4 * SLICE);
    return stretch_length(f, panels * tokens > 1 ? 2 * SLICE : SLICE);
}

// Unpacks in registers as it goes: the matvec loop, and the tile for a few tokens.
INLINE void packed_tile(const pq_layout *f, const pq_tile *tile, int panels, int tokens) {
    const uint8_t *block = tile->w, *x = tile->x;
    const size_t stride = tile->w_stride, x_stride = tile->x_stride;
    upcoming ahead = upcoming_for(tile, f, f->size);
    const int span = span_of(f), length = packed_stretch(f, panels, tokens);
    const bool loads_once = tokens <= 2 && f->codes.low.bits == 4 && f->codes.low.run == 16;
    totals y;
    start_totals(y, tile, panels, tokens);
    for (size_t left = tile->columns / f->size; left;
         left--, block += panel_block_bytes(f), ahead.at += ahead.step) {
        group_scales scales[MAX_TILE_PANELS];
        EACH(p, panels) panel_scales(f, block + p * stride, &scales[p]);
        ROLLED for (stretch at = {0, length, loads_once}; at.start < f->size; at.start += length) {
            EACH(s, length / span) {
                const int group = group_at(f, at, s * span);
                span_view w[MAX_TILE_PANELS];
                EACH(p, panels) {
                    w[p] = (span_view){block + p * stride, &scales[p].scale[group], &scales[p].offset[group]};
                    // Many tokens leave no registers for the last span's words, so load them again.
                    if (s && tokens > 2 && has_subs(f) && span == SLICE) OPAQUE(w[p].codes, "r");
                    if (s * span % SLICE == 0)
                        prefetch_stretch(
                            f, ahead.at + p * ahead.stride,
                            (stretch){.start = at.start + s * span, .length = stretch_length(f, SLICE)});
                }
                add_span(f, y, panels, tokens, w, at, s * span, x, x_stride);
                x += record_bytes(f);
            }
        }
    }
    store_totals(y, tile, panels, tokens);
}

INLINE span_view expanded_span(const pq_layout *f, const uint8_t *p) {
    return (span_view){p, p + span_of(f) * LANES, p + span_of(f) * LANES + VECTOR_BYTES};
}

INLINE void expanded_tile(const pq_layout *f, const pq_tile *tile, int panels, int tokens) {
    const uint8_t *span = tile->w, *x = tile->x;
    upcoming ahead = upcoming_for(tile, f, span_of(f));
    const size_t stride = tile->w_stride, x_stride = tile->x_stride;
    totals y;
    start_totals(y, tile, panels, tokens);
    for (size_t left = tile->columns / span_of(f); left;
         left--, span += expanded_bytes(f), x += record_bytes(f)) {
        prefetch_for_span(&ahead, f, panels);
        span_view w[MAX_TILE_PANELS];
        EACH(p, panels) w[p] = expanded_span(f, span + p * stride);
        add_span(f, y, panels, tokens, w, (stretch){0}, 0, x, x_stride);
    }
    store_totals(y, tile, panels, tokens);
}

// Float activations. It reads expanded panels, so one copy serves every format.
INLINE void float_tile(const pq_tile *tile, int panels, int tokens) {
    const pq_layout *f = tile->f;
    const uint8_t *span = tile->w, *x = tile->x;
    const size_t stride = tile->w_stride, x_stride = tile->x_stride;
    const vi bias = b_set(bias_of(f));
    totals y, start;
    EACH(t, tokens)
        EACH(p, panels) y[p][t] = f_zero();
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
                    EACH(p, panels) y[p][t] = f_fma(w[p], value, y[p][t]);
                }
            }
        }
    }
    // Added last, so that each chunk's many small terms meet a small sum.
    start_totals(start, tile, panels, tokens);
    EACH(t, tokens)
        EACH(p, panels) y[p][t] = f_add(y[p][t], start[p][t]);
    store_totals(y, tile, panels, tokens);
}
