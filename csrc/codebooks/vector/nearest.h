// Moves rounded points to their best neighbours on the grid, as ggml's iq2_find_best_neighbour does.
//
// Everything else in the searches has one block in each lane. Here that would waste most lanes, since some
// points are on the grid and the lists of the others vary in length. So the points that need a search are
// listed, and each is taken with one neighbour in each lane. A neighbour's error is a sum of one term for
// each coordinate, and there are only TERMS different terms. They are worked out once, and each lane adds up
// its own in ggml's order.
#pragma once
#include "codebooks/grid_formats.h"
#include "primitives.h"

enum { TERM_VECTORS = TERMS / LANES };

// Entry i * width + level of `table`, for the level that each lane's point has in coordinate i.
INLINE vf look_up_term(int dimensions, const vf table[TERM_VECTORS], vi points, int i) {
    const int width = field_width(dimensions);
    const vi index = i_right(points, width * i);
    const vf term = f_permute(table[width * i / LANES], index);
    if (width <= LANES) return term;
    const vm is_upper = f_less(f_zero(), f_from_int(i_and(index, i_set(LANES))));
    return f_select(is_upper, f_permute(table[width * i / LANES + 1], index), term);
}

// A table whose entry i * width + level is step * level + lowest.
INLINE void level_terms(int dimensions, int step, int lowest, vf table[TERM_VECTORS]) {
    EACH(v, TERM_VECTORS) {
        int values[LANES];
        EACH(r, LANES) values[r] = (v * LANES + r) % field_width(dimensions) * step + lowest;
        table[v] = f_from_int(i_of(values));
    }
}

// step * level + lowest, for the level that each lane's point has in coordinate i.
INLINE vf value_at(int dimensions, vi points, int i, int step, int lowest) {
    vf table[TERM_VECTORS];
    level_terms(dimensions, step, lowest, table);
    return look_up_term(dimensions, table, points, i);
}

INLINE vi numbers_in(int dimensions, vi points) {
    vf number = f_zero();
    EACH(k, dimensions) {
        const vf level = value_at(dimensions, points, dimensions - 1 - k, 1, 0);
        number = f_fma(number, f_set((float)levels_in(dimensions)), level);
    }
    return i_truncate(number);
}

NOINLINE vi numbers_of(const pq_grid_format *f, vi points) {
    return dimensions_of(f) == 8 ? numbers_in(8, points) : numbers_in(4, points);
}

// Where in pq_neighbours to look for the point with these levels. `exact` is each weight in units of levels,
// clamped. Where a level is not clearly the nearest to it, the pruned list may lack the winner.
INLINE vi entry_for(int dimensions, const vf *levels, const vf *exact) {
    vf number = f_zero(), furthest = f_zero();
    EACH(k, dimensions) {
        const int i = dimensions - 1 - k;
        number = f_fma(number, f_set((float)levels_in(dimensions)), levels[i]);
        furthest = f_max(furthest, f_abs(f_sub(exact[i], levels[i])));
    }
    return i_truncate(f_add_where(f_less(f_set(0.4999f), furthest), number, f_set(ALL_NEIGHBOURS)));
}

// One codeword's worth of weights in each lane, at each of several scales.
typedef struct {
    const vf *x, *w;
    int tries;
    // Level l stands for scale * (2 * l + lowest). With 4 dimensions, lowest is always 1.
    const vf *scales, *lowest;
    const vi *entries;
} nearest_job;

// One lane's x and w, each repeated for every level.
typedef struct {
    _Alignas(64) float x[TERMS], w[TERMS];
} spread_weights;

INLINE vf neighbour_errors(int dimensions, const spread_weights *weights, float scale, float lowest,
                           vi points) {
    vf terms[TERM_VECTORS];
    level_terms(dimensions, 2, dimensions == 4, terms);
    EACH(v, TERM_VECTORS) {
        const vf value = dimensions == 4 ? terms[v] : f_add(terms[v], f_set(lowest));
        const vf miss = f_sub(f_mul(f_set(scale), value), f_load(weights->x + v * LANES));
        terms[v] = f_mul(f_mul(f_load(weights->w + v * LANES), miss), miss);
    }
    vf errors = look_up_term(dimensions, terms, points, 0);
    EACH(i, dimensions - 1) errors = f_add(errors, look_up_term(dimensions, terms, points, i + 1));
    return errors;
}

INLINE float lane_of(const void *vectors, uint32_t lane) {
    return read_f32((const uint8_t *)vectors + 4 * lane);
}

INLINE void spread_out(int dimensions, const nearest_job *job, spread_weights spread[LANES]) {
    const int width = field_width(dimensions);
    for (int r = 0; r < LANES; r++) {
        OPAQUE(r, "r"); // or gcc vectorises across lanes, with a shuffle for every number
        EACH(i, dimensions) {
            const float x = lane_of(job->x + i, r), w = lane_of(job->w + i, r);
            EACH(level, width) spread[r].x[i * width + level] = x;
            EACH(level, width) spread[r].w[i * width + level] = w;
        }
    }
}

// A slot is try * LANES + lane. A task is LANES neighbours for one slot: a pq_list with the slot for its
// length.
enum { MAX_SLOTS = MAX_RMSE_TRIES * LANES, MAX_TASKS = 512, TASKS_PER_SLOT = (1 << LENGTH_BITS) / LANES };
_Static_assert(MAX_SLOTS <= 1 << LENGTH_BITS, "a task has room for its slot");

// Each slot's best neighbour so far, as error << 32 | its place in the lists. Floats that are not negative
// are in the same order as their bits, so the least of these is the earliest neighbour of least error.
typedef uint64_t ranked_neighbour;

// Runs `count` tasks, and reads up to LANES more. Each stage has a loop of its own, since one long chain of
// instructions for each task would leave the CPU waiting.
INLINE void run_tasks(int dimensions, const pq_point *lists, const nearest_job *job,
                      const spread_weights *spread, const pq_list *tasks, uint32_t count,
                      ranked_neighbour *best) {
    uint32_t least_errors[MAX_TASKS + LANES], winners[MAX_TASKS + LANES];
    const vf *scales = job->scales, *lowest = job->lowest;
    for (uint32_t first = 0; first < count; first += LANES) {
        vi errors[LANES];
        ROLLED for (int t = 0; t < LANES; t++) {
            const uint32_t task = tasks[first + t], slot = length_of(task), r = slot % LANES;
            errors[t] = f_bits(neighbour_errors(dimensions, &spread[r], lane_of(scales, slot),
                                                lane_of(lowest, slot), i_load(lists + start_of(task))));
        }
        transpose(errors);
        vf least = f_set(FLT_MAX);
        vi winner = i_set(0);
        EACH(k, LANES) {
            winner = i_select(f_less(f_from_bits(errors[k]), least), i_set(k), winner);
            least = f_min(f_from_bits(errors[k]), least);
        }
        f_store(least_errors + first, least);
        i_store(winners + first, i_add(winner, i_right(i_load(tasks + first), LENGTH_BITS)));
    }
    for (uint32_t t = 0; t < count; t++) {
        const ranked_neighbour found = (uint64_t)least_errors[t] << 32 | winners[t],
                               before = best[length_of(tasks[t])];
        best[length_of(tasks[t])] = found < before ? found : before;
    }
}

INLINE void find_nearest_in(int dimensions, const pq_neighbours *neighbours, const nearest_job *job,
                            vi *chosen) {
    spread_weights spread[LANES];
    spread_out(dimensions, job, spread);
    const uint32_t slots = (uint32_t)job->tries * LANES;
    const uint8_t *entries = (const uint8_t *)job->entries;
    pq_list lists[MAX_SLOTS], tasks[MAX_TASKS + LANES];
    ranked_neighbour best[MAX_SLOTS];
    ROLLED for (uint32_t slot = 0; slot < slots; slot++) {
        lists[slot] = neighbours->of[read_u32(entries + 4 * slot)];
        best[slot] = 0xffffffff00000000 | start_of(lists[slot]);
    }
    int steps[LANES];
    EACH(t, LANES) steps[t] = t * LANES << LENGTH_BITS;
    for (uint32_t slot = 0; slot < slots;) {
        uint32_t count = 0;
        for (; slot < slots && count <= MAX_TASKS - TASKS_PER_SLOT; slot++) {
            // Writing a vector of tasks, needed or not, saves a branch that could not be predicted.
            const uint32_t length = length_of(lists[slot]), needed = (length + LANES - 1) / LANES;
            const pq_list first = lists[slot] - length + slot;
            i_store(tasks + count, i_add(i_set(first), i_of(steps)));
            ROLLED for (uint32_t t = LANES; t < needed; t++) {
                tasks[count + t] = first + (t * LANES << LENGTH_BITS);
            }
            count += needed;
        }
        i_store(tasks + count, i_set(0));
        run_tasks(dimensions, neighbours->lists, job, spread, tasks, count, best);
    }
    ROLLED for (uint32_t slot = 0; slot < slots; slot++)
        write_u32((uint8_t *)chosen + 4 * slot, neighbours->lists[(uint32_t)best[slot]]);
}

// chosen[t] is the codeword for entries[t] at scales[t].
NOINLINE void find_nearest(const pq_grid_format *f, const nearest_job *job, vi *chosen) {
    if (dimensions_of(f) == 8)
        find_nearest_in(8, pq_neighbours_of(f->grid), job, chosen);
    else
        find_nearest_in(4, pq_neighbours_of(f->grid), job, chosen);
}
