// One ISA's quantizers for the grid and direct formats. They share one loop, which reads the format at run
// time.
#include "vector/unit.h"

#include "codebooks/vector/quantize.h"

#define DEFINE_KERNEL(name)                                                                                  \
    NOINLINE size_t KERNEL(quantize, name)(const pq_rule *rule, const uint8_t *x, pq_dtype dtype,            \
                                           size_t rows, size_t columns, uint8_t *out) {                      \
        return quantize_in_lanes(LAYOUT(name), rule, x, dtype, rows, columns, out);                          \
    }                                                                                                        \
    INLINE void set_##name(pq_format_kernels *kernels) { kernels->quantize = KERNEL(quantize, name); }

PQ_GRID_FORMATS(DEFINE_KERNEL)
PQ_DIRECT_FORMATS(DEFINE_KERNEL)

void OVERLAY(codebook_quantize)(pq_kernels *table) {
    if (INT8_ONLY) return;
    PQ_GRID_FORMATS(SET_FORMAT)
    PQ_DIRECT_FORMATS(SET_FORMAT)
}
