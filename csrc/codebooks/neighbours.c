// Finds the neighbours of each point that is off a grid. grids.h says what the lists hold.
#include "grids.h"
#include "once.h"

enum { MAX_LIST = 1 << LENGTH_BITS };

// A grid's levels, one coordinate to a row, so that the loop over its codewords is vectorised.
typedef struct {
    int8_t levels[MAX_DIMENSIONS][MAX_CODEWORDS];
} coordinates;

// The codewords at the `shells` smallest distances from `point`. Returns their number.
static int find_nearest(const pq_grid *grid, const coordinates *all, pq_point point, int shells,
                        pq_point *list) {
    const int size = grid->size;
    uint8_t distances[MAX_CODEWORDS] = {0}; // squared: at most 4 * 7 * 7
    for (int i = 0; i < grid->dimensions; i++) {
        const int8_t level = (int8_t)level_at(grid->dimensions, point, i);
        for (int c = 0; c < size; c++)
            distances[c] += (uint8_t)((all->levels[i][c] - level) * (all->levels[i][c] - level));
    }
    int length = 0;
    for (int distance = 1; shells > 0; distance++) {
        const int before = length;
        for (const uint8_t *at = distances; (at = memchr(at, distance, (size_t)(distances + size - at)));
             at++)
            list[length++] = grid->points[at - distances];
        shells -= length > before;
    }
    return length;
}

// A bit for each step between adjacent levels that the way from one point to the other takes.
static uint32_t steps_between(int dimensions, pq_point from, pq_point to) {
    uint32_t steps = 0;
    for (int i = 0; i < dimensions; i++) {
        const uint32_t below_from = (1u << level_at(dimensions, from, i)) - 1;
        const uint32_t below_to = (1u << level_at(dimensions, to, i)) - 1;
        steps |= (below_from ^ below_to) << field_width(dimensions) * i;
    }
    return steps;
}

// Keeps the codewords whose way from `point` passes no earlier one. Returns their number.
static int prune(int dimensions, pq_point point, pq_point *list, int length) {
    uint32_t ways[MAX_LIST];
    int kept = 0;
    for (int c = 0; c < length; c++) {
        const uint32_t way = ways[kept] = steps_between(dimensions, point, list[c]);
        int passes = 0;
        for (int earlier = 0; earlier < kept; earlier++) passes |= (ways[earlier] & ~way) == 0;
        list[kept] = list[c];
        kept += !passes;
    }
    return kept;
}

static pq_list append(pq_point *lists, uint32_t *used, const pq_point *list, int length) {
    const pq_list added = *used << LENGTH_BITS | (uint32_t)length;
    for (int c = 0; c < length || c % LIST_PADDING; c++) lists[(*used)++] = list[c < length ? c : length - 1];
    return added;
}

// `lists` starts with the codewords, which serve as the lists of one. The pruned lists follow, and the whole
// ones come apart from them, from `whole_at` on, since they are seldom read.
static void build(pq_grid_id id, int shells, pq_point *lists, uint32_t whole_at, pq_neighbours *out) {
    const pq_grid *grid = pq_grid_of(id);
    const int n = grid->dimensions;
    coordinates all;
    for (int i = 0; i < n; i++)
        for (int c = 0; c < grid->size; c++) all.levels[i][c] = (int8_t)level_at(n, grid->points[c], i);
    memcpy(lists, grid->points, grid->size * sizeof *lists);
    uint32_t pruned_at = (uint32_t)grid->size;
    for (int number = 0; number < points_in(n); number++) {
        const pq_point point = point_numbered(n, number);
        pq_point list[MAX_LIST];
        list[0] = point;
        int length = grid->index_of[number] == OFF_GRID ? find_nearest(grid, &all, point, shells, list) : 1;
        const pq_list first_alone = (pq_list)grid->index_of[number_of_point(n, list[0])] << LENGTH_BITS;
        out->of[ALL_NEIGHBOURS + number] = length > 1 ? append(lists, &whole_at, list, length) : first_alone;
        length = prune(n, point, list, length);
        out->of[PRUNED_NEIGHBOURS + number] =
            length > 1 ? append(lists, &pruned_at, list, length) : first_alone;
    }
    out->lists = lists;
}

// How many distances ggml's lists take in, and the room that the pruned lists and the whole ones then fill.
#define GRIDS(X)                                                                                             \
    X(GRID_IQ1, 3, 98432, 362352)                                                                            \
    X(GRID_IQ2_XXS, 2, 130272, 161136)                                                                       \
    X(GRID_IQ2_XS, 2, 144544, 230560)                                                                        \
    X(GRID_IQ2_S, 1, 85776, 85776)                                                                           \
    X(GRID_IQ3_XXS, 2, 61344, 62432)                                                                         \
    X(GRID_IQ3_S, 3, 57456, 59296)

static pq_neighbours neighbours[GRID_COUNT];

#define DEFINE_BUILDER(id, shells, pruned_room, whole_room)                                                  \
    static void build_##id(void) {                                                                           \
        static _Alignas(64) pq_point lists[MAX_CODEWORDS + pruned_room + whole_room];                        \
        build(id, shells, lists, MAX_CODEWORDS + pruned_room, &neighbours[id]);                              \
    }
GRIDS(DEFINE_BUILDER)

#define BUILDER(id, ...) [id] = {NOT_YET_RUN, build_##id},
static struct {
    pq_once once;
    void (*build)(void);
} builders[GRID_COUNT] = {GRIDS(BUILDER)};

const pq_neighbours *pq_neighbours_of(pq_grid_id id) {
    run_once(&builders[id].once, builders[id].build);
    return &neighbours[id];
}
