// One call of pq_linear, as its threads see it.
#pragma once
#include "kernels.h"
#include "threads.h"

enum { MAX_TOKENS = 12 }; // in a tile

typedef struct {
    const pq_layout *f;
    const pq_matrix *w;
    const pq_kernels *table;
    const pq_format_kernels *kernels, *packer;
    const pq_product *product;
    size_t lanes, row_bytes;
    pq_activations activations;
    float static_scale;
    const float *bias; // zeros if the caller gave none

    bool along_rows; // makes no panels
    bool gapless;    // each token's records follow on from the last one's
    bool expands;    // has tokens enough for the expanded tiles
    size_t band;     // panels that go through the tiles together
    size_t chunk;    // columns that are packed or expanded at a time

    // This round's tokens: as given, as prepared, and their results
    size_t tokens;
    const uint8_t *source;
    pq_dtype dtype;
    uint8_t *x;
    size_t x_stride;
    float *y;

    // Each worker's scratch holds a chunk of a band packed, the same expanded, and one panel's rows copied.
    uint8_t *scratch;
    size_t worker_bytes;
    size_t packed_bytes, expanded_bytes; // of one panel
} linear_job;

INLINE bool keeps_float(const linear_job *job) { return job->activations == PQ_KEEP_FLOAT; }

// The tile with the most tokens that fits what is left.
INLINE const pq_shape *shape_for(const linear_job *job, size_t panels, size_t tokens) {
    const pq_shape *shape = job->product->shapes;
    while ((size_t)shape->tokens > tokens || panels % shape->panels || (shape->expanded && !job->expands))
        shape++;
    return shape;
}

// bands.c: a run of rows times the round's tokens.
pq_piece pq_multiply_bands;
