// A row as floats: dequantize, and its dot product with floats.
//
// A step is decoded in two stages. The first stores its scales as floats and its codes as bytes. The second
// loads those back, which broadcasts the scales and widens the codes at no further cost.
#pragma once
#include "unpack.h"

typedef struct {
    const uint8_t *bytes;
    size_t column;       // where in the row it starts
    size_t first, count; // its columns that no earlier step had
} step_place;

typedef struct {
    _Alignas(VECTOR_BYTES) uint8_t codes[2][STEP][16]; // of each slice's first and last 16 columns
    float scales[2][STEP], offsets[2][STEP];           // likewise, or only the first if a slice is one group
} decoded_step;

// What becomes of the weights: they are stored, or multiplied by `x` and summed.
typedef struct {
    bool stores;
    float *out;
    const uint8_t *x;
    vf total[4]; // four running sums hide the adder's latency
} sink;

INLINE double total_of(const vf total[4]) {
    return f_sum(f_add(f_add(total[0], total[1]), f_add(total[2], total[3])));
}

// Whether one vector holds the 16 weights that a slice's codes can mean, so that a permute decodes them.
INLINE bool looks_up(const pq_layout *f) {
    return HAS_FLOAT_LOOK_UP && bits_of(f->codes) == 4 && f->group == SLICE;
}

// Whether nibble_values suits. It takes half the loads, which are what limit a dot on 8 lanes.
INLINE bool masks_nibbles(const pq_layout *f, const sink *to) {
    return LANES == 8 && !to->stores && bits_of(f->codes) == 4 && f->codes.low.run == 16 &&
           f->codes.zero_point;
}

// The first stage.
INLINE void decode_step(const pq_layout *f, const uint8_t *bytes, const sink *to, decoded_step *step) {
    const row_blocks b = blocks_at(f, bytes, STEP_COLUMNS);
    EACH(chunk, STEP / LANES) {
        EACH(part, groups_in_slice(f)) {
            const lane_columns lanes = slice_columns(chunk * LANES * SLICE + 16 * part, 1);
            f_store(&step->scales[part][chunk * LANES], row_scales(b, &lanes));
            if (has_offset(f)) f_store(&step->offsets[part][chunk * LANES], row_offsets(b, &lanes));
        }
    }
    if (f->codes.low.bits == 8 || looks_up(f) || masks_nibbles(f, to)) return; // codes are read in place
    EACH(chunk, STEP / LANES_128) {
        vi codes[2];
        slice_codes(b, chunk * LANES_128, 0, codes);
        EACH(part, 2) i_store(step->codes[part][chunk * LANES_128], codes[part]);
    }
}

// The values of 8 nibbles, from byte `first` of the 16 at p, as floats. Masks alone make the floats. Each
// lane gets a byte HL under three bytes of ones, and each mask keeps a nibble and the exponent that makes it
// count 1:
//     ff ff ff HL  &  4b 00 00 0f  =  2^23 + L
//     ff ff ff HL  &  49 00 00 f0  =  2^19 + H
// The ones take the place of the bytes that the other 128-bit lane wants:
//     | B0..B3 ones B8..B11 ones | ones B4..B7 ones B12..B15 |
INLINE vf nibble_values(const uint8_t *p, int first, bool high, int zero_point) {
    int at[LANES_128] = {0}, ones[LANES], order[LANES];
    EACH(i, LANES) {
        ones[i] = i % 2 == i / 4 ? 0 : -1;
        order[i] = first + i + 0x04040400 * (i < 4);
    }
    const vi bytes = b_shuffle(i_or(l128_gather(p, at, 16), i_of(ones)), i_of(order));
    const vf with_power = f_from_bits(i_and(bytes, i_set(high ? 0x490000f0 : 0x4b00000f)));
    return f_sub(with_power, f_set((high ? 0x1p19f : 0x1p23f) + (float)zero_point));
}

// The values, not yet scaled, of the LANES weights from `column` of the step on.
INLINE vf step_values(const pq_layout *f, const decoded_step *step, const uint8_t *bytes, int column,
                      const sink *to) {
    const uint8_t *codes = bytes + block_start(f, column) + f->codes.low.at;
    if (masks_nibbles(f, to)) return nibble_values(codes, column % 16, column / 16 % 2, f->codes.zero_point);
    const uint8_t *unpacked = step->codes[column / 16 % 2][column / SLICE] + column % 16;
    return f_from_int(i_load_signed_bytes(f->codes.low.bits == 8 ? codes + column % f->size : unpacked));
}

INLINE vf step_scale(const pq_layout *f, const decoded_step *step, int column) {
    return f_set(step->scales[column / 16 % groups_in_slice(f)][column / SLICE]);
}

// A value times a scale is exact in every format, so a fused multiply-add gives the reference's bits.
INLINE vf scaled(const pq_layout *f, const decoded_step *step, int column, vf values) {
    const vf scale = step_scale(f, step, column);
    if (!has_offset(f)) return f_mul(values, scale);
    return f_fma(values, scale, f_set(step->offsets[column / 16 % groups_in_slice(f)][column / SLICE]));
}

INLINE vf step_weights(const pq_layout *f, const decoded_step *step, const uint8_t *bytes, int column,
                       const sink *to) {
#if HAS_FLOAT_LOOK_UP
    if (looks_up(f)) {
        const pq_field field = field_of(f->codes.low, column % f->size);
        const vi codes = i_load_signed_bytes(bytes + block_start(f, column) + field.byte);
        int values[LANES];
        EACH(i, LANES) values[i] = f->codebook ? f->codebook[i] : i - f->codes.zero_point;
        return f_look_up(scaled(f, step, column, f_from_int(i_of(values))),
                         i_shift_right(codes, field.shift));
    }
#endif
    return scaled(f, step, column, step_values(f, step, bytes, column, to));
}

// Adds the products of the group at `column` of the step. Without an offset, its scale can multiply their
// sum.
INLINE void add_group_products(const pq_layout *f, const decoded_step *step, const uint8_t *bytes,
                               const uint8_t *x, int column, sink *to) {
    const bool scales_sum = !has_offset(f) && !looks_up(f);
    vf sum = f_zero();
    EACH(i, slice_group(f) / LANES) {
        const int at = column + i * LANES;
        const vf floats = f_load(x + at * sizeof(float));
        if (scales_sum) {
            const vf values = step_values(f, step, bytes, at, to);
            sum = i ? f_fma(values, floats, sum) : f_mul(values, floats);
        } else {
            vf *total = &to->total[at / LANES % 4];
            *total = f_fma(step_weights(f, step, bytes, at, to), floats, *total);
        }
    }
    vf *total = &to->total[column / slice_group(f) % 4];
    if (scales_sum) *total = f_fma(sum, step_scale(f, step, column), *total);
}

// The second stage. It tests a piece at a time for the columns that are new.
INLINE void use_step(const pq_layout *f, const decoded_step *step, step_place place, sink *to) {
    const int piece = f->size < 2 * SLICE ? f->size : max_int(VECTOR_BYTES, SLICE);
    const uint8_t *bytes = place.bytes, *x = to->stores ? NULL : to->x + place.column * sizeof(float);
    float *out = to->stores ? to->out + place.column : NULL;
    OPAQUE(step, "r"); // or gcc works out the address of every load in advance, and runs out of registers
    OPAQUE(x, "r");
    EACH(p, STEP_COLUMNS / piece) {
        if ((size_t)(p * piece) - place.first >= place.count) continue; // which wraps before `first`
        if (to->stores) {
            vf weights[2 * SLICE / LANES]; // all loaded first, since a store might overlap a later load
            EACH(i, piece / LANES) weights[i] = step_weights(f, step, bytes, p * piece + i * LANES, to);
            EACH(i, piece / LANES) f_store(out + p * piece + i * LANES, weights[i]);
        } else {
            EACH(g, piece / slice_group(f))
                add_group_products(f, step, bytes, x, p * piece + g * slice_group(f), to);
        }
    }
}

// A row's short last step, if it has one, starts early enough to end with the row. Padding is slower, and is
// only for a row that is shorter than a step, or ends within a slice.
INLINE step_place short_last_step(const pq_layout *f, const uint8_t *row, size_t columns, uint8_t *scratch) {
    const size_t count = columns % STEP_COLUMNS, done = columns - count;
    const size_t first = done && count % SLICE == 0 ? STEP_COLUMNS - count : 0;
    const uint8_t *bytes = whole_step(f, row + row_bytes(f, done - first), first + count, scratch);
    return (step_place){bytes, done - first, first, count};
}

// The first stage runs a step ahead of the second, so that its stores are done before they are loaded.
INLINE double decode_row(const pq_layout *f, const uint8_t *row, size_t columns, sink to) {
    if (!columns) return 0;
    uint8_t scratch[MAX_STEP_BYTES];
    const step_place last = short_last_step(f, row, columns, scratch);
    const size_t whole_steps = columns / STEP_COLUMNS, all_steps = divide_up(columns, STEP_COLUMNS);
    decoded_step steps[2];
    for (size_t i = 0; i <= whole_steps; i++) {
        const uint8_t *next = row + i * step_bytes(f);
        // `linear` takes a matrix's rows in turn, from memory.
        if (!to.stores) prefetch_bytes(next + PREFETCH_BYTES, step_bytes(f));
        if (i < all_steps) decode_step(f, i < whole_steps ? next : last.bytes, &to, &steps[i % 2]);
        if (!i) continue;
        const step_place previous = {next - step_bytes(f), (i - 1) * STEP_COLUMNS, 0, STEP_COLUMNS};
        use_step(f, &steps[(i - 1) % 2], previous, &to);
    }
    if (f->size < STEP_COLUMNS && last.count) use_step(f, &steps[whole_steps % 2], last, &to);
    return total_of(to.total);
}
