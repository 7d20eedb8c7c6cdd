// The microkernel for float32 activations. It reads int8 panels, and takes the format at run time.
#pragma once
#include "tile.h"

// Byte `byte` of each lane, unsigned.
INLINE vf code_to_float(vi codes, int byte) {
#if PQ_X86
    return f_from_int(spread_byte(codes, byte, 1));
#else
    return f_from_int(i_and(i_shift_right(codes, 8 * byte), i_set(0xff)));
#endif
}

// Each weight is code * scale + offset. With `folds_zero_point`, the zero point times the scale is the
// offset, which saves a subtraction. Both products are exact.
INLINE void multiply_floats(const pq_tile *tile, int panels, int tokens, bool folds_zero_point) {
    const pq_layout *f = tile->f;
    const uint8_t *group = tile->w;
    const size_t stride = tile->w_stride;
    const bool is_signed = !tile->zero_point && !has_offset(f);
    const vi to_unsigned = b_set(is_signed ? 128 : 0);
    const vf minus_zero_point = f_set(is_signed ? -128.0f : (float)-tile->zero_point);
    // A line for each four columns keeps memory busy, which a token or two would otherwise wait for.
    prefetcher ahead = prefetcher_for(tile, f, 4);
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
            const vf folded = folds_zero_point ? f_mul(scale[p], minus_zero_point) : f_zero();
            offset[p] = has_offset(f) ? f_load(scales + VECTOR_BYTES) : folded;
        }
        ROLLED for (int i = 0; i < slice_group(f) / 4; i++, x.at += 4 * sizeof(float)) {
            vi codes[MAX_TILE_PANELS];
            EACH(p, panels) codes[p] = i_xor(i_load(group + p * stride + i * VECTOR_BYTES), to_unsigned);
            if (tokens <= 2) prefetch_share(&ahead, 4, panels);
            EACH(k, 4) {
                vf w[MAX_TILE_PANELS];
                EACH(p, panels) {
                    const vf code = code_to_float(codes[p], k);
                    w[p] =
                        f_fma(folds_zero_point ? code : f_add(code, minus_zero_point), scale[p], offset[p]);
                }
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

// An E8M0 scale times the zero point may overflow where no weight does.
INLINE void float_microkernel(const pq_tile *tile, int panels, int tokens) {
    if (has_e8m0_scale(tile->f))
        multiply_floats(tile, panels, tokens, false);
    else
        multiply_floats(tile, panels, tokens, true);
}
