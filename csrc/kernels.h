// What a kernel promises, and the table that each ISA exports.
//
// Kernels keep no state, allocate nothing, start no threads and take any alignment. Only `pack` and `matvec`
// read past their rows, and never past the matrix.
#pragma once
#include "formats.h"
#include "pyquant.h"

#define NO_BLOCK SIZE_MAX

INLINE size_t dtype_bytes(pq_dtype dtype) { return dtype == PQ_FLOAT64 ? 8 : dtype == PQ_FLOAT32 ? 4 : 2; }

enum { READ_AHEAD = 8192 }; // bytes to have on their way from memory, over all streams

// ---- Matrix products
//
// A panel is `lanes` rows, turned so that one vector holds the same 4-byte word of every row. In a block
// whose size is not a multiple of 4, the scale is loose: a unit of 1 or 2 bytes. Either way, the unit at byte
// b of every row is at byte b * lanes of the panel.

INLINE int loose_bytes(const pq_layout *f) { return f->bytes % 4; }
INLINE int words_of(const pq_layout *f) { return f->bytes / 4; }
INLINE int words_at(const pq_layout *f) { return f->scale_at == 0 ? loose_bytes(f) : 0; }

enum { MAX_LANES = 16, PACK_OVERREAD = 16 };

// Activations are rounded a slice at a time, and kept as one record per span of weights that share a scale:
//     | int8 codes [span] | float32 scale | extra [4] |
// For weights with an offset, `extra` is the float32 sum of the rounded activations. For the others it is the
// int32 that a sum starts from, which cancels what the ISA adds to their codes.
enum { SLICE = 32 };
INLINE int span_of(const pq_layout *f) { return f->group < SLICE ? f->group : SLICE; }
INLINE int record_bytes(const pq_layout *f) { return span_of(f) + 8; }
INLINE int rounded_slice_bytes(const pq_layout *f, bool for_matvec) {
    return for_matvec ? SLICE + 12 : SLICE / span_of(f) * record_bytes(f);
}

// y[t][row] = start[t][row] + the product over `columns`, for the panels and tokens of the tile's shape.
// Every shape adds in the same order, so the bits do not depend on how the work was cut up.
typedef struct {
    const pq_layout *f;
    size_t columns;
    const uint8_t *w;     // panels, packed or expanded
    const uint8_t *x;     // records, or floats
    const uint8_t *ahead; // weights that will be wanted soon: prefetched as the tile goes, and never read
    const float *start;
    float *y;
    size_t w_stride, x_stride;       // bytes to the next panel, and to the next token
    size_t start_stride, y_stride;   // floats to the next token
    size_t ahead_stride, ahead_step; // bytes to the next panel, and to go on by for each block
    size_t y_step;                   // floats to the next panel, in start too
} pq_tile;

typedef struct {
    int panels, tokens;
    bool expanded; // reads what `expand` wrote, and not the packed panels
    void (*run)(const pq_tile *tile);
} pq_shape;

enum { MAX_SHAPES = 10, MAX_TILE_PANELS = 4 };

typedef struct {
    // Unpacks one panel once, for many tokens, into at most record_bytes per row and span.
    void (*expand)(const uint8_t *panel, size_t columns, uint8_t *out);
    int chunk;                   // columns to expand at a time; a multiple of MAX_BLOCK
    int expand_from;             // the fewest tokens that repay `expand`
    pq_shape shapes[MAX_SHAPES]; // most tokens first; the last is 1 panel by 1 token
} pq_product;

// ---- The table. A NULL kernel is inherited from the ISA's fallback.

typedef double pq_dot_kernel(const uint8_t *a, const uint8_t *b, size_t columns);

typedef struct {
    // Writes ggml's layout. Returns NO_BLOCK or the first bad block. Bit-identical on every ISA.
    size_t (*quantize)(const pq_rule *rule, const uint8_t *x, pq_dtype dtype, size_t rows, size_t columns,
                       uint8_t *out);
    // Bit-identical on every ISA, but for the payload of a NaN.
    void (*dequantize)(const uint8_t *data, size_t blocks, float *out);
    // One row times q8_0 blocks, blocks of its own format, or floats.
    pq_dot_kernel *dot_q8_0, *dot_self, *dot_float;
    // Turns `blocks` blocks of `lanes` rows into a panel, and back. Reads up to PACK_OVERREAD past a row.
    void (*pack)(const uint8_t *rows, size_t stride, size_t blocks, uint8_t *panel);
    void (*unpack)(const uint8_t *panel, size_t blocks, uint8_t *rows, size_t stride);
    // y[row] = bias[row] + row times one token, straight from ggml's layout. Reads on as far as `end`.
    void (*matvec)(const uint8_t *w, size_t rows, size_t columns, const uint8_t *end, const uint8_t *x,
                   const float *bias, float *y);
    const pq_product *int8_product, *float_product;
} pq_format_kernels;

typedef struct pq_kernels {
    const struct pq_kernels *fallback;
    int lanes; // 0 for scalar, which has no panels
    void (*widen)(const uint8_t *x, pq_dtype dtype, size_t count, float *out);
    void (*narrow)(const float *x, size_t count, uint8_t *out, pq_dtype dtype);
    // Each pq_sum of two runs of float32 or float64. With `errors`, it writes every |a - b| there, padded to
    // a whole vector, and adds up only the products and PQ_MAX_D.
    void (*sum_pair)(const uint8_t *a, const uint8_t *b, pq_dtype dtype, size_t count, double rtol,
                     double *errors, double *totals);
    // One token's activations for weights of format `f`: records for tiles, or what matvec reads. `out` is on
    // a cache line, with room for a multiple of `lanes` slices. A static_scale of 0 means a scale per slice.
    void (*round)(const pq_layout *f, const uint8_t *x, pq_dtype dtype, size_t columns, float static_scale,
                  bool for_matvec, uint8_t *out);
    // For `pyquant bench`: multiplies and adds 512 bytes of zeros, and returns the number of products.
    double (*peak)(const uint8_t *zeros, bool floats, size_t steps);
    pq_format_kernels formats[PQ_FORMAT_COUNT];
} pq_kernels;

extern const pq_kernels pq_kernels_scalar;

// The table that holds the kernel for `op`: the ISA's own, or the first of its fallbacks to have one.
const pq_kernels *pq_table_for(int isa, int format, pq_op op);

INLINE const pq_format_kernels *kernels_for(int isa, int format, pq_op op) {
    return &pq_table_for(isa, format, op)->formats[format];
}
