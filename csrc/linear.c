// pq_linear: cuts a product into bands of rows, chunks of columns and tiles of tokens, for any ISA's kernels.
#include "kernels.h"
#include "scalar/reference.h"
#include "threads.h"

#include <stdlib.h>

enum {
    ROUND_BYTES = 4 << 20, // prepared activations at a time; each round reads the weights once
    MAX_ROUND = 1020,      // tokens; a multiple of every tile's
    PACK_CHUNK = 2048,     // columns of ggml's layout to pack at a time, if they are not expanded too
    MAX_TOKENS = 12,       // in a tile
    ROW_TOKENS = 2,        // the most that go along ggml's rows
    ROWS_BYTES = 16384,    // of weights, which stay in L1 for all of those tokens
};

typedef struct {
    const pq_layout *f;
    const pq_matrix *w;
    const pq_format_kernels *packer;
    const pq_format_kernels *kernels;
    const pq_product *product;
    const pq_kernels *preparer;
    size_t lanes, row_bytes, chunk;
    bool keeps_float;
    bool along_rows; // too few tokens to repay making panels
    float static_scale;
    const float *bias;

    // One round
    const uint8_t *source;
    pq_dtype dtype;
    size_t tokens, band; // a band is the panels of the best tile
    bool expands;
    uint8_t *x;
    size_t x_stride;
    float *y;

    // Each worker's scratch: a band packed, a band expanded, and a panel's rows copied
    uint8_t *scratch;
    size_t packed_bytes, expanded_bytes, worker_bytes; // the first two, of one panel
} linear_job;

static size_t whole_lines(size_t bytes) { return divide_up(bytes, 64) * 64; }

static size_t x_bytes(const linear_job *job, size_t columns) {
    return job->keeps_float ? columns * sizeof(float) : columns / span_of(job->f) * record_bytes(job->f);
}

static void prepare_tokens(void *context, size_t first, size_t count, int worker) {
    (void)worker;
    const linear_job *job = context;
    const size_t columns = job->w->columns;
    for (size_t t = first; t < first + count; t++) {
        const uint8_t *source = job->source + t * columns * dtype_bytes(job->dtype);
        uint8_t *x = job->x + t * job->x_stride;
        if (job->keeps_float)
            job->preparer->widen(source, job->dtype, columns, (float *)x);
        else
            job->preparer->round(job->f, source, job->dtype, columns, job->static_scale, job->along_rows, x);
    }
}

// The tile with the most tokens that fits what is left.
static const pq_shape *shape_for(const linear_job *job, size_t panels, size_t tokens) {
    const pq_shape *shape = job->product->shapes;
    while ((size_t)shape->tokens > tokens || panels % shape->panels || (shape->expanded && !job->expands))
        shape++;
    return shape;
}

// Packs a chunk of `rows` rows of ggml's layout, from `row` on, into `packed`.
static void pack_chunk(const linear_job *job, size_t row, size_t rows, size_t column, size_t columns,
                       uint8_t *packed, uint8_t *copy) {
    const size_t lanes = job->lanes, blocks = columns / job->f->size, bytes = blocks * job->f->bytes;
    for (size_t first = row; first < row + rows; first += lanes, packed += job->packed_bytes) {
        const size_t at = first * job->row_bytes + row_bytes(job->f, column);
        const uint8_t *data = (const uint8_t *)job->w->data + at;
        if (at + (lanes - 1) * job->row_bytes + bytes + PACK_OVERREAD <= job->w->rows * job->row_bytes) {
            job->packer->pack(data, job->row_bytes, blocks, packed);
        } else { // the matrix ends too soon to be read in place
            const size_t real = min_size(lanes, rows);
            for (size_t r = 0; r < real; r++) memcpy(copy + r * bytes, data + r * job->row_bytes, bytes);
            memset(copy + real * bytes, 0, (lanes - real) * bytes + PACK_OVERREAD);
            job->packer->pack(copy, bytes, blocks, packed);
        }
    }
}

// A panel with fewer rows than lanes works to the side.
static void run_short_tile(const pq_shape *shape, pq_tile tile, size_t rows) {
    float side[MAX_TOKENS][MAX_LANES] = {{0}}, *y = tile.y;
    const size_t y_stride = tile.y_stride;
    for (int t = 0; t < shape->tokens; t++)
        memcpy(side[t], tile.start + t * tile.start_stride, rows * sizeof(float));
    tile.start = tile.y = side[0];
    tile.start_stride = tile.y_stride = MAX_LANES;
    shape->run(&tile);
    for (int t = 0; t < shape->tokens; t++) memcpy(y + t * y_stride, side[t], rows * sizeof(float));
}

// Whether tiles read the caller's packed panels where they are, a whole row at a time.
static bool in_place(const linear_job *job) { return job->w->packed_lanes && !job->expands; }

// `rows` rows from `row` on, in panels that start `step` rows apart.
static void multiply_band(const linear_job *job, size_t row, size_t rows, size_t step, uint8_t *scratch) {

    const size_t lanes = job->lanes, panels = divide_up(rows, lanes), n = job->w->rows;
    uint8_t *expanded = scratch + job->band * job->packed_bytes,
            *copy = expanded + job->band * job->expanded_bytes;
    const bool is_packed = job->w->packed_lanes && rows >= lanes;
    const size_t chunk = in_place(job) && is_packed ? job->w->columns : job->chunk;

    for (size_t column = 0; column < job->w->columns; column += chunk) {
        const size_t columns = min_size(chunk, job->w->columns - column);
        const uint8_t *packed = scratch;
        const size_t packed_stride = is_packed ? step * job->row_bytes : job->packed_bytes;
        if (is_packed)
            packed = (const uint8_t *)job->w->data + row * job->row_bytes + lanes * row_bytes(job->f, column);
        else
            pack_chunk(job, row, rows, column, columns, scratch, copy);
        if (shape_for(job, panels, job->tokens)->expanded)
            for (size_t p = 0; p < panels; p++)
                job->product->expand(packed + p * packed_stride, columns, expanded + p * job->expanded_bytes);

        pq_tile tile = {
            job->f,        columns,       .x_stride = job->x_stride, .start_stride = column ? n : 0,
            .y_stride = n, .y_step = step};
        const uint8_t *x = job->x + x_bytes(job, column);
        // Unless they stream in place, the next band's weights come in while this one is worked on: with each
        // chunk, as large a share.
        const size_t share = rows * row_bytes(job->f, columns);
        const uint8_t *next =
            (const uint8_t *)job->w->data + (row + rows) * job->row_bytes + rows * row_bytes(job->f, column);
        size_t fetched = 0;
        for (size_t t = 0; t < job->tokens;) {
            const pq_shape *shape = shape_for(job, panels, job->tokens - t);
            tile.x = x + t * job->x_stride;
            tile.w_stride = shape->expanded ? job->expanded_bytes : packed_stride;
            for (size_t p = 0; p < panels; p += shape->panels) {
                tile.w = (shape->expanded ? expanded : packed) + p * tile.w_stride;
                tile.ahead = in_place(job) && is_packed ? tile.w + (t ? 0 : READ_AHEAD / shape->panels)
                             : fetched < share          ? next + fetched
                                                        : tile.w;
                fetched += shape->expanded ? columns / SLICE * SPAN_AHEAD : share / panels * shape->panels;
                tile.y = job->y + t * n + row + p * step;
                tile.start = column ? tile.y : job->bias + row + p * step;
                if (rows < lanes)
                    run_short_tile(shape, tile, rows);
                else
                    shape->run(&tile);
            }
            t += shape->tokens;
        }
    }
}

static void multiply_panels(void *context, size_t first, size_t count, int worker) {
    const linear_job *job = context;
    uint8_t *scratch = job->scratch + worker * job->worker_bytes;
    const size_t lanes = job->lanes, band = job->band * lanes, bands = count / band;
    // In place, a band takes its panels from far apart. Each then carries on where the last band's ended, in
    // a few long streams, which is how memory is read fastest.
    for (size_t b = 0; b < bands; b++)
        multiply_band(job, first + b * (in_place(job) ? lanes : band), band,
                      in_place(job) ? bands * lanes : lanes, scratch);
    for (size_t done = bands * band; done < count; done += lanes)
        multiply_band(job, first + done, min_size(lanes, count - done), lanes, scratch);
}

static void multiply_along_rows(void *context, size_t first, size_t count, int worker) {
    (void)worker;
    const linear_job *job = context;
    const size_t n = job->w->rows, columns = job->w->columns;
    const uint8_t *w = job->w->data;
    const size_t together = job->tokens == 1 ? count : divide_up(ROWS_BYTES, job->row_bytes);
    for (size_t row = first; row < first + count; row += together) {
        const size_t rows = min_size(together, first + count - row);
        for (size_t t = 0; t < job->tokens; t++) {
            const uint8_t *x = job->x + t * job->x_stride;
            float *y = job->y + t * n;
            if (!job->keeps_float)
                job->kernels->matvec(w + row * job->row_bytes, rows, columns, w + n * job->row_bytes, x,
                                     job->bias + row, y + row);
            else
                for (size_t r = row; r < row + rows; r++)
                    y[r] = (float)job->kernels->dot_float(w + r * job->row_bytes, x, columns) +
                           read_f32(job->bias + r);
        }
    }
}

int pq_linear(int isa, const pq_matrix *w, const void *x, pq_dtype dtype, size_t tokens,
              pq_activations activations, float static_scale, const void *bias, void *y, int threads) {
    const bool keeps_float = activations == PQ_KEEP_FLOAT;
    const pq_kernels *table = pq_table_for(isa, w->format, keeps_float ? PQ_OP_LINEAR_FLOAT : PQ_OP_LINEAR);
    if (!table->lanes || !w->columns)
        return pq_reference_linear(w, x, dtype, tokens, activations, static_scale, bias, y, threads);

    const pq_layout *f = &pq_layouts[w->format];
    // Along a row, each step gathers its scales in full. Short rows waste much of that, and twice with
    // offsets.
    const bool is_short = has_offset(f) && !has_subs(f) && w->columns < (size_t)2 * table->lanes * SLICE;
    linear_job job = {
        .f = f,
        .w = w,
        .packer = kernels_for(isa, w->format, PQ_OP_PACK),
        .kernels = &table->formats[w->format],
        .product =
            keeps_float ? table->formats[w->format].float_product : table->formats[w->format].int8_product,
        .along_rows = !w->packed_lanes && (keeps_float ? tokens == 1 : tokens <= ROW_TOKENS && !is_short),
        .preparer = table,
        .lanes = table->lanes,
        .row_bytes = row_bytes(f, w->columns),
        .keeps_float = keeps_float,
        .static_scale = activations == PQ_INT8_STATIC ? static_scale : 0,

        .dtype = dtype,
        .expands = tokens >= (size_t)(keeps_float ? 1 : table->formats[w->format].int8_product->expand_from),
    };
    // An odd number of cache lines keeps a tile's tokens out of each other's cache sets.
    const size_t slices = divide_up(w->columns, job.lanes * SLICE) * job.lanes;
    job.x_stride = whole_lines(keeps_float ? x_bytes(&job, w->columns)
                                           : slices * rounded_slice_bytes(f, job.along_rows)) |
                   64;
    const size_t most = min_size(MAX_ROUND, divide_up(ROUND_BYTES, job.x_stride * MAX_TOKENS) * MAX_TOKENS);
    const size_t round =
        tokens <= most ? tokens : divide_up(tokens, divide_up(tokens, most) * MAX_TOKENS) * MAX_TOKENS;

    job.tokens = round;
    if (!round) return 1;
    job.band = shape_for(&job, MAX_TILE_PANELS, round)->panels;
    job.chunk = min_size(job.expands ? job.product->chunk : PACK_CHUNK, w->columns);
    job.packed_bytes = whole_lines(job.lanes * row_bytes(f, job.chunk) + PACK_OVERREAD);
    job.expanded_bytes =
        job.expands ? whole_lines(job.lanes * (job.chunk / span_of(f)) * record_bytes(f)) : 0;
    job.worker_bytes = job.band * (job.packed_bytes + job.expanded_bytes) + job.packed_bytes;
    threads = (int)min_size(min_size(threads, MAX_THREADS), divide_up(w->rows, job.lanes));
    const size_t zeros = bias ? 0 : w->rows * sizeof(float);
    uint8_t *memory = malloc(round * job.x_stride + threads * job.worker_bytes + zeros + 64);
    if (!memory) return 0;
    job.x = memory + -(uintptr_t)memory % 64;
    job.scratch = job.x + round * job.x_stride;
    job.bias = bias ? bias : memset(job.scratch + threads * job.worker_bytes, 0, zeros);

    for (size_t t = 0; t < tokens; t += round) {
        job.tokens = min_size(round, tokens - t);
        job.source = (const uint8_t *)x + t * w->columns * dtype_bytes(dtype);
        job.y = (float *)y + t * w->rows;
        pq_parallel(prepare_tokens, &job, job.tokens, divide_up(1 << 17, w->columns), threads);
        pq_parallel(job.along_rows ? multiply_along_rows : multiply_panels, &job, w->rows,
                    job.band * job.lanes, threads);
    }
    free(memory);
    return 1;
}
