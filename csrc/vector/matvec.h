// One token times rows in ggml's layout. With so little work to a weight, making panels would not pay, so
// this goes along each row as a dot does, against activations that were laid out for it once.
#pragma once
#include "activations.h"
#include "dot.h"

// Adds LANES slices of the step at p, of which `left` columns are the row's own.
INLINE vf add_row_part(const pq_layout *f, const uint8_t *p, int slice, const rounded_slices *x, size_t left,
                       vf total) {
    const int groups = halves_of(f), count = 2 / groups;
    vi wx[2][4];
    EACH(j, 4) {
        vi w[2];
        if (left <= (size_t)j * QUADS * SLICE) {
            EACH(half, groups) wx[half][j] = i_set(0);
            continue;
        }
        row_codes(f, p, slice + j * QUADS, bias_of(f), w);
        const vi codes[2] = {x->codes[0][j], x->codes[1][j]};
        EACH(half, groups) wx[half][j] = products(w + half, codes + half, count, reach_of(f));
    }
    EACH(half, groups) {
        vi whole = slice_sums(wx[half], 4 * count * 127 * (is_wide(f) ? 255 : reach_of(f)));
        if (!has_offset(f)) whole = i_add(whole, x->extra[half]);
        const vf offset = has_offset(f) ? row_offsets(f, p, slice, half) : f_zero();
        const vf sum = add_scaled(f, total, f_from_int(whole), row_scales(f, p, slice, half), offset,
                                  x->scale, f_from_bits(x->extra[half]));
        // The next row's scale may be a NaN, so lanes past this one's end are left out, not multiplied by 0.
        int ends[LANES];
        EACH(i, LANES) ends[i] = i * SLICE + 16 * half;
        total = left >= LANES * SLICE
                    ? sum
                    : f_select(f_less(f_from_int(i_of(ends)), f_set((float)left)), sum, total);
    }
    return total;
}

INLINE void matvec(const pq_layout *f, const uint8_t *w, size_t rows, size_t columns, const uint8_t *end,
                   const uint8_t *rounded, const float *bias, float *y) {
    const size_t stride = row_bytes(f, columns);
    for (size_t row = 0; row < rows; row++, w += stride) {
        const rounded_slices *x = (const rounded_slices *)rounded;
        const uint8_t *p = w;
        vf total = f_zero();
        size_t left = columns;
        for (; left >= STEP_COLUMNS; left -= STEP_COLUMNS, p += step_bytes(f)) {
            prefetch_bytes(p + READ_AHEAD, step_bytes(f));
            EACH(part, STEP / LANES) total = add_row_part(f, p, part * LANES, x++, LANES * SLICE, total);
        }
        if (left && f->size < STEP_COLUMNS) {
            uint8_t side[MAX_STEP_BYTES];
            prefetch_bytes(p + READ_AHEAD, step_bytes(f) / 2);
            if (end - p < step_bytes(f)) p = whole_step(f, p, left, side);
            EACH(part, STEP / LANES)
                if (left > (size_t)part * LANES * SLICE)
                    total = add_row_part(f, p, part * LANES, x++, left - part * LANES * SLICE, total);
        }
        write_f32(y + row, f_sum(total) + read_f32(bias + row));
    }
}
