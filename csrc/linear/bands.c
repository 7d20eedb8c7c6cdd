// Cuts a product into bands of panels, chunks of columns and tiles of tokens, for any ISA's kernels.
#include "job.h"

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

// A band's weights, for some of the columns.
typedef struct {
    size_t row, rows, panels;
    size_t step; // rows from one panel to the next
    size_t column, columns;
    bool streams; // packed is the caller's own, and the next band follows on from it
    const uint8_t *packed, *expanded;
    size_t packed_stride;
} chunk;

static void multiply_chunk(const linear_job *job, const chunk *c) {
    const pq_layout *f = job->f;
    const size_t n = job->w->rows;
    const uint8_t *x =
        job->x + (keeps_float(job) ? c->column * sizeof(float) : c->column / span_of(f) * record_bytes(f));
    pq_tile tile = {
        .f = f, .columns = c->columns, .x_stride = job->x_stride, .y_stride = n, .y_step = c->step};
    tile.start_stride = c->column ? n : 0;

    // While this chunk is multiplied, as much of the next band comes in from memory. Each tile fetches its
    // tokens' share, so that memory is busy throughout, and none of them waits for it.
    const size_t panel_bytes = job->lanes * row_bytes(f, c->columns);
    const uint8_t *next = c->streams ? c->packed + panel_bytes
                                     : (const uint8_t *)job->w->data + (c->row + c->rows) * job->row_bytes +
                                           c->rows * row_bytes(f, c->column);
    tile.ahead_stride = c->streams ? c->packed_stride : panel_bytes;

    for (size_t t = 0; t < job->tokens;) {
        const pq_shape *shape = shape_for(job, c->panels, job->tokens - t);
        tile.x = x + t * job->x_stride;
        tile.ahead_step = divide_up(job->lanes * f->bytes * shape->tokens, job->tokens);
        tile.w_stride = shape->expanded ? job->expanded_bytes : c->packed_stride;
        for (size_t p = 0; p < c->panels; p += shape->panels) {
            const size_t row = c->row + p * c->step;
            tile.w = (shape->expanded ? c->expanded : c->packed) + p * tile.w_stride;
            tile.y = job->y + t * n + row;
            tile.start = c->column ? tile.y : job->bias + row;
            tile.ahead = next + p * tile.ahead_stride + panel_bytes * t / job->tokens;
            // A lone tile fetches just ahead of itself, counting from the end of the block that it is in.
            if (c->streams && (size_t)shape->tokens == job->tokens)
                tile.ahead =
                    tile.w + min_size(READ_AHEAD / shape->panels + job->lanes * f->bytes, READ_AHEAD);
            if (c->rows < job->lanes)
                run_short_tile(shape, tile, c->rows);
            else
                shape->run(&tile);
        }
        t += shape->tokens;
    }
}

static void multiply_band(const linear_job *job, size_t row, size_t rows, size_t step, uint8_t *scratch) {
    uint8_t *expanded = scratch + job->band * job->packed_bytes;
    uint8_t *copy = expanded + job->band * job->expanded_bytes;
    const bool is_packed = job->w->packed_lanes && rows >= job->lanes;
    chunk c = {row,
               rows,
               divide_up(rows, job->lanes),
               step,
               .streams = is_packed && in_place(job),
               .expanded = expanded};
    for (; c.column < job->w->columns; c.column += c.columns) {
        c.columns = c.streams ? job->w->columns : min_size(job->chunk, job->w->columns - c.column);
        if (is_packed) {
            c.packed = (const uint8_t *)job->w->data + row * job->row_bytes +
                       job->lanes * row_bytes(job->f, c.column);
            c.packed_stride = step * job->row_bytes;
        } else {
            pack_chunk(job, row, rows, c.column, c.columns, scratch, copy);
            c.packed = scratch;
            c.packed_stride = job->packed_bytes;
        }
        if (shape_for(job, c.panels, job->tokens)->expanded)
            for (size_t p = 0; p < c.panels; p++)
                job->product->expand(c.packed + p * c.packed_stride, c.columns,
                                     expanded + p * job->expanded_bytes);
        multiply_chunk(job, &c);
    }
}

void pq_multiply_bands(void *context, size_t first, size_t count, int worker) {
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
