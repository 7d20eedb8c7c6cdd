// Looks up the codewords of a panel's block.
//
// The indices come as 16-bit numbers. Each four codewords take two vectors, whose lanes hold
//     | codeword 0 | codeword 2 |    and    | codeword 1 | codeword 3 |
// The levels go out as a vector for each 8 columns, laid out as pq_grid's `nibbles`.
#pragma once
#include "codebooks/grid_formats.h"
#include "primitives.h"

enum { BLOCK_WORDS = GRID_BLOCK / 8 };

// Through the integer registers. A CPU loads more of those in a cycle than it loads vectors, or gathers
// lanes.
INLINE void look_up_by_loads(int dimensions, const pq_grid *grid, const vi *indices, vi *levels) {
    const uint32_t *table = grid->nibbles, *in_high_nibbles = table + grid->size;
    const uint8_t *in = (const uint8_t *)indices;
    uint8_t *out = (uint8_t *)levels;
    ROLLED for (int four = 0; four < GRID_BLOCK / dimensions / 4; four++) {
        EACH(r, LANES) {
            const uint32_t even = read_u32(in + 4 * r), odd = read_u32(in + VECTOR_BYTES + 4 * r);
            const uint32_t index[4] = {even & 0xffff, odd & 0xffff, even >> 16, odd >> 16};
            EACH(word, dimensions / 2) {
                uint32_t found = dimensions == 8
                                     ? table[index[word]]
                                     : table[index[2 * word]] | in_high_nibbles[index[2 * word + 1]];
                OPAQUE(found, "r"); // or gcc builds vectors of them
                write_u32(out + word * VECTOR_BYTES + 4 * r, found);
            }
        }
        in += 2 * VECTOR_BYTES, out += dimensions / 2 * VECTOR_BYTES;
    }
}

#ifdef HAS_16_BIT_PERMUTE
// The low or high 16 bits of each lane, from pq_grid's `packed` to its `nibbles`.
INLINE vi unpack_levels(int dimensions, vi packed, bool high) {
    const vi half = high ? i_right(packed, 16) : i_and(packed, i_set(0xffff));
    return i_and(i_or(half, i_left(half, packed_shift(dimensions))), b_set(dimensions == 8 ? 0x33 : 0x0f));
}

// In registers, with a permute for each 64 codewords of the grid.
INLINE void look_up_by_permutes(int dimensions, const pq_grid *grid, const vi *indices, vi *levels) {
    enum { TOGETHER_VECTORS = 8 };
    ROLLED for (int done = 0; done < GRID_BLOCK / dimensions / 2; done += TOGETHER_VECTORS) {
        vi found[TOGETHER_VECTORS], pieces[TOGETHER_VECTORS], piece = i_set(0);
        EACH(v, TOGETHER_VECTORS) {
            found[v] = indices[done + v];
            pieces[v] = i_and(found[v], i_set(0xffc0ffc0));
        }
        ROLLED for (int first = 0; first < grid->size; first += 64, piece = i_add(piece, i_set(0x00400040)))
            EACH(v, TOGETHER_VECTORS) found[v] =
                w_look_up_where(found[v], pieces[v], piece, grid->packed + first);
        EACH(four, TOGETHER_VECTORS / 2)
            EACH(high, 2) {
                const vi even = unpack_levels(dimensions, found[2 * four], high);
                const vi odd = unpack_levels(dimensions, found[2 * four + 1], high);
                *levels++ = dimensions == 8 ? even : i_or(even, i_left(odd, 4));
                if (dimensions == 8) *levels++ = odd;
            }
    }
}
#endif

INLINE void look_up_in(int dimensions, const pq_grid *grid, const vi *indices, vi *levels) {
#ifdef HAS_16_BIT_PERMUTE
    if (grid->size < MAX_CODEWORDS) { // iq1's would take as long as the loads
        look_up_by_permutes(dimensions, grid, indices, levels);
        return;
    }
#endif
    look_up_by_loads(dimensions, grid, indices, levels);
}

NOINLINE void look_up_codewords(const pq_grid *grid, const vi *indices, vi levels[BLOCK_WORDS]) {
    if (grid->dimensions == 8)
        look_up_in(8, grid, indices, levels);
    else
        look_up_in(4, grid, indices, levels);
}
