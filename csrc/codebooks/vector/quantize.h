// The quantizer's loop for the grid and direct formats: transpose LANES rows into lanes, encode, and write.
#pragma once
#include "direct.h"
#include "grid_block.h"
#include "search_constants.h"

// Fills each lane's block as words, and returns a bit for each lane whose values and scale are in range.
INLINE unsigned encode_lanes(const pq_layout *f, pq_method method, const vf *x, vf largest,
                             const float *importance, vi *words) {
    vi scale;
    if (f->quantizer == QUANTIZER_NVFP4) {
        encode_nvfp4(x, words);
        return m_bits(f_less(largest, f_set(TOO_LARGE_FOR_NVFP4)));
    }
    if (f->quantizer == QUANTIZER_GRID)
        scale = encode_grid(f->grid, method, x, importance, words);
    else if (f->quantizer == QUANTIZER_SIGN)
        scale = encode_q1_0(x, words);
    else
        scale =
            f == &pq_layouts[PQ_tq1_0] ? encode_tq1_0(x, largest, words) : encode_tq2_0(x, largest, words);
    return m_bits(m_and(f_less(largest, f_set(TOO_LARGE)), f_is_finite(f_from_half(scale))));
}

// Writes each lane's block 16 bytes at a time. The last 16 may overlap those before, and start in the middle
// of a word.
INLINE void store_lanes(const vi *words, int bytes, uint8_t *out, size_t stride) {
    ROLLED for (int done = 0; done < bytes; done += 16) {
        const int at = min_int(done, bytes - 16);
        vi four[4];
        EACH(i, 4) four[i] = words[at / 4 + i];
        if (at % 4)
            EACH(i, 4) four[i] = i_or(i_right(four[i], 16), i_left(words[at / 4 + i + 1], 16));
        store_words(out + at, stride, four, 4);
    }
}

// The searches index tables by what they work out from the weights, so they must never see a NaN or an
// infinity.
INLINE void clear_bad_lanes(vf largest, vf *x) {
    const vm is_sound = f_less(largest, f_set(TOO_LARGE));
    if (m_bits(is_sound) == ALL_LANES) return;
    ROLLED for (int i = 0; i < GRID_BLOCK; i++) x[i] = f_select(is_sound, x[i], f_zero());
}

NOINLINE size_t quantize_in_lanes(const pq_layout *f, const pq_rule *rule, const uint8_t *x, pq_dtype dtype,
                                  size_t rows, size_t columns, uint8_t *out) {
    const float *importance = f->grid ? rule->importance : NULL;
    const size_t blocks = importance ? columns / f->size : 1, block_stride = f->size * dtype_bytes(dtype);
    const size_t x_stride = blocks * block_stride, stride = blocks * f->bytes;
    if (!importance) rows *= columns / f->size;
    size_t first_bad = NO_BLOCK;
    for (size_t row = 0; row < rows && first_bad == NO_BLOCK; row += LANES) {
        const int lanes = (int)min_size(LANES, rows - row);
        for (size_t block = 0; block < blocks; block++) {
            vf values[MAX_BLOCK];
            vi words[MAX_BLOCK_BYTES / 4];
            const vf largest = load_columns(x + row * x_stride + block * block_stride, dtype, x_stride, lanes,
                                            f->size, values);
            if (f->grid) clear_bad_lanes(largest, values);
            const unsigned sound = encode_lanes(f, rule->method, values, largest,
                                                importance ? importance + block * f->size : NULL, words);
            // Lanes past the last row repeat the first, so the first bad lane is always a real one.
            if (sound != ALL_LANES)
                first_bad = min_size(first_bad, (row + lowest_bit(~sound)) * blocks + block);

            uint8_t *target = out + row * stride + block * f->bytes, scratch[LANES * MAX_BLOCK_BYTES];
            store_lanes(words, f->bytes, lanes == LANES ? target : scratch,
                        lanes == LANES ? stride : (size_t)f->bytes);
            if (lanes == LANES) continue;
            ROLLED for (int r = 0; r < lanes; r++)
                memcpy(target + r * stride, scratch + r * f->bytes, f->bytes);
        }
    }
    return first_bad;
}
