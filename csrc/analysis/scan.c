// One pass over two tensors. Each tile is decoded into L1, summed, and then judged or counted.
#include "kernels.h"
#include "sums.h"
#include "threads.h"

enum {
    MAX_TILE = 2 * PQ_PIECE,
    SHORT_ROW = 16, // fewer values say little about a row's size, so such rows take their tile's
    MAX_TASKS = 64, // their totals are added in order, so the bits do not depend on the threads
    MIN_TASK = 16,  // tiles
};
// Values such as -1e4 and -1e9 mask logits out, so they do not count toward a row's mean.
static const double MASK = -9000;
// The most that one quantized weight may be off, as a multiple of its row's absmax. An importance matrix can
// cost an unimportant weight about its whole value.
static const double MAX_WEIGHT_ERROR = 1.5;
// A failing row is garbage if one side's RMS is over this, and over this many times the other side's.
static const double GARBAGE = 1e4;

typedef struct {
    int isa;
    const pq_common_kernels *kernels;
    const pq_values *sides[2];
    pq_dtype dtype; // that both are read as
    size_t columns; // of a row
    // A segment is one long row, or all the short rows together. It is cut into tiles every `step` values.
    size_t segment, step, segment_tiles;
    size_t tiles, tasks;
    const pq_tolerance *tolerance; // NULL when counting
    double *errors;
    uint8_t *verdicts;
    const pq_group_sums *groups;
    uint64_t *histograms;
    pq_totals totals[MAX_TASKS]; // max_at is a tile's index, until locate_maximum
} scan_job;

typedef struct {
    size_t at, count;
    const uint8_t *sides[2];
    _Alignas(64) uint8_t scratch[2][MAX_TILE * sizeof(double)];
} tile;

INLINE size_t bytes_of(const pq_values *v, size_t count) {
    return v->format < 0 ? count * dtype_bytes(v->dtype) : row_bytes(&pq_layouts[v->format], count);
}

INLINE const uint8_t *bytes_at(const pq_values *v, size_t at) {
    return (const uint8_t *)v->data + bytes_of(v, at);
}

INLINE double value_at(const scan_job *job, const tile *t, int side, size_t i) {
    return job->dtype == PQ_FLOAT64 ? read_f64(t->sides[side] + 8 * i) : read_f32(t->sides[side] + 4 * i);
}

INLINE double difference_at(const scan_job *job, const tile *t, size_t i) {
    return fabs(value_at(job, t, 0, i) - value_at(job, t, 1, i));
}

static void load_tile(const scan_job *job, size_t index, tile *t) {
    const size_t piece = index % job->segment_tiles;
    t->at = index / job->segment_tiles * job->segment + piece * job->step;
    t->count = piece + 1 < job->segment_tiles ? job->step : job->segment - piece * job->step;
    for (int side = 0; side < 2; side++) {
        const pq_values *v = job->sides[side];
        const uint8_t *source = bytes_at(v, t->at);
        t->sides[side] = t->scratch[side];
        if (v->format >= 0)
            pq_dequantize(job->isa, v->format, source, t->count / pq_layouts[v->format].size,
                          t->scratch[side], job->dtype, 1);
        else if (v->dtype != job->dtype)
            pq_convert(job->isa, source, v->dtype, t->count, t->scratch[side], job->dtype, 1);
        else
            t->sides[side] = source;
    }
}

// Counts NaNs and infinities, turns their places to zeros, and marks the rows where the sides disagree.
// Masked places are scattered, so the loop is branch-free but for the rare disagreement.
static void set_aside_non_finite(const scan_job *job, tile *t, size_t first, size_t count, uint8_t *verdicts,
                                 pq_totals *totals) {
    const size_t width = dtype_bytes(job->dtype);
    const bool equal_nan = verdicts && job->tolerance->equal_nan;
    for (int side = 0; side < 2; side++)
        if (t->sides[side] != t->scratch[side])
            t->sides[side] = memcpy(t->scratch[side], t->sides[side], t->count * width);
    pq_totals found = *totals; // a copy, which the stores below cannot alias
    const uint64_t infinity = width == 8 ? 0x7ffull << 52 : 0xffull << 23, sign = 1ull << (8 * width - 1);
    for (size_t i = first; i < first + count; i++) {
        uint64_t bits[2];
        bool nan[2], finite = true;
        EACH(side, 2) {
            bits[side] = width == 8 ? read_u64(t->scratch[side] + 8 * i) : read_u32(t->scratch[side] + 4 * i);
            const uint64_t size = bits[side] & ~sign;
            found.nans[side] += nan[side] = size > infinity;
            found.infinities[side] += size == infinity;
            finite &= size < infinity;
        }
        found.left_out += !finite;
        EACH(side, 2) {
            const uint64_t kept = bits[side] & (0 - (uint64_t)finite);
            width == 8 ? write_u64(t->scratch[side] + 8 * i, kept)
                       : write_u32(t->scratch[side] + 4 * i, (uint32_t)kept);
        }
        const int agree = finite + (nan[0] & nan[1] & equal_nan) + ((bits[0] == bits[1]) & !nan[0]);
        if (!agree && verdicts) verdicts[count > job->columns ? i / job->columns : 0] = PQ_GARBAGE;
    }
    *totals = found;
}

// Sums `count` values of a tile, and adds them to the totals.
static void sum_run(const scan_job *job, tile *t, size_t index, size_t first, size_t count, uint8_t *verdicts,
                    double *differences, double *sums, pq_totals *totals) {
    const size_t skip = first * dtype_bytes(job->dtype);
    const double rtol = job->tolerance ? job->tolerance->rtol : 0;
    job->kernels->sum_pair(t->sides[0] + skip, t->sides[1] + skip, job->dtype, count, rtol, differences,
                           sums);
    if (!isfinite(sums[PQ_SUM_DD])) {
        set_aside_non_finite(job, t, first, count, verdicts, totals);
        job->kernels->sum_pair(t->sides[0] + skip, t->sides[1] + skip, job->dtype, count, rtol, differences,
                               sums);
    }
    for (int k = 0; k < PQ_MAX_D; k++) totals->sums[k] += sums[k];
    if (sums[PQ_MAX_D] > totals->sums[PQ_MAX_D]) {
        totals->sums[PQ_MAX_D] = sums[PQ_MAX_D];
        totals->max_at = index;
    }
}

// ---- Judging

// How far d may exceed rtol * |a| in this run.
static double allowance(const scan_job *job, const tile *t, size_t first, size_t count, const double *sums) {
    const pq_tolerance *tolerance = job->tolerance;
    double mean = sums[PQ_SUM_ABS_A] / (double)count;
    if (sums[PQ_MAX_ABS_A] >= -MASK && tolerance->of_mean > 0 && sums[PQ_MAX_EXCESS] > 0) {
        const double share = 1 / (double)count; // taken first, so that the sum cannot overflow
        size_t kept = 0;
        mean = 0;
        for (size_t i = first; i < first + count; i++) {
            const double a = value_at(job, t, 0, i);
            mean += a > MASK ? fabs(a) * share : 0;
            kept += a > MASK;
        }
        mean *= kept ? (double)count / (double)kept : 0;
    }
    return tolerance->atol + (tolerance->of_mean > 0 ? tolerance->of_mean * mean : 0) +
           (tolerance->of_row > 0 ? greater(tolerance->of_row, MAX_WEIGHT_ERROR) * sums[PQ_MAX_ABS_A] : 0);
}

INLINE void judge_row(const pq_tolerance *tolerance, const double *sums, size_t count, double allowed,
                      uint8_t *verdict, pq_totals *totals) {
    const double larger = greater(sums[PQ_SUM_AA], sums[PQ_SUM_BB]);
    const double lesser = sums[PQ_SUM_AA] < larger ? sums[PQ_SUM_AA] : sums[PQ_SUM_BB];
    bool fails = sums[PQ_MAX_EXCESS] > allowed;
    if (tolerance->of_row > 0)
        fails |=
            sqrt(sums[PQ_SUM_DD]) > tolerance->of_row * sqrt(lesser) + tolerance->atol * sqrt((double)count);
    if (*verdict == PQ_GARBAGE) {
        totals->max_failing = INFINITY;
    } else if (fails) {
        *verdict =
            larger > GARBAGE * GARBAGE * greater(lesser, (double)count) ? PQ_GARBAGE : PQ_PAST_TOLERANCE;
        totals->max_failing = greater(totals->max_failing, sums[PQ_MAX_D]);
    }
}

// A vector would hold several such rows, so they are taken apart one value at a time.
static void judge_short_rows(const scan_job *job, const tile *t, double allowed, double *errors,
                             uint8_t *verdicts, pq_totals *totals) {
    for (size_t row = 0, i = 0; i < t->count; row++) {
        double sums[PQ_SUM_COUNT] = {0};
        for (size_t end = i + job->columns; i < end; i++) {
            const double a = value_at(job, t, 0, i), b = value_at(job, t, 1, i), d = fabs(a - b);
            sums[PQ_SUM_D] += d;
            sums[PQ_SUM_AA] += a * a;
            sums[PQ_SUM_BB] += b * b;
            sums[PQ_MAX_D] = greater(sums[PQ_MAX_D], d);
            sums[PQ_MAX_EXCESS] = greater(sums[PQ_MAX_EXCESS], d - job->tolerance->rtol * fabs(a));
        }
        errors[row] = sums[PQ_SUM_D];
        judge_row(job->tolerance, sums, job->columns, allowed, verdicts + row, totals);
    }
}

// These only point to suspects, so float32 is precise enough. Compilers keep each sum in one vector.
INLINE void sum_groups_as(const pq_group_sums *groups, const tile *t, bool wide, size_t size) {
    enum { WIDTH = 4 };
    float *const sums[3] = {groups->aa + t->at / size, groups->bb + t->at / size, groups->dd + t->at / size};
    const uint8_t *const x = t->sides[0], *const y = t->sides[1];
    for (size_t group = 0, count = t->count / size; group < count; group++) {
        float lanes[3][WIDTH] = {{0}};
        for (size_t at = group * size; at < (group + 1) * size; at += WIDTH) {
            ROLLED for (size_t i = 0; i < WIDTH; i++) {
                const float a = wide ? (float)read_f64(x + 8 * (at + i)) : read_f32(x + 4 * (at + i));
                const float b = wide ? (float)read_f64(y + 8 * (at + i)) : read_f32(y + 4 * (at + i));
                lanes[0][i] += a * a, lanes[1][i] += b * b, lanes[2][i] += (a - b) * (a - b);
            }
        }
        EACH(k, 3) sums[k][group] = (lanes[k][0] + lanes[k][2]) + (lanes[k][1] + lanes[k][3]);
    }
}

static void sum_groups(const scan_job *job, const tile *t) {
    const size_t size = job->groups->size;
    if (job->dtype == PQ_FLOAT64)
        sum_groups_as(job->groups, t, true, size);
    else if (size == 16) // the usual sizes are constants, so that their loops unroll
        sum_groups_as(job->groups, t, false, 16);
    else if (size == 32)
        sum_groups_as(job->groups, t, false, 32);
    else
        sum_groups_as(job->groups, t, false, size);
}

static void judge_tile(const scan_job *job, tile *t, size_t index, pq_totals *totals) {
    const bool pieces = job->columns > PQ_PIECE, short_rows = job->columns < SHORT_ROW;
    const size_t run = pieces || short_rows ? t->count : job->columns;
    size_t line = pieces ? index : t->at / job->columns;
    memset(job->verdicts + line, PQ_WITHIN, pieces ? 1 : t->count / job->columns);
    for (size_t first = 0; first < t->count; first += run, line++) {
        double sums[PQ_SUM_COUNT];
        sum_run(job, t, index, first, run, job->verdicts + line, NULL, sums, totals);
        const double allowed = allowance(job, t, first, run, sums);
        if (short_rows) {
            judge_short_rows(job, t, allowed, job->errors + line, job->verdicts + line, totals);
        } else {
            job->errors[line] = sums[PQ_SUM_D];
            judge_row(job->tolerance, sums, run, allowed, job->verdicts + line, totals);
        }
    }
    if (job->groups) sum_groups(job, t);
    const pq_values *a = job->sides[0], *b = job->sides[1];
    totals->bytes_differ = totals->bytes_differ || a->format != b->format || a->dtype != b->dtype ||
                           memcmp(bytes_at(a, t->at), bytes_at(b, t->at), bytes_of(a, t->count));
}

// ---- Counting

static void count_tile(const scan_job *job, tile *t, size_t index, int worker, pq_totals *totals) {
    uint64_t *histogram = job->histograms + ((size_t)worker << (63 - PQ_BIN_SHIFT));
    _Alignas(64) double differences[MAX_TILE];
    double sums[PQ_SUM_COUNT];
    sum_run(job, t, index, 0, t->count, NULL, differences, sums, totals);
    if (sums[PQ_MAX_D] == 0) { // increments of one counter would form a long dependency chain
        histogram[0] += t->count;
        return;
    }
    size_t i = 0;
    for (; i + 8 <= t->count; i += 8)
        EACH(k, 8) histogram[read_u64(differences + i + k) >> PQ_BIN_SHIFT]++;
    for (; i < t->count; i++) histogram[read_u64(differences + i) >> PQ_BIN_SHIFT]++;
}

// ---- The whole pass

static void run_tasks(void *context, size_t first, size_t count, int worker) {
    scan_job *job = context;
    tile t;
    for (size_t task = first; task < first + count; task++) {
        pq_totals totals = {0};
        const size_t end = job->tiles * (task + 1) / job->tasks;
        for (size_t index = job->tiles * task / job->tasks; index < end; index++) {
            load_tile(job, index, &t);
            job->tolerance ? judge_tile(job, &t, index, &totals)
                           : count_tile(job, &t, index, worker, &totals);
        }
        job->totals[task] = totals;
    }
}

static void add_totals(pq_totals *all, const pq_totals *part) {
    for (int k = 0; k < PQ_MAX_D; k++) all->sums[k] += part->sums[k];
    if (part->sums[PQ_MAX_D] > all->sums[PQ_MAX_D]) {
        all->sums[PQ_MAX_D] = part->sums[PQ_MAX_D];
        all->max_at = part->max_at;
    }
    for (int side = 0; side < 2; side++) {
        all->nans[side] += part->nans[side];
        all->infinities[side] += part->infinities[side];
    }
    all->left_out += part->left_out;
    all->max_failing = greater(all->max_failing, part->max_failing);
    all->bytes_differ |= part->bytes_differ;
}

// From the tile that holds the greatest difference, to its place in that tile.
static void locate_maximum(const scan_job *job, pq_totals *totals) {
    tile t;
    load_tile(job, totals->max_at, &t);
    size_t best = 0;
    double greatest = -1;
    for (size_t i = 0; i < t.count && greatest < totals->sums[PQ_MAX_D]; i++) {
        const bool finite = isfinite(value_at(job, &t, 0, i)) && isfinite(value_at(job, &t, 1, i));
        if (finite && difference_at(job, &t, i) > greatest) greatest = difference_at(job, &t, best = i);
    }
    totals->max_at = t.at + best;
    for (int side = 0; side < 2; side++) totals->max_values[side] = value_at(job, &t, side, best);
}

static pq_totals scan(scan_job *job, size_t rows, int threads) {
    const bool pieces = job->columns > PQ_PIECE;
    const bool wide = job->sides[0]->dtype == PQ_FLOAT64 || job->sides[1]->dtype == PQ_FLOAT64;
    job->kernels = common_kernels(job->isa);
    job->dtype = wide ? PQ_FLOAT64 : PQ_FLOAT32;
    job->segment = pieces ? job->columns : rows * job->columns;
    job->step = pieces ? PQ_PIECE : PQ_PIECE / job->columns * job->columns;
    job->segment_tiles = job->segment < job->step ? 1 : job->segment / job->step;
    job->tiles = job->segment_tiles * (pieces ? rows : 1);
    job->tasks = min_size(MAX_TASKS, divide_up(job->tiles, MIN_TASK));
    pq_parallel(run_tasks, job, job->tasks, 1, threads);
    pq_totals all = {0};
    for (size_t task = 0; task < job->tasks; task++) add_totals(&all, &job->totals[task]);
    locate_maximum(job, &all);
    return all;
}

pq_totals pq_compare(int isa, const pq_values *a, const pq_values *b, size_t rows, size_t columns,
                     const pq_tolerance *tolerance, double *errors, uint8_t *verdicts,
                     const pq_group_sums *groups, int threads) {
    scan_job job = {isa,      .sides = {a, b}, .columns = columns, .tolerance = tolerance, errors,
                    verdicts, groups};
    return scan(&job, rows, threads);
}

pq_totals pq_count_errors(int isa, const pq_values *a, const pq_values *b, size_t count, uint64_t *histograms,
                          int threads) {
    scan_job job = {isa, .sides = {a, b}, .columns = count, .histograms = histograms};
    return scan(&job, 1, threads);
}
