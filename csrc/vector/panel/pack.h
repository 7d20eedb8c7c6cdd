// Rows in ggml's layout to panels, and back. linear/microkernel.h draws a panel.
#pragma once
#include "unpack.h"
#include "vector/quantize/batch.h"

INLINE void pack(const pq_layout *f, const uint8_t *rows, size_t stride, size_t blocks, uint8_t *panel) {
    for (size_t b = 0; b < blocks; b++, rows += f->bytes, panel += panel_block_bytes(f)) {
        const uint8_t *p = rows + words_at(f);
        uint8_t *out = panel + words_at(f) * LANES;
        const int squares = words_of(f) / LANES;
        ROLLED for (int square = 0; square < squares; square++) {
            vi words[LANES];
            EACH(r, LANES) words[r] = i_load(p + r * stride + square * VECTOR_BYTES);
            transpose(words);
            EACH(i, LANES) i_store(out + (square * LANES + i) * VECTOR_BYTES, words[i]);
        }
        EACH(piece, (words_of(f) % LANES + 3) / 4) {
            const int first = squares * LANES + 4 * piece;
            vi words[4];
            load_words(p + 4 * first, stride, words);
            EACH(i, min_int(4, words_of(f) - first)) i_store(out + (first + i) * VECTOR_BYTES, words[i]);
        }
        EACH(r, tail_bytes(f) ? LANES : 0)
            memcpy(panel + f->scales.at * LANES + r * tail_bytes(f), rows + r * stride + f->scales.at,
                   tail_bytes(f));
    }
}

INLINE void unpack(const pq_layout *f, const uint8_t *panel, size_t blocks, uint8_t *rows, size_t stride) {
    for (size_t b = 0; b < blocks; b++, panel += panel_block_bytes(f)) {
        vi words[MAX_BLOCK_BYTES / 4];
        EACH(i, words_of(f)) words[i] = i_load(panel + words_at(f) * LANES + i * VECTOR_BYTES);
        store_blocks(f, words, tail_bytes(f) ? panel_tail(f, panel) : i_set(0), rows + b * f->bytes, stride);
    }
}
