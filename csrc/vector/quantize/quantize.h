// The quantizer's loop: transpose LANES rows into lanes, choose scales and codes, and write the blocks.
#pragma once
#include "least_error.h"
#include "methods.h"
#include "superblocks.h"

// For a block with one float16 scale and no codebook.
NOINLINE void choose_by_method(const pq_layout *f, const pq_rule *rule, batch *b) {
    switch (rule->method) {
    case PQ_TIE_BREAK:
    case PQ_BEST_OF_TWO: by_one_of_two(f, rule, b); break;
    case PQ_RMSE:
    case PQ_MAD:
    case PQ_WEIGHTED: by_least_error(f, rule->method, b); break;
    default: by_range(f, range_method_of(f, rule), b);
    }
}

INLINE void choose(const pq_layout *f, const pq_rule *rule, batch *b) {
    switch (f->quantizer) {
    case QUANTIZER_MXFP4: choose_mxfp4(f, b); break;
    case QUANTIZER_IQ4: choose_iq4(f, b); break;
    case QUANTIZER_Q2_K:
    case QUANTIZER_Q3_K:
    case QUANTIZER_Q4_K:
    case QUANTIZER_Q6_K: choose_superblock(f, b); break;
    default: choose_by_method(f, rule, b);
    }
}

NOINLINE vf mean_squares(const uint8_t *x, pq_dtype dtype, int rows, size_t columns, vf *scratch) {
    vf sum = f_zero();
    for (size_t at = 0; at < columns; at += MAX_BLOCK) {
        const int n = (int)min_size(MAX_BLOCK, columns - at);
        load_columns(x + at * dtype_bytes(dtype), dtype, columns * dtype_bytes(dtype), rows, n, scratch);
        sum = add_squares(sum, n, scratch);
    }
    return f_div(sum, f_set((float)columns));
}

// Writes the first `lanes` blocks, `stride` bytes apart. A batch that is not full goes by way of a scratch.
INLINE void write_batch(const pq_layout *f, const batch *b, int lanes, uint8_t *out, size_t stride) {
    uint8_t scratch[LANES * MAX_BLOCK_BYTES];
    vi codes[MAX_BLOCK / 4];
    ROLLED for (int i = 0; i < f->size / 4; i++) codes[i] = b_pack(b->codes + 4 * i);
    const bool is_full = lanes == LANES;
    encode(f, b->scale, b->offset, b->subs, codes, is_full ? out : scratch,
           is_full ? stride : (size_t)f->bytes);
    if (is_full) return;
    ROLLED for (int r = 0; r < lanes; r++) memcpy(out + r * stride, scratch + r * f->bytes, f->bytes);
}

// A bit for each lane that has a weight or a stored scale that the format cannot hold.
INLINE unsigned bad_lanes(const pq_layout *f, const batch *b) {
    if (has_e8m0_scale(f)) return m_bits(f_is_finite(b->largest)) ^ ALL_LANES;
    return m_bits(m_and(f_less(b->largest, f_set(TOO_LARGE)), fits_float16(f, b->scale, b->offset))) ^
           ALL_LANES;
}

// Returns the first block that cannot be quantized, or NO_BLOCK. Without importance, each row is one block.
INLINE size_t quantize(const pq_layout *f, const pq_rule *rule, const uint8_t *x, pq_dtype dtype, size_t rows,
                       size_t columns, uint8_t *out) {
    const size_t blocks = columns / f->size, x_bytes = f->size * dtype_bytes(dtype);
    const bool searches = rule->method == PQ_GGML && rule->importance && searches_with_importance(f);
    const int blocks_at_once = searches ? SEARCH_WEIGHTS / f->size : 1;
    size_t first_bad = NO_BLOCK, row = 0;
    if (!has_sub_scales(f) && !f->codebook && blocks == 1 && !searches && needs_only_range(rule->method))
        row = quantize_directly(f, range_method_of(f, rule), x, dtype, rows, out);

    vf weights[MAX_BLOCK];
    vi codes[MAX_BLOCK];
    batch batches[SEARCH_WEIGHTS / MIN_GROUP];
    for (; row < rows && first_bad == NO_BLOCK; row += LANES) {
        const int lanes = (int)min_size(LANES, rows - row);
        const vf row_power =
            searches ? mean_squares(x + row * blocks * x_bytes, dtype, lanes, columns, weights) : f_zero();
        for (size_t block = 0; block < blocks; block += blocks_at_once) {
            const int count = (int)min_size(blocks_at_once, blocks - block);
            const size_t first = row * blocks + block;
            ROLLED for (int k = 0; k < count; k++) {
                batch *b = batches + k;
                b->x = weights + k * f->size;
                b->codes = codes + k * f->size;
                b->importance = rule->importance ? rule->importance + (block + k) * f->size : NULL;
                b->largest =
                    load_columns(x + (first + k) * x_bytes, dtype, blocks * x_bytes, lanes, f->size, b->x);
                b->offset = i_set(0);
            }
            if (searches)
                by_importance(f, row_power, count, batches);
            else
                choose(f, rule, batches);
            ROLLED for (int k = 0; k < count; k++) {
                write_batch(f, batches + k, lanes, out + (first + k) * f->bytes, blocks * f->bytes);
                const unsigned bad = bad_lanes(f, batches + k); // spare lanes repeat lane 0
                if (bad) first_bad = min_size(first_bad, first + k + lowest_bit(bad) * blocks);
            }
        }
    }
    return first_bad;
}
