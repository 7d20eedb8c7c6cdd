// Runs GPTQ's kernel along the rows of a matrix, a few panels of them at a time.
#include "fields.h"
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

// `errors` has room for the strip's panels, and `blocks` for its rows.
static void round_strip(const gptq_job *job, size_t first, size_t rows, pq_gptq_column *errors,
                        open_block *blocks) {
    const pq_gptq_plan *plan = job->plan;
    const pq_layout *f = &pq_layouts[plan->format];
    const size_t columns = plan->columns, row_blocks = columns / f->size;
    uint8_t *data = job->data + first * row_bytes(f, columns), code_of_level[256];
    pq_gptq_group g = {.plan = plan, .size = f->group};
    describe_format(f, &g, code_of_level);

    for (size_t b = 0; b < rows * row_blocks; b++) take_apart(plan->format, data + b * f->bytes, &blocks[b]);
    for (size_t top = 0; top < rows; top += GPTQ_ROWS) {
        pq_gptq_column *panel = errors + top / GPTQ_ROWS * columns;
        const float *x = job->x + (first + top) * columns;
        for (size_t j = 0; j < columns; j++)
            for (size_t row = 0; row < GPTQ_ROWS; row++)
                panel[j][row] = top + row < rows ? x[row * columns + plan->order[j]] : 0;
    }

    for (g.first = 0; g.first < columns; g.first += f->group) {
        const int column = plan->order[g.first], group = column % f->size / f->group;
        for (size_t top = 0; top < rows; top += GPTQ_ROWS) {
            const int count = (int)min_size(GPTQ_ROWS, rows - top);
            open_block *block = blocks + top * row_blocks + column / f->size;
            g.errors = errors + top / GPTQ_ROWS * columns;
            for (int row = 0; row < count; row++) read_group(f, block + row * row_blocks, group, &g, row);
            job->kernel(&g);
            for (int row = 0; row < count; row++)
                write_group(f, &g, row, code_of_level, block + row * row_blocks, group);
        }
    }
    for (size_t b = 0; b < rows * row_blocks; b++)
        put_together(plan->format, &blocks[b], data + b * f->bytes);
}

static void round_rows(void *context, size_t first, size_t count, int worker) {
    gptq_job *job = context;
    const size_t columns = job->plan->columns, rows = min_size(count, STRIP_ROWS);
    const size_t error_bytes = divide_up(rows, GPTQ_ROWS) * columns * sizeof(pq_gptq_column);
    const size_t blocks = rows * columns / pq_layouts[job->plan->format].size;
    uint8_t *memory = malloc(CACHE_LINE + error_bytes + blocks * sizeof(open_block));
    if (!memory) {
        job->ran_out[worker] = true;
        return;
    }
    uint8_t *aligned = memory + -(uintptr_t)memory % CACHE_LINE;
    for (size_t done = 0; done < count; done += rows)
        round_strip(job, first + done, min_size(rows, count - done), (pq_gptq_column *)aligned,
                    (open_block *)(aligned + error_bytes));
    free(memory);
}

int pq_gptq(int isa, const pq_gptq_plan *plan, const float *x, size_t rows, void *data, int threads) {
    gptq_job job = {.plan = plan, .kernel = common_kernels(isa)->gptq, .x = x, .data = data};
    pq_parallel(round_rows, &job, rows, GPTQ_ROWS, threads);
    return !memchr(job.ran_out, true, sizeof job.ran_out);
}
