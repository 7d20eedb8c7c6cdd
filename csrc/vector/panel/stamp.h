// DEFINE_PANEL_KERNELS(format) stamps out a format's kernels that work on panels, and set_<format>, which
// puts them in the table. Microkernels have names such as pq_packed_2x4_q4_0_avx512: 2 panels by 4 tokens.
// Each format gets every kind, and the compiler drops those that set_<format> does not use.
#pragma once
#include "cpu.h"
#include "float_microkernel.h"
#include "microkernels.h"
#include "pack.h"
#include "superblock.h"

#ifdef HAS_SMMLA
#include "arm/smmla.h"
#endif

// An ISA whose microkernels want int8 panels in another order brings its own two.
#ifndef INT8_PANEL_UNPACKER
#define INT8_PANEL_UNPACKER unpack_to_int8
#define INT8_SUPERBLOCK_UNPACKER unpack_superblocks_to_int8
#endif

#ifndef PACKED_SUPERBLOCK_TILES
#define PACKED_SUPERBLOCK_TILES PACKED_TILES
#endif

#define MICROKERNEL(kind, panels, tokens, name) KERNEL(kind##_##panels##x##tokens, name)
#define DEFINE_MICROKERNEL(kind, panels, tokens, name)                                                       \
    NOINLINE void MICROKERNEL(kind, panels, tokens, name)(const pq_tile *tile) {                             \
        kind##_microkernel(LAYOUT(name), tile, panels, tokens);                                              \
    }
#define LIST_MICROKERNEL(kind, panels, tokens, name)                                                         \
    {panels, tokens, MICROKERNEL(kind, panels, tokens, name), QUOTE(MICROKERNEL(kind, panels, tokens, name))},
#define DEFINE_SUPERBLOCK_MICROKERNEL(kind, panels, tokens, name)                                            \
    DEFINE_MICROKERNEL(kind##_superblock, panels, tokens, name)
#define LIST_SUPERBLOCK_MICROKERNEL(kind, panels, tokens, name)                                              \
    LIST_MICROKERNEL(kind##_superblock, panels, tokens, name)

#define DEFINE_LISTS(TILES, SUPERBLOCK_TILES, list, name)                                                    \
    TILES(DEFINE_MICROKERNEL, name)                                                                          \
    SUPERBLOCK_TILES(DEFINE_SUPERBLOCK_MICROKERNEL, name)                                                    \
    static const pq_microkernel list##_##name[] = {TILES(LIST_MICROKERNEL, name){0}};                        \
    static const pq_microkernel list##_superblock_##name[] = {                                               \
        SUPERBLOCK_TILES(LIST_SUPERBLOCK_MICROKERNEL, name){0}};

// The float microkernels read the format at run time, so one copy serves all.
#define DEFINE_FLOAT_MICROKERNEL(kind, panels, tokens, name)                                                 \
    NOINLINE void MICROKERNEL(kind, panels, tokens, name)(const pq_tile *tile) {                             \
        float_microkernel(tile, panels, tokens);                                                             \
    }
FLOAT_TILES(DEFINE_FLOAT_MICROKERNEL, any)
static const pq_microkernel float_microkernels[] = {FLOAT_TILES(LIST_MICROKERNEL, any){0}};

// AMD's cores multiply on only two of their four vector pipes, so light unpacking runs on the others for
// free.
INLINE int int8_panel_from(const pq_layout *f, int block) {
    const bool is_light = f->codes.low.run > 1 && !f->codes.high.bits && block == activation_block(f);
    if (is_light && tuning.int8_panel_from_amd > 0 && pq_cpu_is_amd()) return tuning.int8_panel_from_amd;
    return has_sub_scales(f) || !is_light ? tuning.int8_panel_from_costly : tuning.int8_panel_from;
}

// A pq_gemm for int8 activations, with a scale for each `block` columns.
INLINE pq_gemm int8_gemm_of(const pq_layout *f, int block, const pq_microkernel *packed,
                            const pq_microkernel *on_int8_panels, pq_int8_unpacker *unpacker) {
    return (pq_gemm){.input = {quantize_activations, panel_activations(f, block)},
                     .packed_microkernels = packed,
                     .int8_panel_microkernels = on_int8_panels,
                     .unpack_to_int8 = unpacker,
                     .int8_panel_from = int8_panel_from(f, block),
                     .k_block = tuning.k_block,
                     .int8_panel_bytes = block == SLICE ? MAX_BLOCK / slice_group(f) * int8_group_bytes(f)
                                                        : int8_superblock_bytes(f),
                     .zero_point = int8_zero_point(f)};
}

INLINE pq_gemm float_gemm_of(pq_gemm per_32) {
    return (pq_gemm){.int8_panel_microkernels = float_microkernels,
                     .unpack_to_int8 = per_32.unpack_to_int8,
                     .int8_panel_from = 1,
                     .k_block = MAX_BLOCK,
                     .int8_panel_bytes = per_32.int8_panel_bytes,
                     .zero_point = per_32.zero_point};
}

#define DEFINE_PACKER(name)                                                                                  \
    NOINLINE void KERNEL(pack, name)(const uint8_t *rows, size_t stride, size_t blocks, uint8_t *panel) {    \
        pack(LAYOUT(name), rows, stride, blocks, panel);                                                     \
    }                                                                                                        \
    NOINLINE void KERNEL(unpack, name)(const uint8_t *panel, size_t blocks, uint8_t *rows, size_t stride) {  \
        unpack(LAYOUT(name), panel, blocks, rows, stride);                                                   \
    }

// `layout` is the format itself, or the layout that it is decoded to before it is multiplied.
#define DEFINE_SETTER(name, layout)                                                                          \
    INLINE void set_##name(pq_format_kernels *kernels) {                                                     \
        const pq_layout *f = LAYOUT(layout);                                                                 \
        kernels->int8_gemm = kernels->int8_per_32_gemm =                                                     \
            int8_gemm_of(f, SLICE, packed_##name, int8_panel_##layout, KERNEL(unpack_to_int8, name));        \
        if (activation_block(f) > SLICE)                                                                     \
            kernels->int8_gemm =                                                                             \
                int8_gemm_of(f, MAX_BLOCK, packed_superblock_##name, int8_panel_superblock_##layout,         \
                             KERNEL(unpack_superblocks, name));                                              \
        if (INT8_ONLY) return;                                                                               \
        kernels->packer = (pq_packer){KERNEL(pack, name), KERNEL(unpack, name)};                             \
        kernels->float_gemm = float_gemm_of(kernels->int8_per_32_gemm);                                      \
    }

#define DEFINE_PANEL_KERNELS(name)                                                                           \
    DEFINE_PACKER(name)                                                                                      \
    NOINLINE void KERNEL(unpack_to_int8, name)(const uint8_t *panel, size_t columns, uint8_t *out) {         \
        INT8_PANEL_UNPACKER(LAYOUT(name), panel, columns, out);                                              \
    }                                                                                                        \
    NOINLINE void KERNEL(unpack_superblocks, name)(const uint8_t *panel, size_t columns, uint8_t *out) {     \
        INT8_SUPERBLOCK_UNPACKER(LAYOUT(name), panel, columns, out);                                         \
    }                                                                                                        \
    DEFINE_LISTS(PACKED_TILES, PACKED_SUPERBLOCK_TILES, packed, name)                                        \
    DEFINE_LISTS(INT8_PANEL_TILES, INT8_PANEL_TILES, int8_panel, name)                                       \
    DEFINE_SETTER(name, name)
