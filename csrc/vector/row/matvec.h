// One token times rows in ggml's layout. With so little work to a weight, making panels would not pay, so
// this goes along each row as a dot does, against activations that were laid out for it once.
#pragma once
#include "vector/activations.h"
#include "activation_blocks.h"
#include "superblock_dot.h"

// Adds LANES slices of the step at p, of which `left` columns are the row's own.
INLINE vf add_slices(const pq_layout *f, const uint8_t *p, int slice, const row_activations *x, size_t left,
                     vf total) {
    const row_blocks b = blocks_at(f, p, STEP_COLUMNS);
    const int groups = groups_in_slice(f), count = 2 / groups;
    vi wx[2][4];
    EACH(j, 4) {
        vi w[2];
        if (left <= (size_t)j * LANES_128 * SLICE) {
            EACH(part, groups) wx[part][j] = i_set(0);
            continue;
        }
        slice_codes(b, slice + j * LANES_128, int8_zero_point(f), w);
        const vi codes[2] = {x->codes[0][j], x->codes[1][j]};
        EACH(part, groups) wx[part][j] = products(w + part, codes + part, count, max_code_of(f));
    }
    EACH(part, groups) {
        vi whole =
            l128_interleave(slice_sums(wx[part], 4 * count * 127 * (is_wide(f) ? 255 : max_code_of(f))));
        if (!has_offset(f)) whole = i_add(whole, x->sums[part]);
        const lane_columns lanes = slice_columns(slice * SLICE + 16 * part, 1);
        const vf offset = has_offset(f) ? row_offsets(b, &lanes) : f_zero();
        const vf sum = add_scaled(f, total, f_from_int(whole), row_scales(b, &lanes), offset, x->scale,
                                  f_from_bits(x->sums[part]));
        // The next row's scale may be a NaN, so lanes past this one's end are left out, not multiplied by 0.
        int ends[LANES];
        EACH(i, LANES) ends[i] = i * SLICE + 16 * part;
        total = left >= LANES * SLICE
                    ? sum
                    : f_select(f_less(f_from_int(i_of(ends)), f_set((float)left)), sum, total);
    }
    return total;
}

// With 16-bit sums, a sub-scale costs nothing where a sum is widened, so the dot with q8_k is the quicker.
INLINE bool goes_by_superblocks(const pq_layout *f) { return HAS_16_BIT_SUMS && has_sub_scales(f); }

// A pq_activation_quantizer for that: linear's own codes and scales, in q8_k's layout.
NOINLINE void quantize_superblock_activations(const pq_activation_format *format, const uint8_t *x,
                                              pq_dtype dtype, size_t columns, float static_scale,
                                              uint8_t *out) {
    (void)format;
    for (size_t at = 0; at < columns; at += MAX_BLOCK, out += Q8_K_BYTES) {
        vf values[MAX_BLOCK / LANES];
        widen_block(x + at * dtype_bytes(dtype), dtype, MAX_BLOCK, values);
        const float absmax = absmax_of(values, MAX_BLOCK / LANES);
        const float bounded = absmax > SMALLEST_ACTIVATION ? absmax : SMALLEST_ACTIVATION;
        const float scale = !isfinite(absmax) ? NAN : static_scale ? 1 / static_scale : bounded / 127;
        if (static_scale) {
            ROLLED for (int v = 0; v < MAX_BLOCK / LANES; v++) {
                values[v] = nearest(f_mul(values[v], f_set(static_scale)), -127, 127);
            }
        }
        store_q8_k_block(values, static_scale ? 1 : 127 / bounded, scale, out);
    }
}

INLINE void superblock_matvec(const pq_layout *f, const uint8_t *w, size_t rows, size_t columns,
                              const uint8_t *x, const float *bias, float *y) {
    for (size_t row = 0; row < rows; row++, w += row_bytes(f, columns))
        write_f32(y + row, dot_q8_k(f, w, x, columns, true) + (bias ? read_f32(bias + row) : 0));
}

INLINE void matvec(const pq_layout *f, const uint8_t *w, size_t rows, size_t columns, const uint8_t *end,
                   const uint8_t *quantized, const float *bias, float *y) {
    if (goes_by_superblocks(f)) {
        superblock_matvec(f, w, rows, columns, quantized, bias, y);
        return;
    }
    const size_t stride = row_bytes(f, columns);
    for (size_t row = 0; row < rows; row++, w += stride) {
        const row_activations *x = (const row_activations *)quantized;
        const uint8_t *p = w;
        vf total = f_zero();
        size_t left = columns;
        for (; left >= STEP_COLUMNS; left -= STEP_COLUMNS, p += step_bytes(f)) {
            prefetch_bytes(p + PREFETCH_BYTES, step_bytes(f));
            EACH(chunk, STEP / LANES) total = add_slices(f, p, chunk * LANES, x++, LANES * SLICE, total);
        }
        if (left) {
            uint8_t scratch[MAX_STEP_BYTES];
            prefetch_bytes(p + PREFETCH_BYTES, step_bytes(f) / 2);
            if (end - p < step_bytes(f)) p = whole_step(f, p, left, scratch);
            EACH(chunk, STEP / LANES)
                if (left > (size_t)chunk * LANES * SLICE)
                    total = add_slices(f, p, chunk * LANES, x++, left - chunk * LANES * SLICE, total);
        }
        write_f32(y + row, f_sum(total) + (bias ? read_f32(bias + row) : 0));
    }
}

INLINE pq_activation_input matvec_input(const pq_layout *f) {
    return (pq_activation_input){goes_by_superblocks(f) ? quantize_superblock_activations
                                                        : quantize_activations,
                                 {.block = goes_by_superblocks(f) ? MAX_BLOCK : 0,
                                  .group = slice_group(f),
                                  .run = slice_group(f),
                                  .sums = has_offset(f) ? SUMS_SCALED : SUMS_START,
                                  .zero_point = int8_zero_point(f),
                                  .along_row = true}};
}
