// One ISA's quantizers.
#include "vector/unit.h"

#include "vector/quantize/quantize.h"

#define DEFINE_KERNELS(name)                                                                                 \
    NOINLINE size_t KERNEL(quantize, name)(const pq_rule *rule, const uint8_t *x, pq_dtype dtype,            \
                                           size_t rows, size_t columns, uint8_t *out) {                      \
        return quantize(LAYOUT(name), rule, x, dtype, rows, columns, out);                                   \
    }                                                                                                        \
    INLINE void set_##name(pq_format_kernels *kernels) { kernels->quantize = KERNEL(quantize, name); }

PQ_PLANE_FORMATS(DEFINE_KERNELS)

void OVERLAY(quantize)(pq_kernels *table) {
    if (INT8_ONLY) return;
    PQ_PLANE_FORMATS(SET_FORMAT)
}
