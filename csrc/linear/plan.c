// Chooses the kernels for a product, and the sizes of its blocks.
#include "plan.h"

#include <stdio.h>

enum {
    MAX_M_BLOCK = 1020, // tokens; a multiple of every tile's

    CACHED_BYTES = 1 << 19, // a larger matrix probably comes from memory
    LARGE_BLOCK = 1536,     // bytes of a panel
};

// Whether making panels would cost more than it saves.
static bool goes_along_rows(const pq_plan *plan, size_t rows, size_t tokens, bool keeps_float) {
    if (!plan->kernels->matvec.run) return false; // such a format's dots go by panels themselves
    const int block = plan->kernels->matvec.input.format.block; // 0 if it takes either
    if (!keeps_float && block && block != plan->gemm->input.format.block) return false;
    if (rows < plan->lanes / 2) return true; // so few rows are never packed
    if (plan->is_packed) return false;
    if (keeps_float) return tokens == 1 && plan->columns >= plan->lanes * SLICE;
    // Each step along a row gathers all its scales. Short rows waste much of that, and offsets double it.
    const size_t steps = has_sub_scales(plan->f) ? 0 : has_offset(plan->f) ? 2 : 1;
    return tokens <= 2 && plan->columns >= tokens * steps * plan->lanes * SLICE;
}

static void plan_activations(pq_plan *plan) {
    const size_t columns = plan->columns, slices = round_up(columns, plan->lanes * SLICE) / SLICE;
    const bool is_int8 = plan->input.quantize;
    const size_t per_slice = is_int8 ? slice_bytes(plan->input.format) : SLICE * (int)sizeof(float);
    // The quantizer takes `lanes` slices at a time. Where that would waste some, tokens go as one long row.
    plan->is_gapless = is_int8 && !plan->along_rows && columns % SLICE == 0 && columns < slices * SLICE;
    // Otherwise an odd number of cache lines keeps a tile's tokens out of each other's cache sets.
    plan->x_stride = plan->is_gapless ? columns / SLICE * per_slice
                                      : round_up(slices * per_slice, CACHE_LINE) | CACHE_LINE;
}

static void plan_scratch(pq_plan *plan, size_t tokens) {
    const pq_gemm *gemm = plan->gemm;
    const size_t k_blocks = max_size(1, (plan->columns + gemm->k_block / 2) / gemm->k_block);
    const size_t int8_blocks = divide_up(plan->columns, k_blocks * MAX_BLOCK);
    plan->int8_k_block = int8_blocks * MAX_BLOCK;
    const size_t longest = min_size(plan->columns, max_size(plan->int8_k_block, PACK_K_BLOCK));
    plan->max_n_block = plan->along_rows ? 1 : MAX_TILE_PANELS;
    plan->packed_panel_bytes =
        round_up(plan->lanes * row_bytes(plan->f, longest) + PACK_OVERREAD, CACHE_LINE);
    plan->int8_panel_bytes =
        tokens >= (size_t)gemm->int8_panel_from ? int8_blocks * gemm->int8_panel_bytes : 0;
}

bool pq_plan_product(pq_plan *plan, int isa, const pq_matrix *w, size_t tokens, pq_activations activations) {
    const pq_kernels *table = pq_kernels_of(isa);
    const bool keeps_float = activations == PQ_KEEP_FLOAT;
    plan->f = &pq_layouts[w->format];
    plan->common = &table->common;
    plan->kernels = &table->formats[w->format];
    plan->gemm = keeps_float                     ? &plan->kernels->float_gemm
                 : activations == PQ_INT8_PER_32 ? &plan->kernels->int8_per_32_gemm
                                                 : &plan->kernels->int8_gemm;
    if (!plan->gemm->int8_panel_microkernels || !w->columns) return false;
    plan->lanes = table->lanes;
    plan->columns = w->columns;
    plan->row_bytes = row_bytes(plan->f, w->columns);
    plan->is_packed = w->packed_lanes;
    plan->along_rows = goes_along_rows(plan, w->rows, tokens, keeps_float);
    plan->input = plan->along_rows && !keeps_float ? plan->kernels->matvec.input : plan->gemm->input;
    plan->input.format.block = plan->gemm->input.format.block;
    plan_activations(plan);
    plan_scratch(plan, tokens);
    return true;
}

void pq_plan_task(const pq_plan *plan, pq_task *task) {
    const pq_gemm *gemm = plan->gemm;
    task->uses_int8_panels = task->token_count >= (size_t)gemm->int8_panel_from;
    task->microkernels = task->uses_int8_panels ? gemm->int8_panel_microkernels : gemm->packed_microkernels;
    // A panel's block is not read in order. Where it is large, two streams from memory are slower than one.
    const bool is_one_stream = task->token_count == 1 && !task->uses_int8_panels &&
                               task->rows * plan->row_bytes > CACHED_BYTES &&
                               plan->lanes * plan->f->bytes > LARGE_BLOCK;
    task->n_block =
        next_microkernel(task->microkernels, is_one_stream ? 1 : MAX_TILE_PANELS, task->token_count)->panels;
}

size_t pq_plan_m_block(const pq_plan *plan, size_t tokens, size_t inputs, size_t limit) {
    if (tokens <= MAX_TILE_TOKENS) return tokens;
    const size_t most =
        min_size(MAX_M_BLOCK, round_up(divide_up(limit, plan->x_stride * inputs), MAX_TILE_TOKENS));
    return tokens <= most ? tokens : round_up(divide_up(tokens, divide_up(tokens, most)), MAX_TILE_TOKENS);
}

void pq_linear_microkernels(int isa, const pq_matrix *w, size_t tokens, pq_activations activations,
                            char *names, size_t size) {
    pq_plan plan;
    if (!tokens || !pq_plan_product(&plan, isa, w, tokens, activations)) {
        snprintf(names, size, "pq_reference_linear");
        return;
    }
    if (plan.along_rows) {
        snprintf(names, size, "%s", plan.input.quantize ? plan.kernels->matvec.name : "dot_float");
        return;
    }
    pq_task task = {.rows = w->rows, .token_count = tokens};
    pq_plan_task(&plan, &task);
    const pq_microkernel *last = NULL;
    for (size_t done = 0, used = 0; done < tokens && used < size; done += last->tokens) {
        const pq_microkernel *next = next_microkernel(task.microkernels, task.n_block, tokens - done);
        if (next != last) used += snprintf(names + used, size - used, last ? " %s" : "%s", next->name);
        last = next;
    }
}
