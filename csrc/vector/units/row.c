// One ISA's kernels that work along a row: dequantize, the dots and matvec.
#include "vector/unit.h"

#include "vector/row/matvec.h"

#define DEFINE_KERNELS(name)                                                                                 \
    NOINLINE void KERNEL(dequantize, name)(const uint8_t *data, size_t blocks, float *out) {                 \
        decode_row(LAYOUT(name), data, blocks * LAYOUT(name)->size, (sink){.stores = true, .out = out});     \
    }                                                                                                        \
    NOINLINE double KERNEL(dot_float, name)(const uint8_t *a, const uint8_t *b, size_t columns) {            \
        return decode_row(LAYOUT(name), a, columns, (sink){.x = b});                                         \
    }                                                                                                        \
    NOINLINE double KERNEL(dot_decoded, name)(const uint8_t *a, const uint8_t *b, size_t columns) {          \
        return dot_decoded(LAYOUT(name), a, b, columns, KERNEL(dequantize, name), KERNEL(dot_float, name));  \
    }                                                                                                        \
    NOINLINE double KERNEL(dot, name)(const uint8_t *a, const uint8_t *b, size_t columns) {                  \
        return dot_int8(LAYOUT(name), LAYOUT(q8_0), a, b, columns);                                          \
    }                                                                                                        \
    NOINLINE double KERNEL(dot_self, name)(const uint8_t *a, const uint8_t *b, size_t columns) {             \
        return dot_int8(LAYOUT(name), LAYOUT(name), a, b, columns);                                          \
    }                                                                                                        \
    NOINLINE void KERNEL(matvec, name)(const uint8_t *w, size_t rows, size_t columns, const uint8_t *end,    \
                                       const uint8_t *x, const float *bias, float *y) {                      \
        matvec(LAYOUT(name), w, rows, columns, end, x, bias, y);                                             \
    }                                                                                                        \
    INLINE void set_##name(pq_format_kernels *kernels) {                                                     \
        kernels->dot_q8_0 = KERNEL(dot, name);                                                               \
        if (suits_int8(LAYOUT(name)))                                                                        \
            kernels->dot_self = PQ_##name == PQ_q8_0 ? KERNEL(dot, name) : KERNEL(dot_self, name);           \
        kernels->matvec = (pq_matvec){{quantize_activations, matvec_activations(LAYOUT(name))},              \
                                      KERNEL(matvec, name),                                                  \
                                      QUOTE(KERNEL(matvec, name))};                                          \
        if (INT8_ONLY) return;                                                                               \
        kernels->dequantize = KERNEL(dequantize, name);                                                      \
        kernels->dot_float = KERNEL(dot_float, name);                                                        \
        if (!suits_int8(LAYOUT(name))) kernels->dot_self = KERNEL(dot_decoded, name);                        \
    }

PQ_PLANE_FORMATS(DEFINE_KERNELS)

void OVERLAY(row)(pq_kernels *table) { PQ_PLANE_FORMATS(SET_FORMAT) }
