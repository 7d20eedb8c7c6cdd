// Shares out the quantizing of activations, and then the rows of the weights, among threads.
#include "product.h"
#include "threads.h"

#include <stdlib.h>

enum {
    INPUT_GRAIN = 1 << 17, // activations that are worth a thread
    L1_ROWS_BYTES = 16384, // of weights, which go along rows for one token after another
};

bool pq_allocate_product(pq_product *product, size_t inputs, size_t tokens, size_t tasks) {
    const pq_plan *plan = &product->plan;
    const size_t overrun = plan->is_gapless ? plan->lanes * slice_bytes(plan->input.format) : 0;
    const size_t x_bytes = round_up(inputs * plan->x_stride + overrun, CACHE_LINE);
    const size_t all_scratch = product->threads * scratch_bytes(plan);
    product->memory =
        malloc(CACHE_LINE + x_bytes + all_scratch + tokens * sizeof(pq_token) + tasks * sizeof(pq_task));
    if (!product->memory) return false;
    product->x = (uint8_t *)product->memory + -(uintptr_t)product->memory % CACHE_LINE;
    product->scratch = product->x + x_bytes;
    product->tokens = (pq_token *)(product->scratch + all_scratch);
    product->tasks = (pq_task *)(product->tokens + tokens);
    return true;
}

typedef struct {
    const pq_product *product;
    const uint8_t *source;
} quantize_job;

static void quantize_piece(void *context, size_t first, size_t count, int worker) {
    (void)worker;
    const quantize_job *job = context;
    const pq_product *product = job->product;
    const pq_plan *plan = &product->plan;
    const size_t together = plan->is_gapless ? count : 1;
    for (size_t t = first; t < first + count; t += together) {
        const uint8_t *source = job->source + t * plan->columns * dtype_bytes(product->dtype);
        uint8_t *x = product->x + t * plan->x_stride;
        if (plan->input.quantize)
            plan->input.quantize(&plan->input.format, source, product->dtype, together * plan->columns,
                                 product->static_scale, x);
        else
            plan->common->widen(source, product->dtype, plan->columns, (float *)x);
    }
}

void pq_quantize_inputs(const pq_product *product, const void *source, size_t first, size_t count) {
    const pq_plan *plan = &product->plan;
    quantize_job job = {product,
                        (const uint8_t *)source + first * plan->columns * dtype_bytes(product->dtype)};
    const size_t unit = plan->is_gapless ? plan->lanes : 1; // so that no thread writes past its own tokens
    pq_parallel(quantize_piece, &job, count, round_up(divide_up(INPUT_GRAIN, plan->columns), unit),
                product->threads);
}

static void multiply_along_rows(const pq_plan *plan, const pq_task *task, size_t first, size_t count) {
    const uint8_t *end = task->w + task->rows * plan->row_bytes;
    const size_t together = task->token_count == 1 ? count : divide_up(L1_ROWS_BYTES, plan->row_bytes);
    for (size_t row = first; row < first + count; row += together) {
        const size_t rows = min_size(together, first + count - row);
        const uint8_t *w = task->w + row * plan->row_bytes;
        const float *bias = task->bias ? task->bias + row : NULL;
        for (const pq_token *token = task->tokens; token < task->tokens + task->token_count; token++) {
            if (plan->input.quantize) {
                plan->kernels->matvec.run(w, rows, plan->columns, end, token->x, bias, token->y + row);
                continue;
            }
            for (size_t r = 0; r < rows; r++) {
                const double sum = plan->kernels->dot_float(w + r * plan->row_bytes, token->x, plan->columns);
                write_f32(token->y + row + r, (float)sum + (bias ? read_f32(bias + r) : 0));
            }
        }
    }
}

// The tasks' rows are numbered through, with each task's count rounded up to the grain.
typedef struct {
    const pq_product *product;
    size_t grain;
} multiply_job;

static void multiply_piece(void *context, size_t first, size_t count, int worker) {
    const multiply_job *job = context;
    const pq_plan *plan = &job->product->plan;
    uint8_t *scratch = job->product->scratch + worker * scratch_bytes(plan);
    for (const pq_task *task = job->product->tasks; count; task++) {
        const size_t numbers = round_up(task->rows, job->grain);
        if (first >= numbers) {
            first -= numbers;
            continue;
        }
        const size_t rows = min_size(count, task->rows - first);
        if (plan->along_rows)
            multiply_along_rows(plan, task, first, rows);
        else
            pq_multiply_panels(plan, task, first, rows, scratch);
        count -= min_size(count, numbers - first);
        first = 0;
    }
}

void pq_run_tasks(const pq_product *product, size_t count) {
    multiply_job job = {product, 1};
    for (pq_task *task = product->tasks; task < product->tasks + count; task++) {
        pq_plan_task(&product->plan, task);
        job.grain = max_size(job.grain, task->n_block * product->plan.lanes);
    }
    size_t total = 0;
    for (size_t i = 0; i < count; i++) total += round_up(product->tasks[i].rows, job.grain);
    pq_parallel(multiply_piece, &job, total, job.grain, product->threads);
}
