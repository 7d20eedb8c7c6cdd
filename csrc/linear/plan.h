// A matrix product is made in three steps: plan it (plan.c), quantize the activations and run it (linear.c).
//
// The work is cut as in a GEMM. An M-block of tokens is quantized at a time. Threads share out the rows, in
// N-blocks of one to four panels. Each N-block goes through its columns a K-block at a time, and each K-block
// through the tokens a tile at a time (gemm.c).
#pragma once
#include "kernels.h"

enum {
    CACHE_LINE = 64,
    PACK_K_BLOCK = 2048, // columns of ggml's layout to pack at a time, if they are not unpacked to int8 too
};

// What holds for all the matrices and tokens of one call.
typedef struct {
    const pq_layout *f;
    const pq_common_kernels *common;
    const pq_format_kernels *kernels;
    const pq_gemm *gemm;
    size_t lanes, columns, row_bytes;
    bool is_packed;  // the weights are panels already
    bool along_rows; // no panels are made: it goes along each row, as a dot does

    pq_activation_input input;
    size_t x_stride; // bytes from one quantized token to the next
    bool is_gapless; // each token's records follow on from the last one's

    size_t int8_k_block; // columns that are unpacked to int8 at a time

    // A worker's scratch: an N-block of packed panels, the same as int8 panels, and one panel's rows.
    size_t packed_panel_bytes, int8_panel_bytes, max_n_block;
} pq_plan;

// One matrix times some tokens.
typedef struct {
    const uint8_t *w;
    size_t rows;
    const float *bias; // or NULL
    const pq_token *tokens;
    size_t token_count;

    // Set by pq_plan_task
    bool uses_int8_panels;
    const pq_microkernel *microkernels;
    size_t n_block; // panels
} pq_task;

// `w` stands for all the matrices, and none is multiplied by more than `tokens` at once. Returns false if
// the ISA has no kernels for them.
bool pq_plan_product(pq_plan *plan, int isa, const pq_matrix *w, size_t tokens, pq_activations activations);
void pq_plan_task(const pq_plan *plan, pq_task *task);

// The tokens in an M-block, if each has `inputs` rows of activations and these may take `limit` bytes.
size_t pq_plan_m_block(const pq_plan *plan, size_t tokens, size_t inputs, size_t limit);

INLINE size_t scratch_bytes(const pq_plan *plan) {
    return plan->max_n_block * (plan->packed_panel_bytes + plan->int8_panel_bytes) + plan->packed_panel_bytes;
}

// The microkernel for the next tile, when `tokens` are left. The tiles are kept about equal: with up to 6
// tokens to a tile, 8 go as 4 and 4. One that is too large repeats its last token.
INLINE const pq_microkernel *next_microkernel(const pq_microkernel *list, size_t panels, size_t tokens) {
    const size_t most = list->tokens;
    const size_t wanted = tokens <= most      ? tokens
                          : tokens > 3 * most ? most
                                              : divide_up(tokens, divide_up(tokens, most));
    const pq_microkernel *best = list;
    for (list++; (size_t)list->tokens >= wanted; list++) {
        const bool fits = (size_t)list->panels <= panels;
        if (fits && (list->tokens < best->tokens || (size_t)best->panels > panels)) best = list;
    }
    return best;
}

// gemm.c: `count` of a task's rows from `first` on, which is a multiple of an N-block.
void pq_multiply_panels(const pq_plan *plan, const pq_task *task, size_t first, size_t count,
                        uint8_t *scratch);
