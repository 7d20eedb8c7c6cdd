// Rounds a group once for each of many scales, feeding errors forward, and keeps the cheapest outcome.
// Which scale suits a group depends on how its weights fall between the levels, and feedback moves them, so
// only a real trial can tell. The trials are the inner loop, which compilers vectorise.
#include "scalar/reference.h"
#include "threads.h"

enum { SIDE = 8, TRIALS = SIDE * SIDE, MAX_GROUP = 64, MAX_LEVELS = 16 };

typedef struct {
    int format;
    const pq_feedback *step;
    uint8_t *data;
    size_t row_bytes;
    float low, high;          // the outermost levels
    float ladder[MAX_LEVELS]; // uneven levels, in rising order
} feedback_job;

typedef struct {
    float scale[TRIALS], offset[TRIALS];
    int stored_scale[TRIALS], stored_offset[TRIALS]; // float16 bits, or sub-scales
} trials;

// The nearest number that the block can store: a float16, or a multiple of `unit` where it has sub-scales.
static float storable(const pq_layout *f, float wanted, float unit, int *stored) {
    if (!has_subs(f)) return pq_from_half((uint16_t)(*stored = pq_to_half(clamp(wanted, -65504, 65504))));
    const float multiple = nearest(wanted * inverse(unit), -f->subs.zero, top_of(f->subs) - f->subs.zero);
    *stored = (int)multiple + f->subs.zero;
    return unit * multiple;
}

// Trial 0 keeps the block's own scale and offset. The others let the extremes fall at, inside or beyond the
// outermost levels.
static void propose(const feedback_job *job, const pq_fields *block, const float *goals, float own_scale,
                    float own_offset, int count, trials *t) {
    const pq_layout *f = &pq_layouts[job->format];
    const float scale_unit = pq_from_half(block->scale), offset_unit = -pq_from_half(block->offset);
    const float extreme = extreme_of(f->group, goals), span = job->high - job->low;
    float min, max;
    range_of(f->group, goals, &min, &max);
    if (has_subs(f) && min > 0) min = 0; // sub-offsets only go down
    t->scale[0] = own_scale, t->offset[0] = own_offset;
    for (int k = 1; k < count; k++) {
        float scale, offset = 0;
        if (has_offset(f)) {
            const float below = -0.6f + 0.2f * (float)(k % SIDE);
            const float above = -0.6f + 0.2f * (float)(k / SIDE);
            scale = (max - min) / (span + below + above);
            offset = min + scale * below;
        } else {
            const float beyond = (4 * (float)k / TRIALS - 2) * span / (float)top_of(f->codes);
            scale = extreme / (k % 2 ? job->low - beyond : job->high + beyond);
        }
        t->scale[k] = storable(f, scale, scale_unit, &t->stored_scale[k]);
        t->offset[k] = has_offset(f) ? storable(f, offset, offset_unit, &t->stored_offset[k]) : 0;
    }
}

INLINE void nearest_levels(const feedback_job *job, int count, const float *steps, float *levels) {
    if (pq_layouts[job->format].levels) {
        for (int k = 0; k < count; k++) levels[k] = job->low;
        for (int rung = 1; rung < MAX_LEVELS; rung++) {
            const float under = job->ladder[rung - 1], over = job->ladder[rung];
            for (int k = 0; k < count; k++) levels[k] += steps[k] > 0.5f * (under + over) ? over - under : 0;
        }
        return;
    }
    const float low = job->low, high = job->high, whole = 0x1.8p23f; // a sum with this has no fraction
    for (int k = 0; k < count; k++) {
        const float level = steps[k] + whole - whole, raised = level > low ? level : low;
        levels[k] = raised < high ? raised : high;
    }
}

// Fills levels[column][trial], and returns the cheapest trial.
INLINE int run_trials(const feedback_job *job, const float *weights, const float *goals, const trials *t,
                      int count, float levels[][TRIALS]) {
    const int n = pq_layouts[job->format].group;
    float errors[MAX_GROUP][TRIALS], per_scale[TRIALS], cost[TRIALS] = {0};
    for (int k = 0; k < count; k++) per_scale[k] = inverse(t->scale[k]);
    for (int j = 0; j < n; j++) {
        float moved[TRIALS], steps[TRIALS];
        for (int k = 0; k < count; k++) moved[k] = goals[j] - t->offset[k];
        for (int i = 0; i < j; i++)
            for (int k = 0; k < count; k++) moved[k] += job->step->carry[i * n + j] * errors[i][k];
        for (int k = 0; k < count; k++) steps[k] = moved[k] * per_scale[k];
        nearest_levels(job, count, steps, levels[j]);
        for (int k = 0; k < count; k++) {
            const float value = levels[j][k] * t->scale[k], miss = moved[k] - value;
            errors[j][k] = weights[j] - t->offset[k] - value;
            cost[k] += job->step->costs[j] * miss * miss;
        }
    }
    int best = 0;
    for (int k = 1; k < count; k++)
        if (cost[k] < cost[best]) best = k;
    return best;
}

static uint8_t code_of(const pq_layout *f, int level) {
    if (!f->levels) return (uint8_t)(level + f->codes.zero);
    uint8_t code = 0;
    while (f->levels[code] != level) code++;
    return code;
}

static void round_rows(void *context, size_t first, size_t count, int worker) {
    (void)worker;
    const feedback_job *job = context;
    const pq_feedback *step = job->step;
    const pq_layout *f = &pq_layouts[job->format];
    const int n = f->group, g = (int)(step->group % groups_of(f));
    const bool search = step->search && f->rule != BY_EXPONENT; // powers of two are too far apart to gain
    for (size_t row = first; row < first + count; row++) {
        uint8_t *bytes = job->data + row * job->row_bytes + step->group / groups_of(f) * f->bytes;
        const float *goals = step->goals + row * n;
        float *weights = step->weights + row * n;
        pq_fields block;
        float scales[MAX_GROUPS], offsets[MAX_GROUPS], levels[MAX_GROUP][TRIALS];
        trials t;
        pq_split_blocks(job->format, bytes, 1, block.codes, scales, offsets);
        pq_read_block(job->format, bytes, &block);
        propose(job, &block, goals, scales[g], offsets[g], search ? TRIALS : 1, &t);
        const int best = search ? run_trials(job, weights, goals, &t, TRIALS, levels)
                                : run_trials(job, weights, goals, &t, 1, levels);

        for (int j = 0; j < n; j++) {
            block.codes[g * n + step->places[j]] = code_of(f, (int)levels[j][best]);
            weights[j] -= levels[j][best] * t.scale[best] + t.offset[best];
        }
        if (best && has_subs(f)) {
            block.sub_scales[g] = (uint8_t)t.stored_scale[best];
            if (has_offset(f)) block.sub_offsets[g] = (uint8_t)t.stored_offset[best];
        } else if (best) {
            block.scale = (uint16_t)t.stored_scale[best];
            if (has_offset(f)) block.offset = (uint16_t)t.stored_offset[best];
        }
        pq_write_block(job->format, &block, bytes);
    }
}

void pq_round_group(int format, const pq_feedback *step, void *data, size_t rows, size_t columns,
                    int threads) {
    const pq_layout *f = &pq_layouts[format];
    feedback_job job = {format,
                        step,
                        data,
                        row_bytes(f, columns),
                        .low = (float)-f->codes.zero,
                        .high = (float)(top_of(f->codes) - f->codes.zero)};
    if (f->levels) {
        for (int i = 0; i < MAX_LEVELS; i++) {
            int at = i;
            for (; at && job.ladder[at - 1] > f->levels[i]; at--) job.ladder[at] = job.ladder[at - 1];
            job.ladder[at] = f->levels[i];
        }
        job.low = job.ladder[0], job.high = job.ladder[MAX_LEVELS - 1];
    }
    pq_parallel(round_rows, &job, rows, 8, threads);
}
