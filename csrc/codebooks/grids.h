// The grids of the iq1, iq2 and iq3 formats, and the tables that derive from them.
//
// A point is 8 coordinates of 3 levels each, or 4 coordinates of 8 levels. Its number has those levels as its
// digits, the first coordinate lowest. A grid is a codebook: some of the points, called codewords, which a
// block names by their index in ascending order.
#pragma once
#include "compiler.h"

typedef enum {
    GRID_IQ1,
    GRID_IQ2_XXS,
    GRID_IQ2_XS,
    GRID_IQ2_S,
    GRID_IQ3_XXS,
    GRID_IQ3_S,
    GRID_COUNT
} pq_grid_id;

enum { MAX_DIMENSIONS = 8, MAX_POINTS = 6561, MAX_CODEWORDS = 2048, OFF_GRID = -1 };

INLINE int dimensions_in(pq_grid_id id) { return id == GRID_IQ3_XXS || id == GRID_IQ3_S ? 4 : 8; }
INLINE int levels_in(int dimensions) { return dimensions == 8 ? 3 : 8; }
INLINE int packed_shift(int dimensions) { return dimensions == 8 ? 14 : 12; }
INLINE int points_in(int dimensions) { return dimensions == 8 ? 6561 : 4096; }

// The searches hold a point in 32 bits, with a field of 4 or 8 bits for each coordinate. Field i is the low
// bits of i * width + level: the place of that coordinate's error in a table of TERMS, ready for a permute.
typedef uint32_t pq_point;
enum { TERMS = 32 };

INLINE int field_width(int dimensions) { return TERMS / dimensions; }
INLINE int level_at(int dimensions, pq_point point, int i) {
    const int width = field_width(dimensions);
    return (int)(point >> width * i) & (width - 1);
}

INLINE pq_point point_numbered(int dimensions, int number) {
    const int width = field_width(dimensions), levels = levels_in(dimensions);
    pq_point point = 0;
    for (int i = 0; i < dimensions; i++, number /= levels)
        point |= (pq_point)(i * width + number % levels) % (1u << width) << width * i;
    return point;
}

INLINE int number_of_point(int dimensions, pq_point point) {
    int number = 0;
    for (int i = dimensions - 1; i >= 0; i--)
        number = number * levels_in(dimensions) + level_at(dimensions, point, i);
    return number;
}

// What a weight decodes to, by its level, plus GRID_SIGN if its sign is set. iq1's levels are -8, 0 and 8,
// and its sign says whether they are shifted up by 1 or down.
enum { GRID_SIGN = 8 };
static const int8_t iq1_codebook[16] = {-7, 1, 9, [GRID_SIGN] = -9, -1, 7};
static const int8_t iq2_codebook[16] = {8, 25, 43, [GRID_SIGN] = -8, -25, -43};
static const int8_t iq3_xxs_codebook[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                            -4, -12, -20, -28, -36, -44, -52, -62};
static const int8_t iq3_s_codebook[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

typedef struct {
    _Alignas(64) int8_t values[MAX_CODEWORDS * MAX_DIMENSIONS]; // each codeword, decoded
    // Each codeword's levels as the decoders lay them out: coordinate i in byte i % 4, and in its high nibble
    // from 4 on. With 4 dimensions, entry size + index has the same in the high nibbles.
    uint32_t nibbles[MAX_CODEWORDS];
    uint16_t packed[MAX_CODEWORDS]; // the same in 16 bits: the upper half lies packed_shift bits lower, in
                                    // the gaps
    int8_t level_values[64];        // what each level decodes to, repeated every field_width
    int16_t index_of[MAX_POINTS];   // each point's codeword, or OFF_GRID
    pq_point points[MAX_CODEWORDS];
    int dimensions, size;
} pq_grid;

// A list of codewords: start << LENGTH_BITS | length. Its last one is repeated up to a multiple of
// LIST_PADDING. A list of one needs no search, and is given the length 0.
typedef uint32_t pq_list;
enum { LENGTH_BITS = 9, LIST_PADDING = 16 };
INLINE uint32_t start_of(pq_list list) { return list >> LENGTH_BITS; }
INLINE uint32_t length_of(pq_list list) { return list & ((1 << LENGTH_BITS) - 1); }

// The codewords that may stand in for each point, by the point's number. A codeword has only itself.
//
// ALL_NEIGHBOURS is ggml's list (iq2xs_init_impl, iq3xs_init_impl): the codewords at the few smallest
// distances, in order of distance and then of index. Of two with equal error, the earlier wins.
//
// PRUNED_NEIGHBOURS drops each codeword that has another between itself and the point in every coordinate. If
// the point has each weight's nearest level, then that other is no worse in any term of the error, so no
// worse in their rounded sum, and it comes earlier. The winner is therefore the same, from a list that is far
// shorter.
enum { PRUNED_NEIGHBOURS = 0, ALL_NEIGHBOURS = MAX_POINTS };
typedef struct {
    pq_list of[2 * MAX_POINTS];
    const pq_point *lists;
} pq_neighbours;

// Both are built on first use, by one thread, and never change.
const pq_grid *pq_grid_of(pq_grid_id id);
const pq_neighbours *pq_neighbours_of(pq_grid_id id);
