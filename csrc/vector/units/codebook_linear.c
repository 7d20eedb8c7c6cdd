// One ISA's kernels that read the grid and direct formats: packing, the matrix product, dequantize and the
// dots.
#include "vector/unit.h"

// A tile of packed panels decodes them anew, which is dear in most of these formats. So only one token goes
// that way, which also cuts the time that this file takes to compile.
#undef PACKED_TILES
#undef PACKED_SUPERBLOCK_TILES
#define PACKED_TILES(X, f) X(packed, 2, 1, f) X(packed, 1, 1, f)

#include "codebooks/vector/on_decoded.h"
#include "codebooks/vector/rows.h"

#define DECODED_iq1_s iq1_32
#define DECODED_iq1_m iq1_16
#define DECODED_iq2_xxs iq2_32
#define DECODED_iq2_xs iq2_16
#define DECODED_iq2_s iq2_16
#define DECODED_iq3_xxs iq3_xxs_32
#define DECODED_iq3_s iq3_s_32
#define DECODED_tq1_0 tq2_0
#define DECODED_tq2_0 tq2_0
#define DECODED_q1_0 q1_0
#define DECODED_nvfp4 nvfp4

PQ_DECODED_LAYOUTS(DEFINE_PANEL_KERNELS)
DEFINE_PANEL_KERNELS(tq2_0)
DEFINE_PANEL_KERNELS(q1_0)
DEFINE_PANEL_KERNELS(nvfp4)
PQ_GRID_FORMATS(DEFINE_DECODED_KERNELS)
DEFINE_DECODED_KERNELS(tq1_0)

#define READER(name)                                                                                         \
    &(row_reader){LAYOUT(name), KERNEL(pack, name), KERNEL(unpack_to_int8, name),                            \
                  int8_zero_point(LAYOUT_OF(DECODED(name)))}

#define DEFINE_ROW_KERNELS(name)                                                                             \
    NOINLINE void KERNEL(dequantize, name)(const uint8_t *data, size_t blocks, float *out) {                 \
        dequantize_row(READER(name), data, blocks * LAYOUT(name)->size, out);                                \
    }                                                                                                        \
    NOINLINE double KERNEL(dot_float, name)(const uint8_t *a, const uint8_t *b, size_t columns) {            \
        return dot_with_floats(READER(name), a, b, columns);                                                 \
    }                                                                                                        \
    NOINLINE double KERNEL(dot, name)(const uint8_t *a, const uint8_t *b, size_t columns) {                  \
        return dot_with_blocks(READER(name), a, b, true, columns);                                           \
    }                                                                                                        \
    NOINLINE double KERNEL(dot_self, name)(const uint8_t *a, const uint8_t *b, size_t columns) {             \
        return dot_with_blocks(READER(name), a, b, false, columns);                                          \
    }                                                                                                        \
    INLINE void set_all_##name(pq_format_kernels *kernels) {                                                 \
        set_##name(kernels);                                                                                 \
        kernels->int8_gemm.int8_panel_from = kernels->int8_per_32_gemm.int8_panel_from = 2;                  \
        if (INT8_ONLY) return;                                                                               \
        kernels->dequantize = KERNEL(dequantize, name);                                                      \
        kernels->dot_float = KERNEL(dot_float, name);                                                        \
        kernels->dot_q8_0 = KERNEL(dot, name);                                                               \
        kernels->dot_self = KERNEL(dot_self, name);                                                          \
    }
#define SET_ALL(name)                                                                                        \
    if (IS_BUILT(name)) set_all_##name(&table->formats[PQ_##name]);

PQ_GRID_FORMATS(DEFINE_ROW_KERNELS)
PQ_DIRECT_FORMATS(DEFINE_ROW_KERNELS)

void OVERLAY(codebook_linear)(pq_kernels *table) {
    PQ_GRID_FORMATS(SET_ALL)
    PQ_DIRECT_FORMATS(SET_ALL)
}
