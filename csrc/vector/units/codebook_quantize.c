// One ISA's quantizers for the grid and direct formats. They share one loop, which reads the format at run
// time.
#include "vector/unit.h"

#include "codebooks/vector/quantize.h"

#define DEFINE_KERNEL(name) DEFINE_QUANTIZER(name, quantize_in_lanes)

PQ_GRID_FORMATS(DEFINE_KERNEL)
PQ_DIRECT_FORMATS(DEFINE_KERNEL)

void OVERLAY(codebook_quantize)(pq_kernels *table) {
    if (INT8_ONLY) return;
    PQ_GRID_FORMATS(SET_FORMAT)
    PQ_DIRECT_FORMATS(SET_FORMAT)
}
