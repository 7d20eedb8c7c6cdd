// The dot product of one row: finding the kernel.
#include "kernels.h"

#include <math.h>

// A float32 sum of very many terms drifts, so long rows go in pieces that are added in float64.
// `g` is b's format, or NULL for floats.
static double dot_in_pieces(pq_dot_kernel *dot, const pq_matrix *a, const pq_layout *g, const uint8_t *b) {
    enum { PIECE = 65536 };
    if (a->columns <= PIECE) return dot(a->data, b, a->columns);
    double sum = 0;
    for (size_t at = 0; at < a->columns; at += PIECE)
        sum += dot((const uint8_t *)a->data + row_bytes(&pq_layouts[a->format], at),
                   b + (g ? row_bytes(g, at) : at * sizeof(float)), min_size(PIECE, a->columns - at));
    return sum;
}

double pq_dot(int isa, const pq_matrix *a, const pq_matrix *b) {
    if (a->rows != 1 || b->rows != 1 || a->columns != b->columns) return NAN;
    if (b->format != PQ_q8_0 && b->format != a->format) return NAN;
    pq_dot_kernel *dot = b->format == PQ_q8_0 ? format_kernels(isa, a->format)->dot_q8_0
                                              : format_kernels(isa, a->format)->dot_self;
    return dot_in_pieces(dot, a, &pq_layouts[b->format], b->data);
}

double pq_dot_float(int isa, const pq_matrix *a, const void *b) {
    if (a->rows != 1) return NAN;
    return dot_in_pieces(format_kernels(isa, a->format)->dot_float, a, NULL, b);
}

double pq_dot_converted(int isa, const pq_matrix *a, const void *b, pq_dtype dtype) {
    enum { PIECE = 2048 };
    _Alignas(64) float floats[PIECE];
    double sum = 0;
    for (size_t at = 0; at < a->columns; at += PIECE) {
        const uint8_t *blocks = (const uint8_t *)a->data + row_bytes(&pq_layouts[a->format], at);
        const pq_matrix piece = {blocks, a->rows, min_size(PIECE, a->columns - at), a->format, 0};
        pq_convert(isa, (const uint8_t *)b + at * dtype_bytes(dtype), dtype, piece.columns, floats,
                   PQ_FLOAT32, 1);
        sum += pq_dot_float(isa, &piece, floats);
    }
    return sum;
}
