// Rounding activations to int8 records (see kernels.h), with one slice in each lane.
#pragma once
#include "basics.h"

INLINE void round_slices(const pq_layout *f, int span, const vf *x, vf largest, float static_scale,
                         uint8_t *out) {
    const vf bounded = f_max(largest, f_set(SMALLEST_ACTIVATION));
    const vf multiplier = static_scale ? f_set(static_scale) : f_div(f_set(127), bounded);
    vf scale = static_scale ? f_set(1 / static_scale) : f_div(bounded, f_set(127));
    scale = f_select(f_is_finite(largest), scale, f_set(NAN));

    const int length = span / 4 + 2, spans = SLICE / span;
    vi words[SLICE / 4 + 4];
    EACH(s, spans) {
        vi sum = i_set(0);
        EACH(i, span / 4) {
            vi codes[4];
            EACH(k, 4) {
                vf v = f_mul(x[s * span + 4 * i + k], multiplier);
                if (static_scale) v = f_clamp(v, f_set(-127), f_set(127));
                codes[k] = i_add(i_round(v), i_set(128));
            }
            sum = i_add(sum, i_add(i_add(codes[0], codes[1]), i_add(codes[2], codes[3])));
            words[s * length + i] = i_xor(b_pack(codes[0], codes[1], codes[2], codes[3]), b_set(128));
        }
        sum = i_sub(sum, i_set(128 * span));
        words[s * length + length - 2] = f_bits(scale);
        words[s * length + length - 1] =
            has_offset(f) ? f_bits(f_mul(f_from_int(sum), scale)) : i_mul(sum, i_set((uint32_t)-bias_of(f)));
    }
    store_words(out, 4 * spans * length, words, spans * length);
}

NOINLINE void round_activations(const pq_layout *f, const uint8_t *x, pq_dtype dtype, size_t columns,
                                float static_scale, uint8_t *records) {
    const size_t in_bytes = SLICE * dtype_bytes(dtype), out_bytes = SLICE / span_of(f) * record_bytes(f);
    for (size_t at = 0; at < columns;
         at += LANES * SLICE, x += LANES * in_bytes, records += LANES * out_bytes) {
        const size_t count = min_size(LANES * SLICE, columns - at), slices = divide_up(count, SLICE);
        _Alignas(64) uint8_t side[LANES * SLICE * sizeof(double)];
        const uint8_t *source = x;
        if (count % SLICE) source = memcpy(memset(side, 0, slices * in_bytes), x, count * dtype_bytes(dtype));
        vf values[SLICE];
        const vf largest = load_columns(source, dtype, in_bytes, (int)slices, SLICE, values);
        uint8_t *out = slices == LANES ? records : side;
        if (span_of(f) == SLICE)
            round_slices(f, SLICE, values, largest, static_scale, out);
        else
            round_slices(f, SLICE / 2, values, largest, static_scale, out);
        if (slices < LANES) memcpy(records, side, slices * out_bytes);
    }
}
