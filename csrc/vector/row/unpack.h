// The unpacker for work along one row: dequantize, the dots and matvec. It takes a step of STEP slices.
//
// Each 128-bit lane holds 16 codes of one slice, so LANES_128 slices fill two vectors. For slices a and b:
//     codes[0]  | a0 .. a15  | b0 .. b15  |
//     codes[1]  | a16 .. a31 | b16 .. b31 |
// Scales come LANES slices at a time, one to a 32-bit lane. All places are constants from formats.h.
#pragma once
#include "vector/basics.h"

enum { STEP = LANES < 8 ? 8 : LANES, STEP_COLUMNS = STEP * SLICE, MAX_STEP_BYTES = STEP * 34 };

INLINE int step_bytes(const pq_layout *f) { return STEP_COLUMNS / f->size * f->bytes; }
INLINE int block_start(const pq_layout *f, int column) { return column / f->size * f->bytes; }
INLINE int window_128(const pq_layout *f, int byte) {
    return byte + 16 <= step_bytes(f) ? byte : step_bytes(f) - 16;
}

// The row's last, short step, followed by zeros, which decode to nothing.
INLINE const uint8_t *whole_step(const pq_layout *f, const uint8_t *p, size_t columns, uint8_t *scratch) {
    return columns >= STEP_COLUMNS ? p : padded(p, row_bytes(f, columns), scratch, step_bytes(f));
}

INLINE bool all_same(const int shifts[LANES]) {
    bool same = true;
    EACH(i, LANES) same &= shifts[i] == shifts[0];
    return same;
}

// Moves bit shifts[i] of lane i to bit `up`. What comes in at either end is to be masked off.
INLINE vi right_each(vi v, const int shifts[LANES], int up) {
    if (all_same(shifts)) return i_shift_right(v, shifts[0] - up);
    int by[LANES];
    bool one_way = true;
    EACH(i, LANES) one_way &= (by[i] = shifts[i] - up) >= 0;
    return one_way || HAS_ROTATE ? i_right_each(v, by) : i_left(i_right_each(v, shifts), up);
}

// Adds one plane's bits to `codes`, from bit `up` on, for the 16 columns at `column` of each slice.
//
// With a run of 16 or more, as for q4_0's nibbles, the 16 loaded bytes are those 16 columns. A shorter run is
// first spread out, so that each column has a copy of its byte:
//     run of 8 (q4_2)        | B0 B1 .. B7 | B0 B1 .. B7 |    then shifted right by 0 and by 4
//     run of 1 (q5_0's top)  | B0 B0 .. B0 | B1 B1 .. B1 |    then tested against 1, 2, 4 .. 128
INLINE vi add_row_plane(const pq_layout *f, pq_plane plane, int up, const uint8_t *p, int column, vi codes) {
    int at[LANES_128], order[LANES], shifts[LANES], first_bits[LANES];
    EACH(q, LANES_128) {
        const int start = block_start(f, column + q * SLICE), first = (column + q * SLICE) % f->size;
        at[q] = window_128(f, start + (plane.run < 16 ? plane.at : field_of(plane, first).byte));
        EACH(i, 4) {
            // Along a run, a word's four codes are four bytes at one shift. A run of 1 has them in one byte.
            const pq_field field = field_of(plane, first + 4 * i);
            order[4 * q + i] = 0x01010101 * (start + field.byte - at[q]) + (plane.run == 1 ? 0 : 0x03020100);
            shifts[4 * q + i] = field.shift;
            const uint32_t spread = 1u | 0x100u << plane.bits % 8 | 0x10000u << 2 * plane.bits % 8 |
                                    0x1000000u << 3 * plane.bits % 8;
            first_bits[4 * q + i] = (int)((plane.run == 1 ? spread : 0x01010101u) << field.shift);
        }
    }
    vi bytes = l128_gather(p, at, step_bytes(f));
    if (plane.run < 16) bytes = b_shuffle(bytes, i_of(order));
    if (plane.run == 1 || plane.bits == 1) {
        EACH(bit, plane.bits)
            codes = b_or_where(codes, bytes, i_shift_right(i_of(first_bits), -bit), b_set(1 << (up + bit)));
        return codes;
    }
    if (all_same(shifts) && !up) return b_field(bytes, shifts[0], plane.bits);
    return i_or(codes, i_and(right_each(bytes, shifts, up), b_set(((1 << plane.bits) - 1) << up)));
}

// The integer values, plus `zero_point`, of LANES_128 slices from `slice` on.
INLINE void row_codes(const pq_layout *f, const uint8_t *p, int slice, int zero_point, vi codes[2]) {
    if (f->codes.low.bits == 8) {
        int at[LANES_128];
        EACH(q, LANES_128) at[q] = block_start(f, (slice + q) * SLICE) + f->codes.low.at;
        l128_gather_pairs(p, at, codes);
    } else {
        EACH(part, 2) {
            codes[part] = add_row_plane(f, f->codes.low, 0, p, slice * SLICE + 16 * part, i_set(0));
            if (f->codes.high.bits)
                codes[part] = add_row_plane(f, f->codes.high, f->codes.low.bits, p, slice * SLICE + 16 * part,
                                            codes[part]);
        }
    }
    EACH(part, 2) codes[part] = with_zero_point(f, codes[part], zero_point);
}

// The 16 bits at `byte` in the block that holds `column`, and in each later slice's.
INLINE vh row_float16s(const pq_layout *f, const uint8_t *p, int column, int byte) {
    int at[LANES];
    EACH(i, LANES) at[i] = block_start(f, column + i * SLICE) + byte;
    return h_gather(p, at);
}

// The sub-scales (list 0) or mins (list 1), likewise. A 128-bit lane's four come from 16 bytes of one block.
// For groups 4 to 7 of q4_k, whose packed bytes are B0 to B11:
//     low bits   | B8 B8 B8 B8 | B9 B9 B9 B9 | B10 ..  | B11 .. |  >> 0 & 0x0f
//     high bits  | B0 B0 B0 B0 | B1 B1 B1 B1 | B2 ..   | B3 ..  |  >> 2 & 0x30
INLINE vf row_subs(const pq_layout *f, const uint8_t *p, int column, int list) {
    const int header = f->scales.sub.high.bits && f->scales.sub.high.at < f->scales.sub.low.at
                           ? f->scales.sub.high.at
                           : f->scales.sub.low.at;
    int at[LANES_128];
    EACH(q, LANES_128) at[q] = window_128(f, block_start(f, column + 4 * q * SLICE) + header);
    const vi bytes = l128_gather(p, at, step_bytes(f));
    vi subs = i_set(0);
    EACH(high, subs_have_high_bits(f) ? 2 : 1) {
        // A lane holds copies of its byte, so a shift to the right rotates it, and can move a field up.
        int order[LANES], shifts[LANES], masks[LANES];
        EACH(i, LANES) {
            const int place = column + i * SLICE, up = high ? 4 : 0;
            const pq_field field = sub_field(f, place % f->size / f->group + list * groups_of(f), high);
            order[i] = field.bits ? 0x01010101 * (block_start(f, place) + field.byte - at[i / 4]) : 0;
            shifts[i] = (field.shift - up + 8) % 8;
            masks[i] = ((1 << field.bits) - 1) << up;
        }
        const vi placed = b_shuffle(bytes, i_of(order));
        if (f->scales.sub.low.bits == 8) return f_from_int(i_right_signed(placed, 24));
        subs = i_or(subs, i_and(right_each(placed, shifts, 0), i_of(masks)));
    }
    return f_from_int(f->scales.sub.zero_point ? i_sub(subs, i_set(f->scales.sub.zero_point)) : subs);
}

// The scales and offsets of the first or last 16 columns (`part` 0 or 1) of LANES slices from `slice` on.
INLINE vf row_scales(const pq_layout *f, const uint8_t *p, int slice, int part) {
    const int column = slice * SLICE + 16 * part;
    const vh stored = row_float16s(f, p, column, f->scales.at);
    if (has_e8m0_scale(f)) return power_of_two(i_and(h_widen(stored), i_set(0xff)));
    return has_sub_scales(f) ? f_mul(h_to_float(stored), row_subs(f, p, column, 0)) : h_to_float(stored);
}

INLINE vf row_offsets(const pq_layout *f, const uint8_t *p, int slice, int part) {
    const int column = slice * SLICE + 16 * part;
    const vf stored = h_to_float(row_float16s(f, p, column, f->scales.offset_at));
    return has_sub_scales(f) ? f_mul(f_negate(stored), row_subs(f, p, column, 1)) : stored;
}
