// What GPTQ's kernel is given: one scale group of a panel of rows.
#pragma once
#include "codebooks/grid_formats.h"
#include "pyquant.h"

enum { GPTQ_ROWS = 16, GPTQ_MAX_GROUP = 256, GPTQ_MAX_LEVELS = 16 };

typedef float pq_gptq_column[GPTQ_ROWS]; // one number for each row of the panel

// The scales, or offsets, that a block can store: `unit` times a whole number from `low` to `high` that has
// at most `bits` significant bits. A float16 is 11 bits times 2^-24; a sub-scale is any multiple of its
// block's scale.
typedef struct {
    pq_gptq_column unit;
    float low, high;
    int bits;
} pq_gptq_storable;

// For a format that rounds each weight by itself.
typedef struct {
    // The values that a code can stand for: all whole numbers from `low` to `high`, or these, rising.
    float low, high, codebook[GPTQ_MAX_LEVELS];
    int codebook_size;
    bool has_offset;
    pq_gptq_storable scales, offsets;

    pq_gptq_column scale, offset;          // in: the block's own; out: the best
    pq_gptq_column chosen[GPTQ_MAX_GROUP]; // out: weight = scale * level + offset
} pq_gptq_levels;

// For a format that stores codewords of a grid. An octet is 8 adjacent weights: one codeword, or two.
enum { OCTET = 8, MAX_OCTETS = MAX_GRID_GROUP / OCTET, MAX_HALF_POINTS = 81 };
typedef struct {
    const pq_grid_format *format; // NULL for any other format
    const pq_grid *grid;
    uint8_t halves[MAX_CODEWORDS]
                  [2]; // the numbers of the points that are each codeword's first and second half

    pq_gptq_column unit;      // in: a group's scale is this times 2 * sub_scale + 1
    pq_gptq_column sub_scale; // out, like the rest; octets are in the order of rounding
    pq_gptq_column indices[MAX_OCTETS][2], signs[MAX_OCTETS];
} pq_gptq_codewords;

typedef struct pq_gptq_group {
    const pq_gptq_plan *plan;
    size_t first; // the group's first column, in the order of rounding
    int size;
    // [columns] weight - rounded weight before `first`, and the weights from there on
    pq_gptq_column *errors;
    pq_gptq_levels levels;
    pq_gptq_codewords codewords;
} pq_gptq_group;

// Rounds the group, and turns its weights into errors. Bit-identical on every ISA.
typedef void pq_gptq_kernel(pq_gptq_group *group);
pq_gptq_kernel pq_gptq_scalar;
