// Looks up the codewords of a panel's block.
//
// The indices come as 16-bit numbers. Each four codewords take two vectors, whose lanes hold
//     | codeword 0 | codeword 2 |    and    | codeword 1 | codeword 3 |
// The signs come as a byte for each 8 columns, and a vector for each slice. The codes go out as a vector for
// each 8 columns, laid out as pq_grid's `nibbles`, with GRID_SIGN added where the sign is set.
#pragma once
#include "primitives.h"

enum { BLOCK_SLICES = GRID_BLOCK / SLICE, SLICE_WORDS = SLICE / 8 };

// Each byte k gets a copy of the `word`th sign byte, and keeps bits k and k + 4. A sum carries each up to
// GRID_SIGN:
//     kept       | 0x11 0x22 0x44 0x88 |
//     added      | 0x77 0x66 0x44 0x00 |
INLINE vi with_signs(vi levels, vi signs, int word) {
    int order[LANES];
    EACH(r, LANES) order[r] = 0x01010101 * (r % 4 * 4 + word);
    const vi kept = i_and(b_shuffle(signs, i_of(order)), i_set(0x88442211));
    return i_or(levels, i_and(i_add(kept, i_set(0x00446677)), b_set(0x11 * GRID_SIGN)));
}

// One slice's levels, by a load for each codeword. Inserting those into vectors is no faster than storing
// them.
INLINE void load_levels(int dimensions, const pq_grid *grid, const uint32_t *in_high_nibbles,
                        const uint8_t *in, uint8_t *out) {
    EACH(four, SLICE / dimensions / 4) {
        EACH(r, LANES) {
            const uint8_t *pairs = in + 2 * four * VECTOR_BYTES + 4 * r;
            const uint32_t even = read_u32(pairs), odd = read_u32(pairs + VECTOR_BYTES);
            const uint32_t index[4] = {even & 0xffff, odd & 0xffff, even >> 16, odd >> 16};
            EACH(word, dimensions / 2) {
                uint32_t found = dimensions == 8
                                     ? grid->nibbles[index[word]]
                                     : grid->nibbles[index[2 * word]] | in_high_nibbles[index[2 * word + 1]];
                OPAQUE(found, "r"); // or gcc builds vectors of them
                write_u32(out + (2 * four + word) * VECTOR_BYTES + 4 * r, found);
            }
        }
    }
}

// The signs follow a few slices behind the loads, when those have been stored, and use the pipes that they
// leave idle.
INLINE void look_up_by_loads(int dimensions, const pq_grid *grid, const vi *indices, const vi *signs,
                             vi *codes) {
    enum { LAG = 2 };
    const uint32_t *in_high_nibbles = grid->nibbles + grid->size;
    ROLLED for (int slice = 0; slice < BLOCK_SLICES + LAG;
                slice++, indices += SLICE / dimensions / 2, codes += SLICE_WORDS) {
        if (slice >= LAG)
            EACH(word, SLICE_WORDS)
                codes[word - LAG * SLICE_WORDS] =
                    with_signs(codes[word - LAG * SLICE_WORDS], signs[slice - LAG], word);
        if (slice < BLOCK_SLICES)
            load_levels(dimensions, grid, in_high_nibbles, (const uint8_t *)indices, (uint8_t *)codes);
    }
}

#ifdef HAS_16_BIT_PERMUTE
// The low or high 16 bits of each lane, from pq_grid's `packed` to its `nibbles`.
INLINE vi unpack_levels(int dimensions, vi packed, bool high) {
    const vi half = high ? i_right(packed, 16) : i_and(packed, i_set(0xffff));
    return i_and(i_or(half, i_left(half, packed_shift(dimensions))), b_set(dimensions == 8 ? 0x33 : 0x0f));
}

// In registers, with a permute for each 64 codewords of the grid.
INLINE void look_up_by_permutes(int dimensions, const pq_grid *grid, const vi *indices, const vi *signs,
                                vi *codes) {
    enum { AT_ONCE = 8 }; // vectors of indices
    const int words = AT_ONCE * dimensions / 4;
    ROLLED for (int done = 0; done < GRID_BLOCK / 8;
                done += words, indices += AT_ONCE, signs += words / SLICE_WORDS) {
        vi found[AT_ONCE], pieces[AT_ONCE], piece = i_set(0);
        EACH(v, AT_ONCE) {
            found[v] = indices[v];
            pieces[v] = i_and(found[v], i_set(0xffc0ffc0));
        }
        ROLLED for (int first = 0; first < grid->size; first += 64, piece = i_add(piece, i_set(0x00400040)))
            EACH(v, AT_ONCE) found[v] = w_look_up_where(found[v], pieces[v], piece, grid->packed + first);
        EACH(word, words) {
            const int c = word * 8 / dimensions; // its first codeword
            const vi *pair = found + c / 4 * 2;
            vi levels = unpack_levels(dimensions, pair[c % 2], c % 4 >= 2);
            if (dimensions == 4) levels = i_or(levels, i_left(unpack_levels(4, pair[1], c % 4 >= 2), 4));
            codes[done + word] = with_signs(levels, signs[word / SLICE_WORDS], word % SLICE_WORDS);
        }
    }
}
#endif

INLINE void look_up_in(int dimensions, const pq_grid *grid, const vi *indices, const vi *signs, vi *codes) {
#ifdef HAS_16_BIT_PERMUTE
    if (dimensions == 4 || grid->size < MAX_CODEWORDS) { // iq1's would take as long as the loads
        look_up_by_permutes(dimensions, grid, indices, signs, codes);
        return;
    }
#endif
    look_up_by_loads(dimensions, grid, indices, signs, codes);
}

NOINLINE void look_up_codewords(const pq_grid *grid, const vi *indices, const vi *signs, vi *codes) {
    if (grid->dimensions == 8)
        look_up_in(8, grid, indices, signs, codes);
    else
        look_up_in(4, grid, indices, signs, codes);
}
