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
    const int zero_point = SIGNED_CODES ? 0 : int8_zero_point(f),
              max_code = is_wide(f) ? ANY_BYTES : max_code_of(f);
    const int groups = groups_in_slice(f), count = 2 / groups; // vectors to a group
    const int largest =
        4 * count * 128 *
        (is_wide(f)                                           ? 128
         : int8_zero_point(f) > max_code - int8_zero_point(f) ? int8_zero_point(f)
                                                              : max_code - int8_zero_point(f));
    const vi constant[2] = {b_set(has_offset(f) ? 1 : zero_point), b_set(has_offset(f) ? 1 : zero_point)};
    vf total[4] = {f_zero(), f_zero(), f_zero(), f_zero()};
    for (size_t at = 0; at < columns; at += STEP_COLUMNS, a += step_bytes(f), b += step_bytes(g)) {
        uint8_t scratch[2][MAX_STEP_BYTES];
        const uint8_t *p = whole_step(f, a, columns - at, scratch[0]),
                      *q = whole_step(g, b, columns - at, scratch[1]);
        EACH(chunk, STEP / LANES) {
            const int slice = chunk * LANES;
            vi wx[2][4], x_only[2][4];
            EACH(j, 4) {
                vi w[2], x[2];
                row_codes(f, p, slice + j * LANES_128, zero_point, w);
                row_codes(g, q, slice + j * LANES_128, 0, x);
                EACH(part, groups) {
                    wx[part][j] = products(w + part, x + part, count, max_code);
                    x_only[part][j] = products(constant, x + part, count, has_offset(f) ? 1 : max_code);
                    if (zero_point) wx[part][j] = i_sub(wx[part][j], x_only[part][j]);
                }
            }
            EACH(part, groups) {
                vf sum = f_mul(f_from_int(slice_sums(wx[part], largest)), row_scales(f, p, slice, part));
                if (has_offset(f))
                    sum = f_fma(f_from_int(slice_sums(x_only[part], 1024)), row_offsets(f, p, slice, part),
                                sum);
                vf *into = &total[2 * chunk + part];
                *into = f_fma(sum, row_scales(g, q, slice, part % groups_in_slice(g)), *into);
            }
        }
    }
    return total_of(total);
}

// Whether two rows of this format can go through dot_int8. mxfp4's scales are too large to multiply in turn.
INLINE bool suits_int8(const pq_layout *f) {
    return !has_offset(f) && !has_sub_scales(f) && !has_e8m0_scale(f);
}
