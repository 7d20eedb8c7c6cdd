// Runs a task's rows through the microkernels: N-blocks, then K-blocks, then tiles of tokens.
#include "plan.h"

// The weights of one N-block and one K-block.
typedef struct {
    const pq_plan *plan;
    const pq_task *task;
    size_t row, rows, panels;
    size_t row_step; // from one panel to the next
    size_t column, columns;
    bool is_in_place; // microkernels read the caller's own packed panels, a whole row at a time
    const uint8_t *w; // what the microkernels read
    size_t w_stride;
} weight_block;

// Packs the block from ggml's layout. `copy` has room for one panel's rows.
static void pack_block(const weight_block *b, uint8_t *packed, uint8_t *copy) {
    const pq_plan *plan = b->plan;
    const size_t lanes = plan->lanes, blocks = b->columns / plan->f->size, bytes = blocks * plan->f->bytes;
    for (size_t row = b->row; row < b->row + b->rows; row += lanes, packed += plan->packed_panel_bytes) {
        const size_t at = row * plan->row_bytes + row_bytes(plan->f, b->column);
        const uint8_t *data = b->task->w + at;
        if (at + (lanes - 1) * plan->row_bytes + bytes + PACK_OVERREAD <= b->task->rows * plan->row_bytes) {
            plan->kernels->packer.pack(data, plan->row_bytes, blocks, packed);
        } else { // The matrix ends too soon to be read in place.
            const size_t real = min_size(lanes, b->rows);
            for (size_t r = 0; r < real; r++) memcpy(copy + r * bytes, data + r * plan->row_bytes, bytes);
            memset(copy + real * bytes, 0, (lanes - real) * bytes + PACK_OVERREAD);
            plan->kernels->packer.pack(copy, bytes, blocks, packed);
        }
    }
}

// Runs a tile whose panel has fewer rows than lanes, with its results in scratch.
static void run_short_tile(const pq_microkernel *microkernel, pq_tile tile, size_t rows) {
    float y[MAX_TILE_TOKENS][MAX_LANES] = {{0}};
    pq_token in_scratch[MAX_TILE_TOKENS];
    const pq_token *tokens = tile.tokens;
    const size_t row = tile.row;
    for (int t = 0; t < microkernel->tokens; t++) {
        const float *start = tile.accumulates ? tokens[t].y : tile.bias;
        if (start) memcpy(y[t], start + row, rows * sizeof(float));
        in_scratch[t] = (pq_token){tokens[t].x, y[t]};
    }
    tile.tokens = in_scratch, tile.row = 0, tile.bias = NULL, tile.accumulates = true;
    microkernel->run(&tile);
    for (int t = 0; t < microkernel->tokens; t++) memcpy(tokens[t].y + row, y[t], rows * sizeof(float));
}

static size_t x_offset_of(const pq_plan *plan, size_t column) {
    if (!plan->input.quantize) return column * sizeof(float);
    return column ? column / SLICE * slice_bytes(plan->input.format) : 0;
}

static void multiply_block(const weight_block *b) {
    const pq_plan *plan = b->plan;
    const pq_task *task = b->task;
    const size_t count = task->token_count, block_bytes = plan->lanes * plan->f->bytes;
    pq_tile tile = {.f = plan->f,
                    .zero_point = plan->gemm->zero_point,
                    .columns = b->columns,
                    .x_offset = x_offset_of(plan, b->column),
                    .accumulates = b->column,
                    .bias = task->bias};

    // While this block is multiplied, as much of the next N-block comes in from memory. Each tile prefetches
    // its tokens' share, so that memory is busy throughout, and none of them waits for it.
    const size_t panel_bytes = plan->lanes * row_bytes(plan->f, b->columns);
    const uint8_t *next = b->is_in_place ? b->w + panel_bytes
                                         : task->w + (b->row + b->rows) * plan->row_bytes +
                                               b->rows * row_bytes(plan->f, b->column);
    tile.ahead_stride = b->is_in_place ? b->w_stride : panel_bytes;
    const size_t bytes_per_token = panel_bytes / count, step_per_token = divide_up(block_bytes << 8, count);

    for (size_t t = 0; t < count;) {
        const pq_microkernel *microkernel = next_microkernel(task->microkernels, task->n_block, count - t);
        const size_t tokens = min_size(microkernel->tokens, count - t);
        pq_token repeated[MAX_TILE_TOKENS];
        tile.tokens = task->tokens + t;
        if (tokens < (size_t)microkernel->tokens) {
            for (int i = 0; i < microkernel->tokens; i++) repeated[i] = tile.tokens[min_size(i, tokens - 1)];
            tile.tokens = repeated;
        }
        tile.ahead_step = divide_up(step_per_token * tokens, 1 << 8);
        // With too few panels for the microkernel, each is given in all of its places.
        const bool repeats_panel = b->panels % microkernel->panels;
        tile.w_stride = repeats_panel ? 0 : b->w_stride;
        tile.row_step = repeats_panel ? 0 : b->row_step;
        for (size_t p = 0; p < b->panels; p += repeats_panel ? 1 : microkernel->panels) {
            tile.row = b->row + p * b->row_step;
            tile.w = b->w + p * b->w_stride;
            tile.ahead = next + p * tile.ahead_stride + bytes_per_token * t;
            // A lone tile prefetches just ahead of itself, counting from the end of the block that it is in.
            if (b->is_in_place && tokens == count)
                tile.ahead =
                    tile.w + min_size(PREFETCH_BYTES / microkernel->panels + block_bytes, PREFETCH_BYTES);
            if (b->rows < plan->lanes)
                run_short_tile(microkernel, tile, b->rows);
            else
                microkernel->run(&tile);
        }
        t += tokens;
    }
}

static void multiply_n_block(const pq_plan *plan, const pq_task *task, size_t row, size_t rows,
                             size_t row_step, uint8_t *scratch) {
    uint8_t *int8_panels = scratch + plan->max_n_block * plan->packed_panel_bytes;
    uint8_t *copy = int8_panels + plan->max_n_block * plan->int8_panel_bytes;
    const bool is_packed = plan->is_packed && rows >= plan->lanes; // the last few rows never are
    const size_t k_block = task->uses_int8_panels ? plan->int8_k_block : PACK_K_BLOCK;
    weight_block b = {plan,
                      task,
                      row,
                      rows,
                      divide_up(rows, plan->lanes),
                      row_step,
                      .is_in_place = is_packed && !task->uses_int8_panels};
    for (; b.column < plan->columns; b.column += b.columns) {
        b.columns = b.is_in_place ? plan->columns : min_size(k_block, plan->columns - b.column);
        if (is_packed) {
            b.w = task->w + row * plan->row_bytes + plan->lanes * row_bytes(plan->f, b.column);
            b.w_stride = row_step * plan->row_bytes;
        } else {
            pack_block(&b, scratch, copy);
            b.w = scratch, b.w_stride = plan->packed_panel_bytes;
        }
        if (task->uses_int8_panels) {
            for (size_t p = 0; p < b.panels; p++)
                plan->gemm->unpack_to_int8(b.w + p * b.w_stride, b.columns,
                                           int8_panels + p * plan->int8_panel_bytes);
            b.w = int8_panels, b.w_stride = plan->int8_panel_bytes;
        }
        multiply_block(&b);
    }
}

void pq_multiply_panels(const pq_plan *plan, const pq_task *task, size_t first, size_t count,
                        uint8_t *scratch) {
    const size_t lanes = plan->lanes, rows = task->n_block * lanes, n_blocks = count / rows;
    // In place, an N-block takes its panels from far apart. Each then carries on where the last N-block's
    // ended, in a few long streams, which is how memory is read fastest.
    const bool is_in_place = plan->is_packed && !task->uses_int8_panels;
    for (size_t b = 0; b < n_blocks; b++)
        multiply_n_block(plan, task, first + b * (is_in_place ? lanes : rows), rows,
                         is_in_place ? n_blocks * lanes : lanes, scratch);
    for (size_t done = n_blocks * rows; done < count; done += lanes)
        multiply_n_block(plan, task, first + done, min_size(lanes, count - done), lanes, scratch);
}
