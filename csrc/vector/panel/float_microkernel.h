// The microkernel for float32 activations. It reads int8 panels, and takes the format at run time.
#pragma once
#include "tile.h"

INLINE void float_microkernel(const pq_tile *tile, int panels, int tokens) {
    const pq_layout *f = tile->f;
    const uint8_t *group = tile->w;
    const size_t stride = tile->w_stride;
    const vi zero_point = b_set(tile->zero_point);
    tile_inputs x;
    tile_totals y, start;
    load_inputs(&x, tile, tokens);
    EACH(t, tokens)
        EACH(p, panels) y[p][t] = f_zero();
    for (size_t left = tile->columns / slice_group(f); left; left--, group += int8_group_bytes(f)) {
        vf scale[MAX_TILE_PANELS], offset[MAX_TILE_PANELS];
        EACH(p, panels) {
            const uint8_t *scales = group + p * stride + int8_scale_at(f);
            scale[p] = f_load(scales);
            offset[p] = has_offset(f) ? f_load(scales + VECTOR_BYTES) : f_zero();
        }
        ROLLED for (int i = 0; i < slice_group(f) / 4; i++, x.at += 4 * sizeof(float)) {
            vi codes[MAX_TILE_PANELS];
            EACH(p, panels) codes[p] = b_sub(i_load(group + p * stride + i * VECTOR_BYTES), zero_point);
            EACH(k, 4) {
                vf w[MAX_TILE_PANELS];
                EACH(p, panels) w[p] = f_fma(byte_to_float((lane_byte){codes[p], k}), scale[p], offset[p]);
                EACH(t, tokens) {
                    const vf value = f_set(read_f32(input_of(&x, t) + k * sizeof(float)));
                    EACH(p, panels) y[p][t] = f_fma(w[p], value, y[p][t]);
                }
            }
        }
    }
    // Added last, so that each K-block's many small terms meet a small sum.
    load_totals(start, tile, panels, tokens);
    EACH(t, tokens)
        EACH(p, panels) y[p][t] = f_add(y[p][t], start[p][t]);
    store_totals(y, tile, panels, tokens);
}
