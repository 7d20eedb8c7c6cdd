// A packed matrix is whole panels (see linear/microkernel.h), then the rows left over, in ggml's layout.
#include "kernels.h"
#include "threads.h"

typedef struct {
    const pq_layout *f;
    const pq_packer *packer;
    const uint8_t *in;
    uint8_t *out;
    size_t blocks, row_bytes, panel_bytes, all_bytes;
    int lanes;
} packing_job;

// Packs a panel near the end of the matrix, where there may be nothing to read past, by way of a copy.
static void pack_last_panel(const packing_job *job, const uint8_t *rows, uint8_t *panel) {
    const size_t bytes = job->f->bytes;
    uint8_t copy[MAX_LANES * MAX_BLOCK_BYTES + PACK_OVERREAD] = {0};
    for (size_t b = 0; b < job->blocks; b++) {
        for (int r = 0; r < job->lanes; r++)
            memcpy(copy + r * bytes, rows + r * job->row_bytes + b * bytes, bytes);
        job->packer->pack(copy, bytes, 1, panel + b * job->lanes * bytes);
    }
}

static void pack_panels(void *context, size_t first, size_t count, int worker) {
    (void)worker;
    const packing_job *job = context;
    for (size_t at = first * job->panel_bytes; count--; at += job->panel_bytes) {
        if (at + job->panel_bytes + PACK_OVERREAD > job->all_bytes)
            pack_last_panel(job, job->in + at, job->out + at);
        else
            job->packer->pack(job->in + at, job->row_bytes, job->blocks, job->out + at);
    }
}

static void unpack_panels(void *context, size_t first, size_t count, int worker) {
    (void)worker;
    const packing_job *job = context;
    for (size_t at = first * job->panel_bytes; count--; at += job->panel_bytes)
        job->packer->unpack(job->in + at, job->blocks, job->out + at, job->row_bytes);
}

static void reorder(pq_piece *piece, int isa, const pq_matrix *w, void *out, int threads) {
    const pq_layout *f = &pq_layouts[w->format];
    const pq_packer *packer = &format_kernels(isa, w->format)->packer;
    const int lanes = packer->pack ? pq_pack_lanes(isa) : 0;
    const size_t row = row_bytes(f, w->columns), panels = lanes ? w->rows / lanes : 0;
    if (row == 0 || w->rows == 0) return;
    packing_job job = {f, packer, w->data, out, w->columns / f->size, row, row * lanes, row * w->rows, lanes};
    pq_parallel(piece, &job, panels, 1, threads);
    const size_t done = panels * job.panel_bytes;
    memcpy(job.out + done, job.in + done, job.all_bytes - done);
}

void pq_pack(int isa, const pq_matrix *w, void *out, int threads) {
    reorder(pack_panels, isa, w, out, threads);
}

void pq_unpack(int isa, const pq_matrix *w, void *out, int threads) {
    reorder(unpack_panels, isa, w, out, threads);
}
