// The quantizer's loop: turn LANES rows into lanes, choose, and write.
#pragma once
#include "rules.h"
#include "superblocks.h"

INLINE void choose_plain(const pq_layout *f, const pq_rule *rule, batch *b) {
    pq_method method = rule->method;
    if (method == PQ_GGML && f->rule != BY_SYMMETRIC && b->importance) {
        by_importance(f, b);
    } else if (method == PQ_RMSE || method == PQ_MAD || method == PQ_WEIGHTED) {
        least_error(f, rule, b);
    } else if (has_offset(f)) {
        min_max(f, b);
    } else {
        const float divisor = method == PQ_FULL_RANGE ? rule->parameter : (float)abs(far_end(f));
        if (method == PQ_GGML) method = f->rule == BY_SYMMETRIC ? PQ_SYMMETRIC : PQ_FULL_RANGE;
        vi full[MAX_PLAIN_BLOCK], full_scale = i_set(0);
        if (method != PQ_SYMMETRIC) {
            full_range(f, divisor, b);
            if (method == PQ_FULL_RANGE) return;
            memcpy(full, b->codes, f->size * sizeof(vi));
            full_scale = b->scale;
        }
        symmetric(f, b);
        if (method != PQ_SYMMETRIC) one_of_two(f, rule, b, full_scale, full);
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
    if (f->rule == BY_EXPONENT) return m_bits(f_is_finite(b->largest));
    vi size = i_and(b->scale, i_set(0x7fff));
    if (has_offset(f)) size = i_max(size, i_and(b->offset, i_set(0x7fff)));
    return m_bits(m_and(f_less(b->largest, f_set(TOO_LARGE)), f_less(f_from_int(size), f_set(0x7c00))));
}

enum { QUANTIZE_AHEAD = 4096 }; // bytes to prefetch ahead

INLINE size_t quantize(const pq_layout *f, const pq_rule *rule, const uint8_t *x, pq_dtype dtype, size_t rows,
                       size_t columns, uint8_t *out) {
    const size_t blocks = columns / f->size, x_stride = columns * dtype_bytes(dtype),
                 stride = blocks * f->bytes;
    const bool uses_row_power = rule->importance && (f->rule == BY_FULL_RANGE || f->rule == BY_MIN_MAX);
    size_t first_bad = NO_BLOCK;
    batch b;
    for (size_t row = 0; row < rows && first_bad == NO_BLOCK; row += LANES) {
        const int lanes = (int)min_size(LANES, rows - row);
        if (uses_row_power) b.row_power = mean_squares(x + row * x_stride, dtype, lanes, columns, b.x);
        for (size_t block = 0; block < blocks; block++) {
            const uint8_t *source = x + row * x_stride + block * f->size * dtype_bytes(dtype);
            if (!has_subs(f))
                for (size_t at = 0; at < LANES * f->size * dtype_bytes(dtype); at += 256)
                    prefetch_bytes(source + QUANTIZE_AHEAD + at, 256);
            b.largest = load_columns(source, dtype, x_stride, lanes, f->size, b.x);
            b.importance = rule->importance ? rule->importance + block * f->size : NULL;
            switch (f->rule) {
            case BY_EXPONENT: by_exponent(f, &b); break;
            case BY_LEVELS: choose_levels(f, &b); break;
            case BY_SUPERBLOCK: choose_superblock(f, &b); break;
            default: choose_plain(f, rule, &b);
            }

            // A batch that is not full is written to the side, and only its real blocks are copied out.
            uint8_t *target = out + row * stride + block * f->bytes, side[LANES * MAX_BLOCK_BYTES];
            encode(f, &b, lanes == LANES ? target : side, lanes == LANES ? stride : (size_t)f->bytes);
            if (lanes < LANES)
                ROLLED for (int r = 0; r < lanes; r++)
                    memcpy(target + r * stride, side + r * f->bytes, f->bytes);

            const unsigned sound = sound_lanes(f, &b);
            if (sound != (1u << LANES) - 1)
                ROLLED for (int r = 0; r < lanes; r++) if (!(sound >> r & 1)) first_bad =
                    min_size(first_bad, (row + r) * blocks + block);
        }
    }
    return first_bad;
}
