// A row as floats: dequantize, and its dot product with floats.
#pragma once
#include "unpack.h"

typedef struct {
    _Alignas(VECTOR_BYTES) uint8_t codes[2][STEP][16];
    float scales[2][STEP], offsets[2][STEP];
    const uint8_t *bytes;
    size_t column;       // where in the row it starts
    size_t first, count; // its columns that are new
} decoded_step;

// Whether one vector holds all that a slice's codes can mean, so that they need no unpacking or converting.
INLINE bool looks_up(const pq_layout *f) {
    return HAS_FLOAT_LOOK_UP && bits_of(f->codes) == 4 && f->group == SLICE;
}

// Decodes the step at `column` of a row. A short last one starts early, which is quicker than padding it.
INLINE void decode_step(const pq_layout *f, const uint8_t *row, size_t column, size_t columns,
                        uint8_t *scratch, decoded_step *step) {
    step->count = min_size(STEP_COLUMNS, columns - column);
    step->first = column && step->count % SLICE == 0 ? STEP_COLUMNS - step->count : 0;
    step->column = column - step->first;
    const uint8_t *p = step->bytes =
        whole_step(f, row + row_bytes(f, step->column), step->first + step->count, scratch);
    EACH(chunk, STEP / LANES) {
        EACH(part, groups_in_slice(f)) {
            f_store(&step->scales[part][chunk * LANES], row_scales(f, p, chunk * LANES, part));
            if (has_offset(f))
                f_store(&step->offsets[part][chunk * LANES], row_offsets(f, p, chunk * LANES, part));
        }
    }
    EACH(chunk, f->codes.low.bits == 8 || looks_up(f) ? 0 : STEP / LANES_128) {
        vi codes[2];
        row_codes(f, p, chunk * LANES_128, 0, codes);
        EACH(part, 2) i_store(step->codes[part][chunk * LANES_128], codes[part]);
    }
}

// The product is exact in every format, so fusing the sum changes nothing.
INLINE vf scaled(const pq_layout *f, const decoded_step *step, int column, vi values) {
    const int slice = column / SLICE, group = column / 16 % groups_in_slice(f);
    const vf v = f_from_int(values), scale = f_set(step->scales[group][slice]);
    return has_offset(f) ? f_fma(v, scale, f_set(step->offsets[group][slice])) : f_mul(v, scale);
}

// The LANES weights from `column` of the step on.
INLINE vf step_weights(const pq_layout *f, const decoded_step *step, const uint8_t *bytes, int column) {
    const pq_field field = field_of(f->codes.low, column % f->size);
    const uint8_t *stored = bytes + block_start(f, column) + field.byte;
#if HAS_FLOAT_LOOK_UP
    if (looks_up(f)) {
        int levels[LANES];
        EACH(i, LANES) levels[i] = f->codebook ? f->codebook[i] : i - f->codes.zero_point;
        return f_look_up(scaled(f, step, column, i_of(levels)),
                         i_shift_right(i_load_signed_bytes(stored), field.shift));
    }
#endif
    const uint8_t *unpacked = step->codes[column / 16 % 2][column / SLICE] + column % 16;
    return scaled(f, step, column, i_load_signed_bytes(field.bits == 8 ? stored : unpacked));
}

// Four running sums hide the adder's latency.
INLINE double total_of(const vf total[4]) {
    return f_sum(f_add(f_add(total[0], total[1]), f_add(total[2], total[3])));
}

// What becomes of the weights: they are stored, or multiplied by `x` and summed.
typedef struct {
    bool stores;
    float *out;
    const uint8_t *x;
    vf total[4];
} sink;

// Takes `count` of the step's columns from `first` on, in pieces that never cross a block's end.
INLINE void use_step(const pq_layout *f, const decoded_step *step, size_t first, size_t count, sink *to) {
    const int piece = f->size < 2 * SLICE ? f->size : max_int(VECTOR_BYTES, SLICE);
    OPAQUE(step, "r"); // or gcc works out an address for each of its parts in advance
    const uint8_t *bytes = step->bytes, *x = to->stores ? NULL : to->x + 4 * step->column;
    float *out = to->stores ? to->out + step->column : NULL;
    OPAQUE(x, "r");
    EACH(p, STEP_COLUMNS / piece) {
        if ((size_t)(p * piece) - first >= count) continue;
        vf weights[2 * SLICE / LANES];
        EACH(i, piece / LANES) weights[i] = step_weights(f, step, bytes, p * piece + i * LANES);
        EACH(i, piece / LANES) {
            const int column = p * piece + i * LANES;
            vf *sum = &to->total[column / LANES % 4];
            if (to->stores)
                f_store(out + column, weights[i]);
            else
                *sum = f_fma(weights[i], f_load(x + 4 * column), *sum);
        }
    }
}

// Each step is decoded a turn before it is used, or the wait for its scales would hold up all behind it.
INLINE double decode_row(const pq_layout *f, const uint8_t *row, size_t columns, sink to) {
    uint8_t scratch[MAX_STEP_BYTES];
    decoded_step steps[2];
    for (size_t at = 0; at < columns + STEP_COLUMNS; at += STEP_COLUMNS) {
        if (at < columns) {
            if (!to.stores)
                prefetch_bytes(row + row_bytes(f, at) + PREFETCH_BYTES, step_bytes(f)); // for linear
            decode_step(f, row, at, columns, scratch, &steps[at / STEP_COLUMNS % 2]);
        }
        const decoded_step *step = &steps[(at / STEP_COLUMNS + 1) % 2];
        if (at && step->count == STEP_COLUMNS)
            use_step(f, step, 0, STEP_COLUMNS, &to);
        else if (at)
            use_step(f, step, step->first, step->count, &to);
    }
    return total_of(to.total);
}
