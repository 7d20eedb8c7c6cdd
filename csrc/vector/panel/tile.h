// What all microkernels share. A lane is a row of weights and activations are broadcast, so that no sum ever
// crosses lanes.
#pragma once
#include "unpack.h"

typedef vf tile_totals[MAX_TILE_PANELS][MAX_TILE_TOKENS];

INLINE void load_totals(tile_totals y, const pq_tile *tile, int panels, int tokens) {
    EACH(p, panels) {
        const size_t row = tile->row + p * tile->row_step;
        const vf bias = tile->bias ? f_load(tile->bias + row) : f_zero();
        EACH(t, tokens) y[p][t] = bias;
    }
    if (!tile->accumulates) return;
    EACH(t, tokens)
        EACH(p, panels) y[p][t] = f_load(tile->tokens[t].y + tile->row + p * tile->row_step);
}

INLINE void store_totals(tile_totals y, const pq_tile *tile, int panels, int tokens) {
    const pq_token *const list = tile->tokens;
    const size_t row = tile->row, step = tile->row_step;
    EACH(t, tokens) {
        float *const out = list[t].y + row;
        EACH(p, panels) f_store(out + p * step, y[p][t]);
    }
}

// Where each token's next record is: start[t] + at.
typedef struct {
    const uint8_t *start[MAX_TILE_TOKENS];
    size_t at;
} tile_inputs;

INLINE void load_inputs(tile_inputs *x, const pq_tile *tile, int tokens) {
    EACH(t, tokens) x->start[t] = tile->tokens[t].x;
    x->at = tile->x_offset;
}

INLINE const uint8_t *input_of(const tile_inputs *x, int token) { return x->start[token] + x->at; }

// The weights to prefetch, for a loop that takes `columns` at a time.
typedef struct {
    const uint8_t *at;
    size_t stride, step;
} prefetcher;

INLINE prefetcher prefetcher_for(const pq_tile *tile, const pq_layout *f, int columns) {
    return (prefetcher){tile->ahead, tile->ahead_stride, divide_up(tile->ahead_step, f->size / columns)};
}

// A tile on int8 panels is one of several that share the prefetching, so its share for `columns` is small.
INLINE void prefetch_share(prefetcher *ahead, int columns, int panels) {
    EACH(p, panels) prefetch_bytes(ahead->at + p * ahead->stride, max_int(columns * LANES / 4, 4 * columns));
    ahead->at += ahead->step;
}

// A tile on packed panels prefetches a slice's share of the block as it starts each slice, at start + column.
INLINE void prefetch_for_slice(const prefetcher *ahead, const pq_layout *f, int start, int column,
                               int panels) {
    const k_unroll slice = {.start = start + column, .length = min_int(f->size, SLICE)};
    if (column % SLICE) return;
    EACH(p, panels) prefetch_k_unroll(f, ahead->at + p * ahead->stride, slice);
}

INLINE k_unroll packed_k_unroll(const pq_layout *f, int tokens, int length) {
    k_unroll at =
        first_k_unroll(f, f->group == MAX_BLOCK ? 4 * SLICE : length); // makes tq2_0's shifts constants
    at.loads_once = tokens <= 2 && f->codes.low.bits == 4 && f->codes.low.run == 16;
    return at;
}
