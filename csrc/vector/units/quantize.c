// One ISA's quantizers.
#include "vector/unit.h"

#include "vector/quantize/quantize.h"

#define DEFINE_KERNEL(name) DEFINE_QUANTIZER(name, quantize)

PQ_PLANE_FORMATS(DEFINE_KERNEL)

void OVERLAY(quantize)(pq_kernels *table) {
    if (INT8_ONLY) return;
    PQ_PLANE_FORMATS(SET_FORMAT)
}
