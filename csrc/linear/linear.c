// pq_linear: chooses a way through the product, prepares the activations, and shares out the rows.
#include "cpu.h"
#include "job.h"
#include "scalar/reference.h"

#include <stdlib.h>

enum {
    ROUND_BYTES = 4 << 20, // prepared activations at a time; each round reads the weights once
    MAX_ROUND = 1020,      // tokens; a multiple of every tile's
    PACK_CHUNK = 2048,     // columns of ggml's layout to pack at a time, if they are not expanded too
    FREE_TOKENS = 64,      // that repay expanding where unpacking is nearly free
    L2_BYTES = 1 << 20,
    LARGE_BLOCK = 1536,    // bytes
    L1_ROWS_BYTES = 16384, // of weights, which go along rows for one token after another
};

static size_t whole_lines(size_t bytes) { return divide_up(bytes, 64) * 64; }

static void prepare_tokens(void *context, size_t first, size_t count, int worker) {
    (void)worker;
    const linear_job *job = context;
    const size_t columns = job->w->columns, together = job->gapless ? count : 1;
    for (size_t t = first; t < first + count; t += together) {
        const uint8_t *source = job->source + t * columns * dtype_bytes(job->dtype);
        uint8_t *x = job->x + t * job->x_stride;
        if (keeps_float(job))
            job->table->widen(source, job->dtype, columns, (float *)x);
        else
            job->table->round(job->f, source, job->dtype, together * columns, job->static_scale,
                              job->along_rows, x);
    }
}

static void multiply_along_rows(void *context, size_t first, size_t count, int worker) {
    (void)worker;
    const linear_job *job = context;
    const size_t n = job->w->rows, columns = job->w->columns;
    const uint8_t *w = job->w->data;
    const size_t together = job->tokens == 1 ? count : divide_up(L1_ROWS_BYTES, job->row_bytes);
    for (size_t row = first; row < first + count; row += together) {
        const size_t rows = min_size(together, first + count - row);
        for (size_t t = 0; t < job->tokens; t++) {
            const uint8_t *x = job->x + t * job->x_stride;
            float *y = job->y + t * n;
            if (!keeps_float(job))
                job->kernels->matvec(w + row * job->row_bytes, rows, columns, w + n * job->row_bytes, x,
                                     job->bias + row, y + row);
            else
                for (size_t r = row; r < row + rows; r++)
                    y[r] = (float)job->kernels->dot_float(w + r * job->row_bytes, x, columns) +
                           read_f32(job->bias + r);
        }
    }
}

// Whether making panels would cost more than it saves.
static bool goes_along_rows(const linear_job *job, size_t tokens) {
    if (job->w->rows < job->lanes / 2) return true; // so few rows are never packed
    if (job->w->packed_lanes) return false;
    if (keeps_float(job)) return tokens == 1 && job->w->columns >= job->lanes * SLICE;
    // Each step along a row gathers all its scales. Short rows waste much of that, and offsets double it.
    const size_t steps = has_subs(job->f) ? 0 : has_offset(job->f) ? 2 : 1;
    return tokens <= 2 && job->w->columns >= tokens * steps * job->lanes * SLICE;
}

// Whether to unpack each chunk once for all the tokens, and not again in each tile.
static bool repays_expanding(const linear_job *job, size_t tokens) {
    const bool is_light = !has_subs(job->f) && job->f->codes.low.run > 1;
    // Only AVX-512 has the registers to unpack inside its largest tile.
    const bool is_free = is_light && !keeps_float(job) && job->lanes == 16 && pq_cpu_has_idle_pipes();
    return tokens >= (size_t)(is_free ? FREE_TOKENS : job->product->expand_from);
}

// Decides the way through, and the sizes of the scratch. Returns the tokens in a round.
static size_t plan(linear_job *job, size_t tokens) {
    const pq_layout *f = job->f;
    const size_t columns = job->w->columns, slices = divide_up(columns, job->lanes * SLICE) * job->lanes;
    job->along_rows = goes_along_rows(job, tokens);
    job->expands = repays_expanding(job, tokens);

    // An odd number of cache lines keeps a tile's tokens out of each other's cache sets.
    const size_t x_bytes =
        keeps_float(job) ? columns * sizeof(float) : slices * rounded_slice_bytes(f, job->along_rows);
    job->x_stride = whole_lines(x_bytes) | 64;
    // Rounding takes `lanes` slices at a time. Where that would waste some, the tokens go as one long row.
    job->gapless = !keeps_float(job) && !job->along_rows && columns % SLICE == 0 && columns < slices * SLICE;
    if (job->gapless) job->x_stride = columns / SLICE * rounded_slice_bytes(f, false);
    const size_t most = min_size(MAX_ROUND, divide_up(ROUND_BYTES, job->x_stride * MAX_TOKENS) * MAX_TOKENS);
    const size_t round =
        tokens <= most ? tokens : divide_up(tokens, divide_up(tokens, most) * MAX_TOKENS) * MAX_TOKENS;

    job->band = shape_for(job, MAX_TILE_PANELS, round)->panels;
    // A panel's block is not read in order. Where it is large, two streams from memory are slower than one.
    const bool from_memory = job->w->rows * job->row_bytes > L2_BYTES;
    if (tokens == 1 && from_memory && !keeps_float(job) && job->lanes * f->bytes > LARGE_BLOCK) job->band = 1;
    job->chunk = min_size(job->expands ? job->product->chunk : PACK_CHUNK, columns);
    job->packed_bytes = whole_lines(job->lanes * row_bytes(f, job->chunk) + PACK_OVERREAD);
    job->expanded_bytes =
        job->expands ? whole_lines(job->lanes * (job->chunk / span_of(f)) * record_bytes(f)) : 0;
    job->worker_bytes = job->band * (job->packed_bytes + job->expanded_bytes) + job->packed_bytes;
    return round;
}

int pq_linear(int isa, const pq_matrix *w, const void *x, pq_dtype dtype, size_t tokens,
              pq_activations activations, float static_scale, const void *bias, void *y, int threads) {
    if (!tokens || !w->rows) return 1;
    const bool as_float = activations == PQ_KEEP_FLOAT;
    const pq_kernels *table = pq_table_for(isa, w->format, as_float ? PQ_OP_LINEAR_FLOAT : PQ_OP_LINEAR);
    if (!table->lanes || !w->columns)
        return pq_reference_linear(w, x, dtype, tokens, activations, static_scale, bias, y, threads);

    const pq_format_kernels *kernels = &table->formats[w->format];
    linear_job job = {
        .f = &pq_layouts[w->format],
        .w = w,
        .table = table,
        .kernels = kernels,
        .packer = kernels_for(isa, w->format, PQ_OP_PACK),
        .product = as_float ? kernels->float_product : kernels->int8_product,
        .lanes = table->lanes,
        .row_bytes = row_bytes(&pq_layouts[w->format], w->columns),
        .activations = activations,
        .static_scale = activations == PQ_INT8_STATIC ? static_scale : 0,
        .dtype = dtype,
    };
    const size_t round = plan(&job, tokens), zeros = bias ? 0 : w->rows * sizeof(float);
    const size_t x_bytes = whole_lines(round * job.x_stride + job.lanes * rounded_slice_bytes(job.f, false));
    uint8_t *memory = malloc(x_bytes + threads * job.worker_bytes + zeros + 64);
    if (!memory) return 0;
    job.x = memory + (64 - (uintptr_t)memory % 64);
    job.scratch = job.x + x_bytes;
    job.bias = bias ? bias : memset(job.scratch + threads * job.worker_bytes, 0, zeros);

    for (size_t t = 0; t < tokens; t += round) {
        job.tokens = min_size(round, tokens - t);
        job.source = (const uint8_t *)x + t * w->columns * dtype_bytes(dtype);
        job.y = (float *)y + t * w->rows;
        const size_t unit = job.gapless ? job.lanes : 1; // so that no thread writes past its own tokens
        pq_parallel(prepare_tokens, &job, job.tokens, divide_up(1 << 17, w->columns * unit) * unit, threads);
        pq_parallel(job.along_rows ? multiply_along_rows : pq_multiply_bands, &job, w->rows,
                    job.band * job.lanes, threads);
    }
    free(memory);
    return 1;
}
