// Takes blocks apart for GPTQ's kernel, a few panels of rows at a time, and puts them together again.
#include "group.h"
#include "scalar/reference.h"
#include "threads.h"

#include <stdlib.h>

enum { PANELS = 4 }; // that use a group's part of the factor while it is in cache
enum { STRIP_ROWS = PANELS * GPTQ_ROWS, CACHE_LINE = 64 };

typedef struct {
    const pq_gptq_plan *plan;
    pq_gptq_kernel *kernel;
    const float *x;
    uint8_t *data;
    bool ran_out[MAX_THREADS]; // of memory
} gptq_job;

static void describe_levels(const pq_layout *f, pq_gptq_group *g, uint8_t code_of_level[256]) {
    g->codebook_size = 0;
    for (int code = top_of(f->codes); code >= 0; code--)
        code_of_level[(uint8_t)(f->codebook ? f->codebook[code] : code - f->codes.zero_point)] =
            (uint8_t)code;
    g->low = (float)-f->codes.zero_point, g->high = (float)(top_of(f->codes) - f->codes.zero_point);
    if (!f->codebook) return;
    for (int level = INT8_MIN; level <= INT8_MAX; level++)
        if (memchr(f->codebook, level, top_of(f->codes) + 1)) g->codebook[g->codebook_size++] = (float)level;
    g->low = g->codebook[0], g->high = g->codebook[g->codebook_size - 1];
}

static void describe_scales(const pq_layout *f, pq_gptq_group *g) {
    g->has_offset = has_offset(f);
    g->scales = (pq_gptq_storable){.low = -65504 * 0x1p24f, .high = 65504 * 0x1p24f, .bits = 11};
    for (int row = 0; row < GPTQ_ROWS; row++) g->scales.unit[row] = 0x1p-24f;
    if (has_sub_scales(f))
        g->scales = (pq_gptq_storable){.low = (float)-f->scales.sub.zero_point,
                                       .high = (float)(top_of(f->scales.sub) - f->scales.sub.zero_point),
                                       .bits = 24};
    g->offsets = g->scales;
}

static void read_scales(const pq_layout *f, const pq_fields *block, int group, pq_gptq_group *g, int row) {
    const float scale = has_e8m0_scale(f) ? ldexpf(1, block->scale - 128) : pq_from_half(block->scale);
    const float offset = pq_from_half(block->offset);
    g->scale[row] = scale, g->offset[row] = offset;
    if (!has_sub_scales(f)) return;
    g->scales.unit[row] = scale,
    g->scale[row] = scale * (float)(block->sub_scales[group] - f->scales.sub.zero_point);
    g->offsets.unit[row] = -offset, g->offset[row] = -offset * block->sub_offsets[group];
}

static void write_scales(const pq_layout *f, const pq_gptq_group *g, int row, pq_fields *block, int group) {
    if (!has_sub_scales(f)) {
        block->scale = pq_to_half(g->scale[row]), block->offset = pq_to_half(g->offset[row]);
        return;
    }
    block->sub_scales[group] =
        (uint8_t)(lrintf(g->scale[row] * inverse(g->scales.unit[row])) + f->scales.sub.zero_point);
    block->sub_offsets[group] = (uint8_t)lrintf(g->offset[row] * inverse(g->offsets.unit[row]));
}

// `errors` has room for the strip's panels, and `blocks` for its rows.
static void round_strip(const gptq_job *job, size_t first, size_t rows, pq_gptq_column *errors,
                        pq_fields *blocks) {
    const pq_gptq_plan *plan = job->plan;
    const pq_layout *f = &pq_layouts[plan->format];
    const size_t columns = plan->columns, row_blocks = columns / f->size;
    uint8_t *data = job->data + first * row_bytes(f, columns), code_of_level[256];
    pq_gptq_group g = {.plan = plan, .size = f->group};
    describe_levels(f, &g, code_of_level);
    describe_scales(f, &g);

    for (size_t b = 0; b < rows * row_blocks; b++)
        pq_read_block(plan->format, data + b * f->bytes, &blocks[b]);
    for (size_t top = 0; top < rows; top += GPTQ_ROWS) {
        pq_gptq_column *panel = errors + top / GPTQ_ROWS * columns;
        const float *x = job->x + (first + top) * columns;
        for (size_t j = 0; j < columns; j++)
            for (size_t row = 0; row < GPTQ_ROWS; row++)
                panel[j][row] = top + row < rows ? x[row * columns + plan->order[j]] : 0;
    }

    for (g.first = 0; g.first < columns; g.first += f->group) {
        const int *order = plan->order + g.first, group = order[0] % f->size / f->group;
        for (size_t top = 0; top < rows; top += GPTQ_ROWS) {
            const int count = (int)min_size(GPTQ_ROWS, rows - top);
            pq_fields *block = blocks + top * row_blocks + order[0] / f->size;
            g.errors = errors + top / GPTQ_ROWS * columns;
            for (int row = 0; row < count; row++) read_scales(f, block + row * row_blocks, group, &g, row);
            job->kernel(&g);
            for (int row = 0; row < count; row++, block += row_blocks) {
                for (int j = 0; j < f->group; j++)
                    block->codes[order[j] & (f->size - 1)] = code_of_level[(uint8_t)(int)g.levels[j][row]];
                if (plan->trial_count) write_scales(f, &g, row, block, group);
            }
        }
    }
    for (size_t b = 0; b < rows * row_blocks; b++)
        pq_write_block(plan->format, &blocks[b], data + b * f->bytes);
}

static void round_rows(void *context, size_t first, size_t count, int worker) {
    gptq_job *job = context;
    const size_t columns = job->plan->columns, rows = min_size(count, STRIP_ROWS);
    const size_t error_bytes = divide_up(rows, GPTQ_ROWS) * columns * sizeof(pq_gptq_column);
    const size_t blocks = rows * columns / pq_layouts[job->plan->format].size;
    uint8_t *memory = malloc(CACHE_LINE + error_bytes + blocks * sizeof(pq_fields));
    if (!memory) {
        job->ran_out[worker] = true;
        return;
    }
    uint8_t *aligned = memory + -(uintptr_t)memory % CACHE_LINE;
    for (size_t done = 0; done < count; done += rows)
        round_strip(job, first + done, min_size(rows, count - done), (pq_gptq_column *)aligned,
                    (pq_fields *)(aligned + error_bytes));
    free(memory);
}

int pq_gptq(int isa, const pq_gptq_plan *plan, const float *x, size_t rows, void *data, int threads) {

    gptq_job job = {.plan = plan, .kernel = common_kernels(isa)->gptq, .x = x, .data = data};
    pq_parallel(round_rows, &job, rows, GPTQ_ROWS, threads);
    return !memchr(job.ran_out, true, sizeof job.ran_out);
}
