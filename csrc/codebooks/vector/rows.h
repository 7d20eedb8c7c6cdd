// Dequantize and the dots, for formats that only have kernels for panels. Each 256 columns of a row stand as
// one row of a panel. That is unpacked to int8, and its codes are transposed back.
#pragma once
#include "vector/panel/stamp.h"
#include "vector/row/decode.h"

typedef struct {
    const pq_layout *f;
    void (*pack)(const uint8_t *rows, size_t stride, size_t blocks, uint8_t *panel);
    pq_int8_unpacker *unpack_to_int8;
    int zero_point;
} row_reader;

enum { ROW_STEP = LANES * MAX_BLOCK, MAX_ROW_BYTES = 144 }; // columns; for 256 columns, as nvfp4 has

// ROW_STEP columns of a row. Scales are in the panel's order.
typedef struct {
    vi codes[LANES][MAX_BLOCK / VECTOR_BYTES];
    vf scales[MAX_BLOCK / 16];
} row_step;

// Reads the step at `p`, where the row has `left` columns to go.
NOINLINE void read_step(const row_reader *how, const uint8_t *p, size_t left, row_step *out) {
    const pq_layout *f = how->f;
    const size_t stride = row_bytes(f, MAX_BLOCK);
    uint8_t scratch[LANES * MAX_ROW_BYTES + PACK_OVERREAD];
    vi panel[MAX_ROW_BYTES / 4], int8[MAX_BLOCK / 4 + 2 * MAX_GROUPS];
    if (left <= ROW_STEP) p = padded(p, row_bytes(f, left), scratch, LANES * stride + PACK_OVERREAD);
    how->pack(p, stride, MAX_BLOCK / f->size, (uint8_t *)panel);
    how->unpack_to_int8((const uint8_t *)panel, MAX_BLOCK, (uint8_t *)int8);

    // Of each 32 columns, the second 16 have their codes and their scale `gap` vectors further on if they are
    // a group.
    const size_t gap = f->group < SLICE ? 2 : 0, slice = SLICE / 4 + 2 + gap;
    ROLLED for (size_t i = 0; i < MAX_BLOCK / 16; i++) out->scales[i] =
        f_from_bits(int8[i / 2 * slice + (gap && i % 2 == 0 ? 4 : slice - 2)]);
    ROLLED for (size_t v = 0; v < MAX_BLOCK / VECTOR_BYTES; v++) {
        vi square[LANES];
        EACH(j, LANES_128) {
            const size_t i = v * LANES_128 + j;
            EACH(k, 4) square[4 * j + k] = int8[i / 2 * slice + i % 2 * (4 + gap) + k];
        }
        transpose(square);
        EACH(r, LANES) out->codes[r][v] = b_sub(square[r], b_set(how->zero_point));
    }
}

// Stores a row's weights, or multiplies them by floats.
INLINE double use_row(const row_reader *how, const uint8_t *row, size_t columns, sink to) {
    enum { PIECE = 64 }; // columns: the shortest block
    const size_t step_bytes = row_bytes(how->f, ROW_STEP);
    for (size_t done = 0; done < columns; done += ROW_STEP, row += step_bytes) {
        row_step step;
        read_step(how, row, columns - done, &step);
        ROLLED for (size_t at = 0; at < min_size(ROW_STEP, columns - done); at += PIECE) {
            const uint8_t *scales =
                (const uint8_t *)(step.scales + at % MAX_BLOCK / 16) + at / MAX_BLOCK * sizeof(float);
            EACH(i, PIECE / LANES) {
                const vf codes =
                    f_from_int(i_load_signed_bytes((const uint8_t *)step.codes + at + i * LANES));
                const vf weights = f_mul(codes, f_set(read_f32(scales + i * LANES / 16 * VECTOR_BYTES)));
                const size_t column = done + at + i * LANES;
                if (to.stores)
                    f_store(to.out + column, weights);
                else
                    to.total[i % 4] = f_fma(weights, f_load(to.x + column * sizeof(float)), to.total[i % 4]);
            }
        }
    }
    return total_of(to.total);
}

NOINLINE void dequantize_row(const row_reader *how, const uint8_t *row, size_t columns, float *out) {
    use_row(how, row, columns, (sink){.stores = true, .out = out});
}

NOINLINE double dot_with_floats(const row_reader *how, const uint8_t *a, const uint8_t *b, size_t columns) {
    return use_row(how, a, columns, (sink){.x = b});
}

// b is in a's format, or in q8_0. It is decoded a step at a time.
NOINLINE double dot_with_blocks(const row_reader *how, const uint8_t *a, const uint8_t *b, bool is_q8_0,
                                size_t columns) {
    const pq_layout *q8_0 = &pq_layouts[PQ_q8_0];
    double total = 0;
    for (size_t at = 0; at < columns; at += ROW_STEP) {
        const size_t count = min_size(ROW_STEP, columns - at);
        _Alignas(VECTOR_BYTES) float floats[ROW_STEP];
        if (is_q8_0)
            decode_row(q8_0, b + row_bytes(q8_0, at), count, (sink){.stores = true, .out = floats});
        else
            dequantize_row(how, b + row_bytes(how->f, at), count, floats);
        total += dot_with_floats(how, a + row_bytes(how->f, at), (const uint8_t *)floats, count);
    }
    return total;
}
