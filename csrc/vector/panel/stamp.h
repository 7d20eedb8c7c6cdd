// DEFINE_PANEL_KERNELS(format) stamps out a format's kernels that work on panels, and set_<format>, which
// puts them in the table. Microkernels have names such as pq_packed_2x4_q4_0_avx512: 2 panels by 4 tokens.
#pragma once
#include "cpu.h"
#include "float_microkernel.h"
#include "microkernels.h"
#include "pack.h"

#ifndef INT8_PANEL_UNPACKER // an ISA whose microkernels want another order brings its own
#define INT8_PANEL_UNPACKER unpack_to_int8
#endif

#define MICROKERNEL(kind, panels, tokens, name) KERNEL(kind##_##panels##x##tokens, name)
#define DEFINE_MICROKERNEL(kind, panels, tokens, name)                                                       \
    NOINLINE void MICROKERNEL(kind, panels, tokens, name)(const pq_tile *tile) {                             \
        kind##_microkernel(LAYOUT(name), tile, panels, tokens);                                              \
    }
#define LIST_MICROKERNEL(kind, panels, tokens, name)                                                         \
    {panels, tokens, MICROKERNEL(kind, panels, tokens, name), QUOTE(MICROKERNEL(kind, panels, tokens, name))},
#define DEFINE_LIST(TILES, list, name)                                                                       \
    TILES(DEFINE_MICROKERNEL, name)                                                                          \
    static const pq_microkernel list[] = {TILES(LIST_MICROKERNEL, name){0}};

// The float microkernels read the format at run time, so one copy serves all.
#define DEFINE_FLOAT_MICROKERNEL(kind, panels, tokens, name)                                                 \
    NOINLINE void MICROKERNEL(kind, panels, tokens, name)(const pq_tile *tile) {                             \
        float_microkernel(tile, panels, tokens);                                                             \
    }
FLOAT_TILES(DEFINE_FLOAT_MICROKERNEL, any)
static const pq_microkernel float_microkernels[] = {FLOAT_TILES(LIST_MICROKERNEL, any){0}};

// AMD's cores multiply on only two of their four vector pipes, so light unpacking runs on the others for
// free.
INLINE int int8_panel_from(const pq_layout *f, bool is_amd) {
    const bool is_light = !has_sub_scales(f) && f->codes.low.run > 1;
    return is_light && is_amd && tuning.int8_panel_from_amd ? tuning.int8_panel_from_amd
                                                            : tuning.int8_panel_from;
}

#define DEFINE_PANEL_KERNELS(name)                                                                           \
    NOINLINE void KERNEL(pack, name)(const uint8_t *rows, size_t stride, size_t blocks, uint8_t *panel) {    \
        pack(LAYOUT(name), rows, stride, blocks, panel);                                                     \
    }                                                                                                        \
    NOINLINE void KERNEL(unpack, name)(const uint8_t *panel, size_t blocks, uint8_t *rows, size_t stride) {  \
        unpack(LAYOUT(name), panel, blocks, rows, stride);                                                   \
    }                                                                                                        \
    NOINLINE void KERNEL(unpack_to_int8, name)(const uint8_t *panel, size_t columns, uint8_t *out) {         \
        INT8_PANEL_UNPACKER(LAYOUT(name), panel, columns, out);                                              \
    }                                                                                                        \
    DEFINE_LIST(PACKED_TILES, packed_##name, name)                                                           \
    DEFINE_LIST(INT8_PANEL_TILES, int8_panel_##name, name)                                                   \
    INLINE void set_##name(pq_format_kernels *kernels) {                                                     \
        const pq_layout *f = LAYOUT(name);                                                                   \
        const pq_gemm on_int8_panels = {.unpack_to_int8 = KERNEL(unpack_to_int8, name),                      \
                                        .int8_panel_from = 1,                                                \
                                        .zero_point = panel_zero_point(f),                                   \
                                        .k_block = MAX_BLOCK,                                                \
                                        .int8_panel_bytes =                                                  \
                                            MAX_BLOCK / slice_group(f) * int8_group_bytes(f)};               \
        pq_gemm *gemm = &kernels->int8_gemm;                                                                 \
        *gemm = on_int8_panels;                                                                              \
        gemm->input = (pq_activation_input){quantize_activations, panel_activations(f)};                     \
        gemm->packed_microkernels = packed_##name;                                                           \
        gemm->int8_panel_microkernels = int8_panel_##name;                                                   \
        gemm->int8_panel_from = int8_panel_from(f, pq_cpu_is_amd());                                         \
        gemm->k_block = tuning.k_block;                                                                      \
        if (INT8_ONLY) return;                                                                               \
        kernels->packer = (pq_packer){KERNEL(pack, name), KERNEL(unpack, name)};                             \
        kernels->float_gemm = on_int8_panels;                                                                \
        kernels->float_gemm.int8_panel_microkernels = float_microkernels;                                    \
    }
