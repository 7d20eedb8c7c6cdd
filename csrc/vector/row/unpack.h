// The unpacker for work along one row: dequantize, the dots and matvec. All places are constants from
// formats.h, so each function here compiles to a few instructions.
#pragma once
#include "vector/basics.h"

// A step is what one pass of a loop along a row takes: a slice for each lane, and at least one superblock.
enum { STEP = LANES < 8 ? 8 : LANES, STEP_COLUMNS = STEP * SLICE, MAX_STEP_BYTES = STEP * 34 };

INLINE int block_start(const pq_layout *f, int column) { return column / f->size * f->bytes; }
INLINE int step_bytes(const pq_layout *f) { return block_start(f, STEP_COLUMNS); }

// A few whole blocks of a row. Columns count from their start, and no load goes outside them.
typedef struct {
    const pq_layout *f;
    const uint8_t *start;
    int bytes;
} row_blocks;

INLINE row_blocks blocks_at(const pq_layout *f, const uint8_t *start, int columns) {
    return (row_blocks){f, start, block_start(f, columns)};
}

// Where a 16-byte load starts that takes in `byte` and as much as it can after it.
INLINE int window_128(row_blocks b, int byte) { return min_int(byte, b.bytes - 16); }

// The row's last, short step, followed by zeros, which decode to nothing.
INLINE const uint8_t *whole_step(const pq_layout *f, const uint8_t *p, size_t columns, uint8_t *scratch) {
    return columns >= STEP_COLUMNS ? p : padded(p, row_bytes(f, columns), scratch, step_bytes(f));
}

// ---- Codes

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

// Whether 32 bytes from the start of `column`'s block hold its plane in one half, and the next block's in the
// other, as they do for q5_0's top bits.
INLINE bool is_in_one_load(row_blocks b, pq_plane plane, int column, int stride) {
    const int next = b.f->bytes + plane.at, bytes = b.f->size * plane.bits / 8;
    return stride == b.f->size && plane.at + bytes <= 16 && next >= 16 && next + bytes <= 32 &&
           block_start(b.f, column) + 32 <= b.bytes;
}

// Adds one plane's bits to `codes`, from bit `up` on. 128-bit lane q has the 16 columns from
// column + q * stride on.
//
// With a run of 16 or more, as for q4_0's nibbles, the 16 loaded bytes are those 16 columns. A shorter run is
// first spread out, so that each column has a copy of its byte:
//     run of 8 (q4_2)        | B0 B1 .. B7 | B0 B1 .. B7 |    then shifted right by 0 and by 4
//     run of 1 (q5_0's top)  | B0 B0 .. B0 | B1 B1 .. B1 |    then tested against 1, 2, 4 .. 128
INLINE vi add_row_plane(row_blocks b, pq_plane plane, int up, int column, int stride, vi codes) {
    int at[LANES_128], order[LANES], shifts[LANES], first_bits[LANES];
    EACH(q, LANES_128) {
        const int start = block_start(b.f, column + q * stride), first = (column + q * stride) % b.f->size;
        at[q] = window_128(b, start + (plane.run < 16 ? plane.at : field_of(plane, first).byte));
        if (plane.run < 16 && LANES_128 == 2 && is_in_one_load(b, plane, column, stride))
            at[q] = block_start(b.f, column) + 16 * q;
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
    vi bytes = in_register(l128_gather(b.start, at, b.bytes));
    if (plane.run < 16) bytes = b_shuffle(bytes, i_of(order));
    // Testing bits takes a constant for each, so where registers are few, shifts are better if they will do.
    if (plane.run == 1 || (plane.bits == 1 && VECTOR_REGISTERS > 16)) {
        EACH(bit, plane.bits)
            codes = b_or_where(codes, bytes, i_shift_right(i_of(first_bits), -bit), b_set(1 << (up + bit)));
        return codes;
    }
    if (all_same(shifts) && !up) return b_field(bytes, shifts[0], plane.bits);
    return i_or(codes, i_and(right_each(bytes, shifts, up), b_set(((1 << plane.bits) - 1) << up)));
}

// The integer values, plus `zero_point`, of the same columns, for codes of fewer than 8 bits.
INLINE vi row_codes(row_blocks b, int column, int stride, int zero_point) {
    const pq_numbers planes = b.f->codes;
    vi codes = add_row_plane(b, planes.low, 0, column, stride, i_set(0));
    if (planes.high.bits) codes = add_row_plane(b, planes.high, planes.low.bits, column, stride, codes);
    return with_zero_point(b.f, codes, zero_point);
}

// The same for 8-bit codes, of LANES_128 slices from `slice` on, in the order in which they are stored:
//     codes[0]  | a0 .. a15 | a16 .. a31 |
//     codes[1]  | b0 .. b15 | b16 .. b31 |
INLINE void stored_bytes(row_blocks b, int slice, int zero_point, vi codes[2]) {
    int at[LANES_128];
    EACH(q, LANES_128) at[q] = block_start(b.f, (slice + q) * SLICE) + b.f->codes.low.at;
    l128_load_pairs(b.start, at, codes);
    EACH(i, 2) codes[i] = with_zero_point(b.f, codes[i], zero_point);
}

// The same for any codes, with each slice in one 128-bit lane of both vectors:
//     codes[0]  | a0 .. a15  | b0 .. b15  |
//     codes[1]  | a16 .. a31 | b16 .. b31 |
INLINE void slice_codes(row_blocks b, int slice, int zero_point, vi codes[2]) {
    if (b.f->codes.low.bits == 8) {
        stored_bytes(b, slice, zero_point, codes);
        l128_unzip(codes);
    } else {
        EACH(part, 2) codes[part] = row_codes(b, slice * SLICE + 16 * part, SLICE, zero_point);
    }
}

// ---- Scales

// Which column's scale each lane wants. The four of a 128-bit lane are in one superblock.
typedef struct {
    int of[LANES];
} lane_columns;

// A column of each slice from `first` on, each in `copies` lanes running.
INLINE lane_columns slice_columns(int first, int copies) {
    lane_columns columns;
    EACH(i, LANES) columns.of[i] = first + i / copies * SLICE;
    return columns;
}

// The 16 bits at `byte` of each lane's block.
INLINE vh row_float16s(row_blocks b, const lane_columns *columns, int byte) {
    int at[LANES];
    EACH(i, LANES) at[i] = block_start(b.f, columns->of[i]) + byte;
    return h_gather(b.start, at, b.bytes);
}

// The float16 at `byte` of each lane's block. Where small blocks start with two, both are fetched at once,
// and the compiler shares that between the call for each. With scales d and offsets m:
//     pairs[0]  | d0 m0 d1 m1 |
//     pairs[1]  | d2 m2 d3 m3 |
INLINE vf row_floats(row_blocks b, const lane_columns *columns, int byte) {
    const bool starts_with_two = b.f->scales.offset_at == 2 || b.f == &pq_layouts[PQ_q8_1];
    if (!starts_with_two || b.f->size > SLICE || LANES > 8) return h_to_float(row_float16s(b, columns, byte));
    vf pairs[2];
    EACH(k, 2) {
        int at[LANES];
        EACH(i, LANES) at[i] = block_start(b.f, columns->of[i / 4 * 4 + 2 * k + i / 2 % 2]) + i % 2 * 2;
        pairs[k] = h_to_float(h_gather(b.start, at, b.bytes));
    }
    return l128_alternate(pairs[0], pairs[1], byte / 2);
}

typedef enum { SUB_SCALES, MINS } sub_list;

typedef enum {
    AS_LANE,      // one 32-bit number
    AS_WORD_PAIR, // the column's number, and then that of the column 16 further on
} sub_form;

// Each lane's sub-scale or min. For groups 4 to 7 of q4_k, whose packed bytes are B0 to B11:
//     low bits   | B8 B8 B8 B8 | B9 B9 B9 B9 | B10 ..  | B11 .. |  >> 0 & 0x0f
//     high bits  | B0 B0 B0 B0 | B1 B1 B1 B1 | B2 ..   | B3 ..  |  >> 2 & 0x30
INLINE vi row_subs(row_blocks b, const lane_columns *columns, sub_list list, sub_form form) {
    const pq_layout *f = b.f;
    const pq_numbers sub = f->scales.sub;
    const int header = sub.high.bits ? min_int(sub.high.at, sub.low.at) : sub.low.at;
    const int words = form == AS_LANE ? 1 : 0x00010001;
    int at[LANES_128];
    EACH(q, LANES_128) at[q] = window_128(b, block_start(f, columns->of[4 * q]) + header);
    const vi bytes = l128_gather(b.start, at, b.bytes);
    vi subs = i_set(0);
    EACH(high, subs_have_high_bits(f) ? 2 : 1) {
        // A word holds two copies of its byte, so a shift to the right rotates it, and can move a field up.
        int order[LANES], shifts[LANES], masks[LANES];
        EACH(i, LANES) {
            const int index = columns->of[i] % f->size / f->group + (int)list * groups_of(f);
            const int up = high ? 4 : 0, start = block_start(f, columns->of[i]) - at[i / 4];
            const pq_field field = sub_field(f, index, high);
            // The next group's number is in the next byte, at the same shift.
            const int next = form == AS_WORD_PAIR && f->group < SLICE ? 0x01010000 : 0;
            order[i] = field.bits ? 0x01010101 * (start + field.byte) + next : 0;
            shifts[i] = (field.shift - up + 8) % 8;
            masks[i] = words * (((1 << field.bits) - 1) << up);
        }
        const vi placed = b_shuffle(bytes, i_of(order));
        if (sub.low.bits == 8)
            return form == AS_LANE ? i_right_signed(placed, 24) : w_right_signed(placed, 8);
        subs = i_or(subs, i_and(right_each(placed, shifts, 0), i_of(masks)));
    }
    if (!sub.zero_point) return subs;
    const vi zero_point = i_set(words * sub.zero_point);
    return form == AS_LANE ? i_sub(subs, zero_point) : w_sub(subs, zero_point);
}

INLINE vf row_scales(row_blocks b, const lane_columns *columns) {
    if (has_e8m0_scale(b.f))
        return power_of_two(i_and(h_widen(row_float16s(b, columns, b.f->scales.at)), i_set(0xff)));
    const vf stored = row_floats(b, columns, b.f->scales.at);
    if (!has_sub_scales(b.f)) return stored;
    return f_mul(stored, f_from_int(row_subs(b, columns, SUB_SCALES, AS_LANE)));
}

INLINE vf row_offsets(row_blocks b, const lane_columns *columns) {
    const vf stored = row_floats(b, columns, b.f->scales.offset_at);
    if (!has_sub_scales(b.f)) return stored;
    return f_mul(f_negate(stored), f_from_int(row_subs(b, columns, MINS, AS_LANE)));
}
