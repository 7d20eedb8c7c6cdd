// The dot products of one row with another quantized row.
#pragma once
#include "decode.h"

// For two rows that do not suit dot_int8: decodes b a piece at a time, with kernels that exist anyway.
INLINE double dot_decoded(const pq_layout *f, const uint8_t *a, const uint8_t *b, size_t columns,
                          void (*decode)(const uint8_t *, size_t, float *), pq_dot_kernel *dot) {
    enum { PIECE = 2048 };
    vf floats[PIECE / LANES];
    floats[0] = f_zero(); // only to show gcc that it is written
    double total = 0;
    for (size_t at = 0; at < columns; at += PIECE) {
        const size_t count = min_size(PIECE, columns - at);
        decode(b + row_bytes(f, at), divide_up(count, f->size), (float *)floats);
        total += dot(a + row_bytes(f, at), (const uint8_t *)floats, count);
    }
    return total;
}

// a's format is f, and b's is g, which has no offset.
INLINE double dot_int8(const pq_layout *f, const pq_layout *g, const uint8_t *a, const uint8_t *b,
                       size_t columns) {
    const int bias = SIGNED_CODES ? 0 : bias_of(f), reach = is_wide(f) ? ANY_BYTES : reach_of(f);
    const int groups = halves_of(f), count = 2 / groups; // vectors to a group
    const int largest = 4 * count * 128 *
                        (is_wide(f)                        ? 128
                         : bias_of(f) > reach - bias_of(f) ? bias_of(f)
                                                           : reach - bias_of(f));
    const vi constant[2] = {b_set(has_offset(f) ? 1 : bias), b_set(has_offset(f) ? 1 : bias)};
    vf total[4] = {f_zero(), f_zero(), f_zero(), f_zero()};
    for (size_t at = 0; at < columns; at += STEP_COLUMNS, a += step_bytes(f), b += step_bytes(g)) {
        uint8_t side[2][MAX_STEP_BYTES];
        const uint8_t *p = whole_step(f, a, columns - at, side[0]),
                      *q = whole_step(g, b, columns - at, side[1]);
        EACH(part, STEP / LANES) {
            const int slice = part * LANES;
            vi wx[2][4], x_only[2][4];
            EACH(j, 4) {
                vi w[2], x[2];
                row_codes(f, p, slice + j * QUADS, bias, w);
                row_codes(g, q, slice + j * QUADS, 0, x);
                EACH(half, groups) {
                    wx[half][j] = products(w + half, x + half, count, reach);
                    x_only[half][j] = products(constant, x + half, count, has_offset(f) ? 1 : reach);
                    if (bias) wx[half][j] = i_sub(wx[half][j], x_only[half][j]);
                }
            }
            EACH(half, groups) {
                vf sum = f_mul(f_from_int(slice_sums(wx[half], largest)), row_scales(f, p, slice, half));
                if (has_offset(f))
                    sum = f_fma(f_from_int(slice_sums(x_only[half], 1024)), row_offsets(f, p, slice, half),
                                sum);
                vf *into = &total[2 * part + half];
                *into = f_fma(sum, row_scales(g, q, slice, half % halves_of(g)), *into);
            }
        }
    }
    return total_of(total);
}

// Whether two rows of this format can go through dot_int8. mxfp4's scales are too large to multiply in turn.
INLINE bool suits_int8(const pq_layout *f) {
    return !has_offset(f) && !has_subs(f) && f->rule != BY_EXPONENT;
}
