// Spells out the grids from their members.
#include "grid_members.h"
#include "once.h"

static const int8_t *const codebooks[GRID_COUNT] = {
    [GRID_IQ1] = iq1_codebook,   [GRID_IQ2_XXS] = iq2_codebook,     [GRID_IQ2_XS] = iq2_codebook,
    [GRID_IQ2_S] = iq2_codebook, [GRID_IQ3_XXS] = iq3_xxs_codebook, [GRID_IQ3_S] = iq3_s_codebook};

static pq_grid grids[GRID_COUNT];

static void spell_out(pq_grid *grid, int index) {
    const int n = grid->dimensions;
    uint32_t nibbles = 0;
    for (int i = 0; i < n; i++) {
        const int level = level_at(n, grid->points[index], i);
        grid->values[index * n + i] = grid->level_values[level];
        nibbles |= (uint32_t)level << (i % 4 * 8 + i / 4 * 4);
    }
    grid->nibbles[index] = nibbles;
    if (n == 4) grid->nibbles[grid->size + index] = nibbles << 4;
    grid->packed[index] = (uint16_t)(nibbles | nibbles >> packed_shift(n));
}

static void build_grids(void) {
    for (int id = 0; id < GRID_COUNT; id++) {
        pq_grid *grid = &grids[id];
        const int n = grid->dimensions = dimensions_in(id);
        for (int i = 0; i < 64; i++)
            grid->level_values[i] = (int8_t)(codebooks[id][i % field_width(n)] - (id == GRID_IQ1));
        for (int number = 0; number < points_in(n); number++) {
            grid->index_of[number] = OFF_GRID;
            if (!(grid_members[id][number / 64] >> number % 64 & 1)) continue;
            grid->points[grid->size] = point_numbered(n, number);
            grid->index_of[number] = (int16_t)grid->size++;
        }
        for (int index = 0; index < grid->size; index++) spell_out(grid, index);
    }
}

const pq_grid *pq_grid_of(pq_grid_id id) {
    static pq_once once = NOT_YET_RUN;
    run_once(&once, build_grids);
    return &grids[id];
}
