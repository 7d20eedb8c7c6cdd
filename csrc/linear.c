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
};

typedef struct {
    const pq_layout *f;
    const pq_matrix *w;
    const pq_format_kernels *packer;
    const pq_product *product;
    const pq_kernels *preparer;
    size_t lanes, row_bytes, chunk;
    bool keeps_float;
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
            job->preparer->round(job->f, source, job->dtype, columns, job->static_scale, x);
    }
}

// The tile with the most tokens that fits what is left.
static const pq_shape *shape_for(const linear_job *job, size_t panels, size_t tokens) {
    const pq_shape *shape = job->product->shapes;
    while ((size_t)shape->tokens > tokens || panels % shape->panels || (shape->expanded && !job->expands))
        shape++;
    return shape;
}

// `rows` rows from `row` on, and `columns` columns from `column` on, as packed panels.
static pq_panels panels_of(const linear_job *job, size_t row, size_t rows, size_t column, size_t columns,
                           uint8_t *packed, uint8_t *copy) {
    const pq_layout *f = job->f;
    const size_t lanes = job->lanes, blocks = columns / f->size, bytes = blocks * f->bytes;
    const size_t block_words = lanes * 4 * words_of(f);
    const uint8_t *data = (const uint8_t *)job->w->data + row * job->row_bytes;
    if (job->w->packed_lanes && rows >= lanes) {
        const size_t first = column / f->size, all = job->w->columns / f->size;
        return (pq_panels){data + first * block_words,
                           data + all * block_words + first * lanes * loose_bytes(f), lanes * job->row_bytes};
    }
    const size_t skip = row_bytes(f, column), left = (job->w->rows - row) * job->row_bytes;
    for (size_t p = 0; p * lanes < rows; p++) {
        const size_t at = p * lanes * job->row_bytes + skip;
        const uint8_t *next = data + (divide_up(rows, lanes) + p) * lanes * job->row_bytes + skip * lanes;
        uint8_t *panel = packed + p * job->packed_bytes;
        if (at + (lanes - 1) * job->row_bytes + bytes + PACK_OVERREAD <= left) {
            job->packer->pack(data + at, job->row_bytes, blocks, panel, next);
        } else { // the matrix ends too soon to be read in place
            const size_t real = min_size(lanes, rows);
            for (size_t r = 0; r < real; r++) memcpy(copy + r * bytes, data + at + r * job->row_bytes, bytes);
            memset(copy + real * bytes, 0, (lanes - real) * bytes + PACK_OVERREAD);
            job->packer->pack(copy, bytes, blocks, panel, copy);
        }
    }
    return (pq_panels){packed, packed + blocks * block_words, job->packed_bytes};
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

static void multiply_band(const linear_job *job, size_t row, size_t rows, uint8_t *scratch) {
    static const float zeros[MAX_TILE_PANELS * MAX_LANES];
    const size_t lanes = job->lanes, panels = divide_up(rows, lanes), n = job->w->rows;
    uint8_t *expanded = scratch + job->band * job->packed_bytes,
            *copy = expanded + job->band * job->expanded_bytes;
    const bool in_place = job->w->packed_lanes && rows >= lanes && !job->expands;
    const size_t chunk = in_place ? job->w->columns : job->chunk;

    for (size_t column = 0; column < job->w->columns; column += chunk) {
        const size_t columns = min_size(chunk, job->w->columns - column);
        const pq_panels packed = panels_of(job, row, rows, column, columns, scratch, copy);
        if (shape_for(job, panels, job->tokens)->expanded)
            for (size_t p = 0; p < panels; p++)
                job->product->expand(packed.words + p * packed.stride, packed.scales + p * packed.stride,
                                     columns, expanded + p * job->expanded_bytes);

        const uint8_t *x = job->x + x_bytes(job, column);
        for (size_t t = 0; t < job->tokens;) {
            const pq_shape *shape = shape_for(job, panels, job->tokens - t);
            const pq_panels w =
                shape->expanded ? (pq_panels){expanded, expanded, job->expanded_bytes} : packed;
            for (size_t p = 0; p < panels; p += shape->panels) {
                float *y = job->y + t * n + row + p * lanes;
                const float *start = column ? y : job->bias ? job->bias + row + p * lanes : zeros;
                const pq_tile tile = {job->f,
                                      {w.words + p * w.stride, w.scales + p * w.stride, w.stride},
                                      columns,
                                      x + t * job->x_stride,
                                      start,
                                      y,
                                      job->x_stride,
                                      column ? n : 0,
                                      n};
                if (rows < lanes)
                    run_short_tile(shape, tile, rows);
                else
                    shape->run(&tile);
            }
            t += shape->tokens;
        }
    }
}

static void multiply_rows(void *context, size_t first, size_t count, int worker) {
    const linear_job *job = context;
    while (count) {
        // Whole bands, then single panels, then what is left of one.
        const size_t band = job->band * job->lanes, rows = count >= band ? band : min_size(count, job->lanes);
        multiply_band(job, first, rows, job->scratch + worker * job->worker_bytes);
        first += rows;
        count -= rows;
    }
}

static size_t band_for(const linear_job *job) {
    // One token on ggml's layout waits on packing, which goes best with few rows in flight.
    if (job->tokens == 1 && !job->w->packed_lanes && !job->keeps_float) return 1;
    return shape_for(job, MAX_TILE_PANELS, job->tokens)->panels;
}

int pq_linear(int isa, const pq_matrix *w, const void *x, pq_dtype dtype, size_t tokens,
              pq_activations activations, float static_scale, const void *bias, void *y, int threads) {
    const bool keeps_float = activations == PQ_KEEP_FLOAT;
    const pq_kernels *table = pq_table_for(isa, w->format, keeps_float ? PQ_OP_LINEAR_FLOAT : PQ_OP_LINEAR);
    if (!table->lanes || !w->columns)
        return pq_reference_linear(w, x, dtype, tokens, activations, static_scale, bias, y, threads);

    const pq_layout *f = &pq_layouts[w->format];
    linear_job job = {
        .f = f,
        .w = w,
        .packer = kernels_for(isa, w->format, PQ_OP_PACK),
        .product =
            keeps_float ? table->formats[w->format].float_product : table->formats[w->format].int8_product,
        .preparer = table,
        .lanes = table->lanes,
        .row_bytes = row_bytes(f, w->columns),
        .keeps_float = keeps_float,
        .static_scale = activations == PQ_INT8_STATIC ? static_scale : 0,
        .bias = bias,
        .dtype = dtype,
        .expands = tokens >= (size_t)(keeps_float ? 1 : table->formats[w->format].int8_product->expand_from),
    };
    // An odd number of cache lines keeps a tile's tokens out of each other's cache sets.
    job.x_stride = whole_lines(x_bytes(&job, divide_up(w->columns, SLICE) * SLICE)) | 64;
    const size_t most = min_size(MAX_ROUND, divide_up(ROUND_BYTES, job.x_stride * MAX_TOKENS) * MAX_TOKENS);
    const size_t round =
        tokens <= most ? tokens : divide_up(tokens, divide_up(tokens, most) * MAX_TOKENS) * MAX_TOKENS;

    job.tokens = round;
    if (!round) return 1;
    job.band = band_for(&job);
    job.chunk = min_size(job.expands ? job.product->chunk : PACK_CHUNK, w->columns);
    job.packed_bytes = whole_lines(job.lanes * row_bytes(f, job.chunk) + PACK_OVERREAD);
    job.expanded_bytes =
        job.expands ? whole_lines(job.lanes * (job.chunk / span_of(f)) * record_bytes(f)) : 0;
    job.worker_bytes = job.band * (job.packed_bytes + job.expanded_bytes) + job.packed_bytes;
    threads = (int)min_size(min_size(threads, MAX_THREADS), divide_up(w->rows, job.lanes));
    uint8_t *memory = malloc(round * job.x_stride + threads * job.worker_bytes + 64);
    if (!memory) return 0;
    job.x = memory + -(uintptr_t)memory % 64;
    job.scratch = job.x + round * job.x_stride;

    for (size_t t = 0; t < tokens; t += round) {
        job.tokens = min_size(round, tokens - t);
        job.source = (const uint8_t *)x + t * w->columns * dtype_bytes(dtype);
        job.y = (float *)y + t * w->rows;
        pq_parallel(prepare_tokens, &job, job.tokens, divide_up(1 << 17, w->columns), threads);
        pq_parallel(multiply_rows, &job, w->rows, job.band * job.lanes, threads);
    }
    free(memory);
    return 1;
}
