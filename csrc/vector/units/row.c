// One ISA's kernels that work along a row: dequantize, the dots and matvec.
#include "vector/unit.h"

#include "vector/row/activation_blocks.h"
#include "vector/row/decode.h"
#include "vector/row/dot.h"
#include "vector/row/matvec.h"
#include "vector/row/superblock_dot.h"

#define DEFINE_KERNELS(name)                                                                                 \
    NOINLINE void KERNEL(dequantize, name)(const uint8_t *data, size_t blocks, float *out) {                 \
        decode_row(LAYOUT(name), data, blocks * LAYOUT(name)->size, (sink){.stores = true, .out = out});     \
    }                                                                                                        \
    NOINLINE double KERNEL(dot_float, name)(const uint8_t *a, const uint8_t *b, size_t columns) {            \
        return decode_row(LAYOUT(name), a, columns, (sink){.x = b});                                         \
    }                                                                                                        \
    NOINLINE double KERNEL(dot, name)(const uint8_t *a, const uint8_t *b, size_t columns) {                  \
        return dot_blocks(LAYOUT(name), LAYOUT(q8_0), a, b, columns);                                        \
    }                                                                                                        \
    NOINLINE double KERNEL(dot_self, name)(const uint8_t *a, const uint8_t *b, size_t columns) {             \
        return dot_blocks(LAYOUT(name), LAYOUT(name), a, b, columns);                                        \
    }                                                                                                        \
    NOINLINE double KERNEL(dot_q8_1, name)(const uint8_t *a, const uint8_t *b, size_t columns) {             \
        return dot_blocks(LAYOUT(name), LAYOUT(q8_1), a, b, columns);                                        \
    }                                                                                                        \
    NOINLINE double KERNEL(dot_q8_k, name)(const uint8_t *a, const uint8_t *b, size_t columns) {             \
        return dot_q8_k(LAYOUT(name), a, b, columns, false);                                                 \
    }                                                                                                        \
    NOINLINE void KERNEL(matvec, name)(const uint8_t *w, size_t rows, size_t columns, const uint8_t *end,    \
                                       const uint8_t *x, const float *bias, float *y) {                      \
        matvec(LAYOUT(name), w, rows, columns, end, x, bias, y);                                             \
    }                                                                                                        \
    INLINE void set_##name(pq_format_kernels *kernels) {                                                     \
        kernels->dot_q8_0 = KERNEL(dot, name);                                                               \
        if (takes_q8_1(LAYOUT(name))) kernels->dot_q8_1 = KERNEL(dot_q8_1, name);                            \
        if (has_sub_scales(LAYOUT(name))) kernels->dot_q8_k = KERNEL(dot_q8_k, name);                        \
        if (suits_int8(LAYOUT(name)))                                                                        \
            kernels->dot_self = PQ_##name == PQ_q8_0 ? KERNEL(dot, name) : KERNEL(dot_self, name);           \
        kernels->matvec =                                                                                    \
            (pq_matvec){matvec_input(LAYOUT(name)), KERNEL(matvec, name), QUOTE(KERNEL(matvec, name))};      \
        if (INT8_ONLY) return;                                                                               \
        kernels->dequantize = KERNEL(dequantize, name);                                                      \
        kernels->dot_float = KERNEL(dot_float, name);                                                        \
        if (!suits_int8(LAYOUT(name))) kernels->dot_self = NULL;                                             \
    }

#define DEFINE_ACTIVATION_KERNELS(name)                                                                      \
    NOINLINE size_t KERNEL(quantize, name)(const pq_rule *rule, const uint8_t *x, pq_dtype dtype,            \
                                           size_t rows, size_t columns, uint8_t *out) {                      \
        (void)rule;                                                                                          \
        return quantize_activation_blocks(LAYOUT(name), x, dtype, rows * columns / LAYOUT(name)->size, out); \
    }                                                                                                        \
    NOINLINE void KERNEL(dequantize, name)(const uint8_t *data, size_t blocks, float *out) {                 \
        dequantize_activation_blocks(LAYOUT(name), data, blocks, out);                                       \
    }                                                                                                        \
    INLINE void set_##name(pq_format_kernels *kernels) {                                                     \
        if (INT8_ONLY) return;                                                                               \
        kernels->quantize = KERNEL(quantize, name);                                                          \
        kernels->dequantize = KERNEL(dequantize, name);                                                      \
    }

PQ_PLANE_FORMATS(DEFINE_KERNELS)
PQ_ACTIVATION_FORMATS(DEFINE_ACTIVATION_KERNELS)

void OVERLAY(row)(pq_kernels *table) {
    PQ_PLANE_FORMATS(SET_FORMAT)
    set_q8_1(&table->formats[PQ_q8_1]);
    set_q8_k(&table->formats[PQ_q8_k]);
}
