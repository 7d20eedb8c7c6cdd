// The quantizer's loop: turn LANES rows into lanes, choose, and write.
#pragma once
#include "rules.h"
#include "superblocks.h"

NOINLINE void choose_plain(const pq_layout *f, const pq_rule *rule, batch *b) {
    const direct_rule direct = spelled_out(f, rule);
    switch (direct.method) {
    case PQ_GGML: by_importance(f, b); break;
    case PQ_TIE_BREAK:
    case PQ_BEST_OF_TWO: one_of_two(f, rule, b); break;
    case PQ_RMSE:
    case PQ_MAD:
    case PQ_WEIGHTED: least_error(f, rule, b); break;
    default: by_direct_rule(f, direct, b);
    }
}

NOINLINE vf mean_squares(const uint8_t *x, pq_dtype dtype, int rows, size_t columns, vf *stage) {
    vf sum = f_zero();
    for (size_t at = 0; at < columns; at += MAX_BLOCK) {
        const int n = (int)min_size(MAX_BLOCK, columns - at);
        load_columns(x + at * dtype_bytes(dtype), dtype, columns * dtype_bytes(dtype), rows, n, stage);
        sum = add_squares(sum, n, stage);
    }
    return f_div(sum, f_set((float)columns));
}

// A bit for each lane whose values and stored scales are all finite.
INLINE unsigned sound_lanes(const pq_layout *f, const batch *b) {
    if (has_e8m0_scale(f)) return m_bits(f_is_finite(b->largest));
    return m_bits(m_and(f_less(b->largest, f_set(TOO_LARGE)), fits_float16(f, b->scale, b->offset)));
}

INLINE size_t quantize(const pq_layout *f, const pq_rule *rule, const uint8_t *x, pq_dtype dtype, size_t rows,
                       size_t columns, uint8_t *out) {
    const size_t blocks = columns / f->size, x_stride = columns * dtype_bytes(dtype),
                 stride = blocks * f->bytes;
    const bool uses_row_power =
        rule->importance && (f->quantizer == QUANTIZER_FULL_RANGE || f->quantizer == QUANTIZER_MIN_MAX);
    size_t first_bad = NO_BLOCK, row = 0;
    const bool is_plain = !has_sub_scales(f) && !f->codebook;
    if (is_plain && blocks == 1 && is_direct(spelled_out(f, rule).method))
        row = quantize_directly(f, spelled_out(f, rule), x, dtype, rows, out);
    batch b;
    b.offset = i_set(0);
    for (; row < rows && first_bad == NO_BLOCK; row += LANES) {
        const int lanes = (int)min_size(LANES, rows - row);
        if (uses_row_power) b.row_power = mean_squares(x + row * x_stride, dtype, lanes, columns, b.x);
        for (size_t block = 0; block < blocks; block++) {
            const uint8_t *source = x + row * x_stride + block * f->size * dtype_bytes(dtype);
            b.largest = load_columns(source, dtype, x_stride, lanes, f->size, b.x);
            b.importance = rule->importance ? rule->importance + block * f->size : NULL;
            switch (f->quantizer) {
            case QUANTIZER_MXFP4: by_exponent(f, &b); break;
            case QUANTIZER_IQ4: choose_iq4(f, &b); break;
            case QUANTIZER_Q2_K:
            case QUANTIZER_Q3_K:
            case QUANTIZER_Q4_K:
            case QUANTIZER_Q6_K: choose_superblock(f, &b); break;
            default: choose_plain(f, rule, &b);
            }

            // A batch that is not full is written to the scratch, and only its real blocks are copied out.
            uint8_t *target = out + row * stride + block * f->bytes, scratch[LANES * MAX_BLOCK_BYTES];
            vi codes[MAX_BLOCK / 4];
            ROLLED for (int i = 0; i < f->size / 4; i++) codes[i] = b_pack(b.codes + 4 * i);
            encode(f, b.scale, b.offset, b.subs, codes, lanes == LANES ? target : scratch,
                   lanes == LANES ? stride : (size_t)f->bytes);
            if (lanes < LANES)
                ROLLED for (int r = 0; r < lanes; r++)
                    memcpy(target + r * stride, scratch + r * f->bytes, f->bytes);

            const unsigned sound = sound_lanes(f, &b);
            if (sound != ALL_LANES)
                ROLLED for (int r = 0; r < lanes; r++) if (!(sound >> r & 1)) first_bad =
                    min_size(first_bad, (row + r) * blocks + block);
        }
    }
    return first_bad;
}
