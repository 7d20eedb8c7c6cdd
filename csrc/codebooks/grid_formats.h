// The seven formats that store codewords of a grid: where each keeps its bits, and how ggml searches for
// them.
//
//     iq2, iq3:  weight = scale * unit * (2 * sub_scale + 1) * (codeword's value, negated if its sign is set)
//     iq1:       weight = scale * unit * (2 * sub_scale + 1) * (codeword's value + 1, or - 1 if its sign is
//     set)
#pragma once
#include "grids.h"

#include <float.h>

enum { GRID_BLOCK = 256, MAX_GRID_GROUP = 32 };

// `bits` bits of each number in a list, counted from the start of the block. They lie side by side in runs of
// `run`, the first at bit `at`, and each run starts `stride` bits after the one before.
typedef struct {
    int at, bits, run, stride;
} pq_bit_list;

INLINE int bit_position(pq_bit_list list, int i) {
    return list.at + i / list.run * list.stride + i % list.run * list.bits;
}

typedef enum {
    FREE_SIGNS,  // one for each weight
    EVEN_SIGNS,  // seven for each 8 weights: the eighth makes the number of negative ones even
    SHIFT_SIGNS, // iq1: one for each `shift_group` weights, which says which way they are all shifted
} pq_sign_rule;

// Which codewords of a group are chosen again at the best scale.
typedef enum { REDO_OFF_GRID, REDO_ALL_IF_ANY_OFF_GRID, REDO_ALL } pq_redo;

typedef struct {
    bool needs_importance; // ggml refuses to search without it
    float power_factor;    // times the block's mean square gives the `power` that weights are made with
    float power_share;     // without importance, a weight's error counts by power_share * power + its square
    float negligible;      // a group with no value this large is left at zero
    float fudge;           // multiplies the block's scale before it is stored
    // iq2 and iq3 try the scales that map the group's range to the top level plus -steps..steps times `step`.
    int steps;
    float step;
    bool fits_range; // the range comes from a fit, and is not just the largest value
    pq_redo redo;
    bool refits_scale; // iq1_m fits the block's scale again once the sub-scales are rounded
} pq_grid_search;

// The `rmse` method, which is our own. A group's typical size is the mean of its magnitudes, each counted by
// its importance and by its own `emphasis`th power. Each try maps a multiple of that to the top level.
typedef struct {
    int emphasis;
    int tries;          // with none, `first` alone decides the group's scale
    float first, ratio; // the first multiple, and that of each to the one before
} pq_rmse_search;

enum { MAX_TRIES = 31, MAX_RMSE_TRIES = 5 };

typedef struct {
    pq_grid_id grid;
    int bits; // the number in its name
    int bytes, group;
    float unit;
    pq_sign_rule sign_rule;
    int shift_group;
    pq_bit_list scale; // a float16, as four nibbles
    pq_bit_list sub_scales, index_low, index_high, signs;
    pq_grid_search search;
    pq_rmse_search rmse;
} pq_grid_format;

#define SIDE_BY_SIDE(byte, bits) {8 * (byte), bits, 1, bits}

// clang-format off
static const pq_grid_format grid_iq1_s = {
    .grid = GRID_IQ1, .bits = 1, .bytes = 50, .group = 32, .unit = 0.125f,
    .sign_rule = SHIFT_SIGNS, .shift_group = 32,
    .scale = SIDE_BY_SIDE(0, 4), .index_low = SIDE_BY_SIDE(2, 8),
    .index_high = {8 * 34, 3, 4, 16}, .sub_scales = {8 * 34 + 12, 3, 1, 16}, .signs = {8 * 34 + 15, 1, 1, 16},
    .search = {.needs_importance = true, .power_factor = 2, .negligible = 1e-12f, .fudge = 1.125f},
    .rmse = {.emphasis = 2, .first = 0.9f}};

static const pq_grid_format grid_iq1_m = {
    .grid = GRID_IQ1, .bits = 1, .bytes = 56, .group = 16, .unit = 0.125f,
    .sign_rule = SHIFT_SIGNS, .shift_group = 8,
    .index_low = SIDE_BY_SIDE(0, 8), .index_high = {8 * 32, 3, 1, 4}, .signs = {8 * 32 + 3, 1, 1, 4},
    .sub_scales = {8 * 48, 3, 4, 16}, .scale = {8 * 48 + 12, 4, 1, 16},
    .search = {.power_factor = 2, .negligible = 1e-7f, .fudge = 1.1125f, .refits_scale = true},
    .rmse = {.emphasis = 2, .first = 0.9f}};

static const pq_grid_format grid_iq2_xxs = {
    .grid = GRID_IQ2_XXS, .bits = 2, .bytes = 66, .group = 32, .unit = 0.125f, .sign_rule = EVEN_SIGNS,
    .scale = SIDE_BY_SIDE(0, 4),
    .index_low = {8 * 2, 8, 4, 64}, .signs = {8 * 6, 7, 4, 64}, .sub_scales = {8 * 6 + 28, 4, 1, 64},
    .search = {.needs_importance = true, .power_factor = 1, .negligible = 1e-15f, .fudge = 1, .steps = 6,
               .step = 0.1f, .fits_range = true, .redo = REDO_ALL},
    .rmse = {.emphasis = 2, .tries = 3, .first = 1.13f, .ratio = 1.15f}};

static const pq_grid_format grid_iq2_xs = {
    .grid = GRID_IQ2_XS, .bits = 2, .bytes = 74, .group = 16, .unit = 0.125f, .sign_rule = EVEN_SIGNS,
    .scale = SIDE_BY_SIDE(0, 4), .index_low = {8 * 2, 9, 1, 16}, .signs = {8 * 2 + 9, 7, 1, 16},
    .sub_scales = SIDE_BY_SIDE(66, 4),
    .search = {.needs_importance = true, .power_factor = 1, .negligible = 1e-15f, .fudge = 1, .steps = 9,
               .step = 0.1f},
    .rmse = {.emphasis = 2, .tries = 3, .first = 1.13f, .ratio = 1.15f}};

static const pq_grid_format grid_iq2_s = {
    .grid = GRID_IQ2_S, .bits = 2, .bytes = 82, .group = 16, .unit = 0.125f, .sign_rule = FREE_SIGNS,
    .scale = SIDE_BY_SIDE(0, 4), .index_low = SIDE_BY_SIDE(2, 8), .signs = SIDE_BY_SIDE(34, 8),
    .index_high = SIDE_BY_SIDE(66, 2), .sub_scales = SIDE_BY_SIDE(74, 4),
    .search = {.power_factor = 2, .power_share = 0.25f, .negligible = 1e-8f, .fudge = 0.9875f, .steps = 9,
               .step = 0.1f},
    .rmse = {.emphasis = 2, .tries = 3, .first = 1.13f, .ratio = 1.15f}};

static const pq_grid_format grid_iq3_xxs = {
    .grid = GRID_IQ3_XXS, .bits = 3, .bytes = 98, .group = 32, .unit = 0.25f, .sign_rule = EVEN_SIGNS,
    .scale = SIDE_BY_SIDE(0, 4), .index_low = SIDE_BY_SIDE(2, 8),
    .signs = {8 * 66, 7, 4, 32}, .sub_scales = {8 * 66 + 28, 4, 1, 32},
    .search = {.power_factor = 2, .negligible = 1e-8f, .fudge = 1.0125f, .steps = 15, .step = 0.2f},
    .rmse = {.emphasis = 4, .tries = 5, .first = 1.03f, .ratio = 1.1f}};

static const pq_grid_format grid_iq3_s = {
    .grid = GRID_IQ3_S, .bits = 3, .bytes = 110, .group = 32, .unit = 1, .sign_rule = FREE_SIGNS,
    .scale = SIDE_BY_SIDE(0, 4), .index_low = SIDE_BY_SIDE(2, 8), .index_high = SIDE_BY_SIDE(66, 1),
    .signs = SIDE_BY_SIDE(74, 8), .sub_scales = SIDE_BY_SIDE(106, 4),
    .search = {.power_factor = 2, .negligible = FLT_TRUE_MIN, .fudge = 1.033f, .steps = 9, .step = 0.2f,
               .redo = REDO_ALL_IF_ANY_OFF_GRID},
    .rmse = {.emphasis = 4, .tries = 4, .first = 1.04f, .ratio = 1.1f}};
// clang-format on

INLINE int dimensions_of(const pq_grid_format *f) { return dimensions_in(f->grid); }
INLINE int weights_per_sign_field(const pq_grid_format *f) { return f->shift_group ? f->shift_group : 8; }
INLINE int top_sub_scale(const pq_grid_format *f) { return (1 << f->sub_scales.bits) - 1; }

// Half the mean distance between the first three levels, as they decode.
INLINE float half_step_of(const pq_grid *grid) {
    return (float)(grid->level_values[2] - grid->level_values[0]) / 4;
}

// ggml's searches take level l to stand for 2 * l + 1, whatever it decodes to. This is the top one.
INLINE int top_value(int dimensions) { return 2 * levels_in(dimensions) - 1; }

#define IQ1_SHIFT 0.125f

// The fit of iq2_xxs's range rounds to 0..RANGE_TOP. ggml's rounding is undefined below RANGE_BOTTOM.
enum { RANGE_TOP = 4, RANGE_BOTTOM = -4194303, RANGE_STEPS = 4, RANGE_PASSES = 5 };
