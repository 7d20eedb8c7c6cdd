// What each kernel promises, and the table of kernels that an ISA fills.
//
// Kernels keep no state, allocate nothing, start no threads and take any alignment. Only `pack` and `matvec`
// read past their rows, and never past the matrix.
#pragma once
#include "attention/tile.h"
#include "gptq/group.h"
#include "linear/microkernel.h"

#define NO_BLOCK SIZE_MAX
enum { FLOAT_ROW = -1 }; // in place of a row's format

INLINE size_t dtype_bytes(pq_dtype dtype) { return dtype == PQ_FLOAT64 ? 8 : dtype == PQ_FLOAT32 ? 4 : 2; }

enum { PREFETCH_BYTES = 8192 }; // to have on their way from memory, over all streams

// If b is blocks, the rows have at least SHORTEST_DOT columns.
enum { SHORTEST_DOT = 128 };
typedef double pq_dot_kernel(const uint8_t *a, const uint8_t *b, size_t columns);

typedef struct {
    // Writes ggml's layout. Returns NO_BLOCK or the first bad block. Bit-identical on every ISA.
    size_t (*quantize)(const pq_rule *rule, const uint8_t *x, pq_dtype dtype, size_t rows, size_t columns,
                       uint8_t *out);
    // Bit-identical on every ISA, but for the payload of a NaN.
    void (*dequantize)(const uint8_t *data, size_t blocks, float *out);
    // One row times q8_0 blocks, blocks of its own format, or floats.
    pq_dot_kernel *dot_q8_0, *dot_self, *dot_float;
    // The same for rows that bring their sums. Where these or dot_self are NULL, pq_dot decodes that row.
    pq_dot_kernel *dot_q8_1, *dot_q8_k;
    // Kernels that only work together are set together. All are empty for scalar, which has no panels.
    pq_packer packer;
    pq_matvec matvec;
    pq_gemm int8_gemm, int8_per_32_gemm, float_gemm;
} pq_format_kernels;

typedef struct {
    // To and from float32, rounding to nearest even.
    void (*widen)(const uint8_t *x, pq_dtype dtype, size_t count, float *out);
    void (*narrow)(const float *x, size_t count, uint8_t *out, pq_dtype dtype);
    // Each pq_sum of two runs of float32 or float64. With `errors`, it writes every |a - b| there, padded to
    // a whole vector, and adds up only the products and PQ_MAX_D.
    void (*sum_pair)(const uint8_t *a, const uint8_t *b, pq_dtype dtype, size_t count, double rtol,
                     double *errors, double *totals);
    pq_gptq_kernel *gptq;
    pq_attention_kernel *attention;
    // For `pyquant bench`: multiplies and adds 512 bytes of zeros, and returns the number of products.
    double (*peak)(const uint8_t *zeros, bool floats, size_t steps);
} pq_common_kernels;

// An ISA's table starts as a copy of its fallback's, and each of its units overwrites what it improves.
typedef struct {
    int lanes;                // rows in a panel; 0 for scalar
    pq_common_kernels common; // the operations that have no format
    pq_format_kernels formats[PQ_FORMAT_COUNT];
} pq_kernels;

INLINE bool takes_q8_1(const pq_layout *f) { return has_offset(f) && f->size == SLICE; }

typedef void pq_overlay(pq_kernels *table);
pq_overlay pq_overlay_scalar;

// The table of a runnable ISA.
const pq_kernels *pq_kernels_of(int isa);

INLINE const pq_common_kernels *common_kernels(int isa) { return &pq_kernels_of(isa)->common; }
INLINE const pq_format_kernels *format_kernels(int isa, int format) {
    return &pq_kernels_of(isa)->formats[format];
}
