// The dot product of one row: finding the kernel.
#include "kernels.h"

#include <math.h>

enum {
    LONGEST_DOT = 65536, // columns; a float32 sum of more terms drifts
    DECODED_PIECE = 2048,
};

// The two that follow are rare, and are kept apart so that the usual call goes straight to its kernel.
// `g` is b's format, or NULL for floats.
NOINLINE double long_dot(pq_dot_kernel *dot, const pq_matrix *a, const pq_layout *g, const uint8_t *b) {
    double sum = 0;
    for (size_t at = 0, count; at < a->columns; at += count) {
        count = a->columns - at > LONGEST_DOT + SHORTEST_DOT ? LONGEST_DOT : a->columns - at;
        sum += dot((const uint8_t *)a->data + row_bytes(&pq_layouts[a->format], at),
                   b + (g ? row_bytes(g, at) : at * sizeof(float)), count);
    }
    return sum;
}

// Zero bytes are blocks of zeros in every format that has blocks this short.
NOINLINE double short_dot(pq_dot_kernel *dot, const pq_matrix *a, const pq_matrix *b) {
    if (!a->columns) return 0;
    uint8_t padded[2][SHORTEST_DOT / SLICE * Q8_1_BYTES] = {{0}};
    memcpy(padded[0], a->data, row_bytes(&pq_layouts[a->format], a->columns));
    memcpy(padded[1], b->data, row_bytes(&pq_layouts[b->format], b->columns));
    return dot(padded[0], padded[1], SHORTEST_DOT);
}

// Turns b into float32 a piece at a time. `b_format` is its format, or FLOAT_ROW for floats of `dtype`.
NOINLINE double decoded_dot(int isa, const pq_matrix *a, const uint8_t *b, int b_format, pq_dtype dtype) {
    _Alignas(64) float floats[DECODED_PIECE];
    double sum = 0;
    for (size_t at = 0; at < a->columns; at += DECODED_PIECE) {
        const size_t count = min_size(DECODED_PIECE, a->columns - at);
        if (b_format == FLOAT_ROW) {
            common_kernels(isa)->widen(b + at * dtype_bytes(dtype), dtype, count, floats);
        } else {
            const pq_layout *g = &pq_layouts[b_format];
            format_kernels(isa, b_format)->dequantize(b + row_bytes(g, at), count / g->size, floats);
        }
        const uint8_t *blocks = (const uint8_t *)a->data + row_bytes(&pq_layouts[a->format], at);
        sum += format_kernels(isa, a->format)->dot_float(blocks, (const uint8_t *)floats, count);
    }
    return sum;
}

double pq_dot(int isa, const pq_matrix *a, const pq_matrix *b) {
    if (a->rows != 1 || b->rows != 1 || a->columns != b->columns) return NAN;
    const pq_format_kernels *kernels = format_kernels(isa, a->format);
    pq_dot_kernel *dot;
    if (b->format == PQ_q8_0)
        dot = kernels->dot_q8_0;
    else if (is_activation_format(b->format))
        dot = b->format == PQ_q8_k ? kernels->dot_q8_k : kernels->dot_q8_1;
    else if (b->format == a->format)
        dot = kernels->dot_self;
    else
        return NAN;
    if (!dot) return decoded_dot(isa, a, b->data, b->format, PQ_FLOAT32);
    if (a->columns < SHORTEST_DOT) return short_dot(dot, a, b);
    if (a->columns > LONGEST_DOT) return long_dot(dot, a, &pq_layouts[b->format], b->data);
    return dot(a->data, b->data, a->columns);
}

double pq_dot_float(int isa, const pq_matrix *a, const void *b) {
    if (a->rows != 1) return NAN;
    pq_dot_kernel *dot = format_kernels(isa, a->format)->dot_float;
    return a->columns > LONGEST_DOT ? long_dot(dot, a, NULL, b) : dot(a->data, b, a->columns);
}

double pq_dot_converted(int isa, const pq_matrix *a, const void *b, pq_dtype dtype) {
    return a->rows == 1 ? decoded_dot(isa, a, b, FLOAT_ROW, dtype) : NAN;
}
