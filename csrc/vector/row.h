// The unpacker for work along one row. A step is STEP slices of 32 weights.
//
// Codes come QUADS slices at a time, in two vectors: one has each slice's first 16 codes, and one its
// last 16. Scales come LANES slices at a time, one to a lane. Every place is a constant that follows from
// formats.h.
#pragma once
#include "basics.h"

enum { STEP = LANES < 8 ? 8 : LANES, STEP_COLUMNS = STEP * SLICE, MAX_STEP_BYTES = STEP * 34 };

INLINE int step_bytes(const pq_layout *f) { return STEP_COLUMNS / f->size * f->bytes; }
INLINE int block_start(const pq_layout *f, int column) { return column / f->size * f->bytes; }
INLINE int quad_window(const pq_layout *f, int byte) {
    return byte + 16 <= step_bytes(f) ? byte : step_bytes(f) - 16;
}

// The row's last, short step, followed by zeros, which decode to nothing.
INLINE const uint8_t *whole_step(const pq_layout *f, const uint8_t *p, size_t columns, uint8_t *side) {
    return columns >= STEP_COLUMNS ? p : padded(p, row_bytes(f, columns), side, step_bytes(f));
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
    return one_way || LANES == 16 ? i_right_each(v, by) : i_left(i_right_each(v, shifts), up);
}

// Adds one plane's bits to `codes`, from bit `up` on, for the 16 columns at `column` and at each later slice.
INLINE vi add_row_plane(const pq_layout *f, pq_plane plane, int up, const uint8_t *p, int column, vi codes) {
    int at[QUADS], order[LANES], shifts[LANES], first_bits[LANES];
    EACH(q, QUADS) {
        const int start = block_start(f, column + q * SLICE), first = (column + q * SLICE) % f->size;
        at[q] = quad_window(f, start + (plane.run < 16 ? plane.at : field_of(plane, first).byte));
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
    vi bytes = q_gather(p, at, step_bytes(f));
    if (plane.run < 16) bytes = b_shuffle(bytes, i_of(order));
    if (plane.run == 1 || plane.bits == 1) {
        EACH(bit, plane.bits)
            codes = b_or_where(codes, bytes, i_shift_right(i_of(first_bits), -bit), b_set(1 << (up + bit)));
        return codes;
    }
    if (all_same(shifts) && !up) return b_field(bytes, shifts[0], plane.bits);
    return i_or(codes, i_and(right_each(bytes, shifts, up), b_set(((1 << plane.bits) - 1) << up)));
}

// The integer values, plus `bias`, of QUADS slices from `slice` on.
INLINE void row_codes(const pq_layout *f, const uint8_t *p, int slice, int bias, vi codes[2]) {
    if (f->codes.low.bits == 8) {
        int at[QUADS];
        EACH(q, QUADS) at[q] = block_start(f, (slice + q) * SLICE) + f->codes.low.at;
        q_gather_pairs(p, at, codes);
    } else {
        EACH(half, 2) {
            codes[half] = add_row_plane(f, f->codes.low, 0, p, slice * SLICE + 16 * half, i_set(0));
            if (f->codes.high.bits)
                codes[half] = add_row_plane(f, f->codes.high, f->codes.low.bits, p, slice * SLICE + 16 * half,
                                            codes[half]);
        }
    }
    EACH(half, 2) codes[half] = biased(f, codes[half], bias);
}

// The 16 bits at `byte` in the block that holds `column`, and in each later slice's.
INLINE vh row_halves(const pq_layout *f, const uint8_t *p, int column, int byte) {
    int at[LANES];
    EACH(i, LANES) at[i] = block_start(f, column + i * SLICE) + byte;
    return h_gather(p, at);
}

// The sub-scales (list 0) or sub-offsets (list 1), likewise. A quad's four come from one block's 16 bytes.
INLINE vf row_subs(const pq_layout *f, const uint8_t *p, int column, int list) {
    const int header =
        f->subs.high.bits && f->subs.high.at < f->subs.low.at ? f->subs.high.at : f->subs.low.at;
    int at[QUADS];
    EACH(q, QUADS) at[q] = quad_window(f, block_start(f, column + 4 * q * SLICE) + header);
    const vi bytes = q_gather(p, at, step_bytes(f));
    vi subs = i_set(0);
    EACH(high, f->subs.high.bits || f->subs.low.bits == 6 ? 2 : 1) {
        // Each lane takes its byte twice, so that one shift to the right can also move a field up.
        int order[LANES], shifts[LANES], masks[LANES];
        EACH(i, LANES) {
            const int place = column + i * SLICE, up = high ? 4 : 0;
            const pq_field field = sub_field(f, place % f->size / f->group + list * groups_of(f), high);
            order[i] = field.bits ? 0x01010101 * (block_start(f, place) + field.byte - at[i / 4]) : 0;
            shifts[i] = (field.shift - up + 8) % 8;
            masks[i] = ((1 << field.bits) - 1) << up;
        }
        const vi placed = b_shuffle(bytes, i_of(order));
        if (f->subs.low.bits == 8) return f_from_int(i_right_signed(placed, 24));
        subs = i_or(subs, i_and(right_each(placed, shifts, 0), i_of(masks)));
    }
    return f_from_int(f->subs.zero ? i_sub(subs, i_set(f->subs.zero)) : subs);
}

// The scales and offsets of one half of LANES slices from `slice` on.
INLINE vf row_scales(const pq_layout *f, const uint8_t *p, int slice, int half) {
    const int column = slice * SLICE + 16 * half;
    const vh stored = row_halves(f, p, column, f->scale_at);
    if (f->rule == BY_EXPONENT) return power_of_two(i_and(h_widen(stored), i_set(0xff)));
    return has_subs(f) ? f_mul(h_to_float(stored), row_subs(f, p, column, 0)) : h_to_float(stored);
}

INLINE vf row_offsets(const pq_layout *f, const uint8_t *p, int slice, int half) {
    const int column = slice * SLICE + 16 * half;
    const vf stored = h_to_float(row_halves(f, p, column, f->offset_at));
    return has_subs(f) ? f_mul(f_negate(stored), row_subs(f, p, column, 1)) : stored;
}

INLINE int halves_of(const pq_layout *f) { return SLICE / span_of(f); }
