// Taking a NumPy array as it is. Asking cffi for its address would cost as much as a dot product of 4096.
#include "kernels.h"

#include <math.h>

// How PyArray_Descr and PyArrayObject start. This much is the same in the ABIs of NumPy 1 and 2.
typedef struct {
    void *header[2], *scalar_type;
    char kind, letter, byte_order, unused;
    int number;
} numpy_dtype;

typedef struct {
    void *header[2], *data;
    int ndim;
    const intptr_t *shape, *strides;
    void *base;
    const numpy_dtype *dtype;
} numpy_array;

enum { NUMPY_UINT8 = 2, NUMPY_FLOAT32 = 11, NUMPY_FLOAT64 = 12, NUMPY_FLOAT16 = 23 };

// The length of an array that is one contiguous row of this type, or else 0.
static size_t row_length(const numpy_array *array, int number, size_t item_bytes) {
    const int last = array->ndim - 1;
    if (last < 0 || array->dtype->number != number || array->dtype->byte_order == '>') return 0;
    for (int axis = 0; axis < last; axis++)
        if (array->shape[axis] != 1) return 0;
    return array->strides[last] == (intptr_t)item_bytes ? (size_t)array->shape[last] : 0;
}

NOINLINE double dot_converted(int isa, const pq_matrix *a, const uint8_t *b, pq_dtype dtype) {
    enum { PIECE = 2048 };
    _Alignas(64) float floats[PIECE];
    double sum = 0;
    for (size_t at = 0; at < a->columns; at += PIECE) {
        const uint8_t *blocks = (const uint8_t *)a->data + row_bytes(&pq_layouts[a->format], at);
        const pq_matrix piece = {blocks, 1, min_size(PIECE, a->columns - at), a->format, 0};
        pq_convert(isa, b + at * dtype_bytes(dtype), dtype, piece.columns, floats, PQ_FLOAT32, 1);
        sum += pq_dot_float(isa, &piece, floats);
    }
    return sum;
}

double pq_dot_arrays(int isa, int format, uintptr_t blocks, uintptr_t floats) {
    const numpy_array *a = (const numpy_array *)blocks, *b = (const numpy_array *)floats;
    const int number = b->dtype->number;
    if (number != NUMPY_FLOAT32 && number != NUMPY_FLOAT64 && number != NUMPY_FLOAT16) return NAN;
    const pq_dtype dtype = number == NUMPY_FLOAT32   ? PQ_FLOAT32
                           : number == NUMPY_FLOAT64 ? PQ_FLOAT64
                                                     : PQ_FLOAT16;
    const pq_layout *f = &pq_layouts[format];
    const pq_matrix row = {a->data, 1, row_length(b, number, dtype_bytes(dtype)), format, 0};
    const size_t bytes = row_length(a, NUMPY_UINT8, 1);
    if (!bytes || row.columns % f->size || bytes != row_bytes(f, row.columns)) return NAN;
    return dtype == PQ_FLOAT32 ? pq_dot_float(isa, &row, b->data) : dot_converted(isa, &row, b->data, dtype);
}
