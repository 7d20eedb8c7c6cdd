// The panel kernels of a format that has to be decoded first. They decode a few blocks into L1, and hand
// those to the kernels of the layout that they decode to.
#pragma once
#include "decode.h"
#include "vector/panel/stamp.h"

enum { DECODED_BYTES = 4 + MAX_GROUPS + MAX_BLOCK / 2, DECODED_AT_ONCE = 4 }; // of a block, at most; blocks

typedef struct {
    const pq_layout *from;
    panel_decoder *decode;
} decoding;

// Unpacks to int8 panels that take `bytes` for each block.
NOINLINE void unpack_decoded(const decoding *how, pq_int8_unpacker *unpack, int bytes, const uint8_t *panel,
                             size_t columns, uint8_t *out) {
    vi decoded[DECODED_BYTES / 4];
    for (size_t left = columns / MAX_BLOCK; left;
         left--, panel += panel_block_bytes(how->from), out += bytes) {
        how->decode(panel, 1, (uint8_t *)decoded);
        unpack((const uint8_t *)decoded, MAX_BLOCK, out);
    }
}

// Runs a tile of packed panels. Its activations take `x_bytes` for each block.
NOINLINE void run_decoded(const decoding *how, void (*microkernel)(const pq_tile *), int panels, int x_bytes,
                          const pq_tile *tile) {
    vi decoded[DECODED_AT_ONCE][DECODED_BYTES / 4];
    const size_t blocks = tile->columns / MAX_BLOCK, step = DECODED_AT_ONCE / panels;
    pq_tile part = *tile;
    part.w = part.ahead = (const uint8_t *)decoded;
    part.w_stride = step * sizeof decoded[0];
    part.ahead_stride = part.ahead_step = 0;
    for (size_t done = 0; done < blocks; done += step) {
        const size_t count = min_size(step, blocks - done);
        const uint8_t *w = tile->w + done * panel_block_bytes(how->from);
        for (int p = 0; p < panels; p++)
            how->decode(w + p * tile->w_stride, count, (uint8_t *)decoded[p * step]);
        part.columns = count * MAX_BLOCK;
        microkernel(&part);
        part.x_offset += count * x_bytes;
        part.accumulates = true;
    }
}
_Static_assert((int)MAX_TILE_PANELS <= DECODED_AT_ONCE, "each panel of a tile has room for a block");

INLINE int activation_bytes(const pq_layout *f, int block) {
    return MAX_BLOCK / SLICE * slice_bytes(panel_activations(f, block));
}

// DECODED(name) is the layout that the format decodes to. The file that stamps defines DECODED_<name>.
#define DECODED(name) DECODED_##name
#define LAYOUT_OF(name) LAYOUT(name)

#define DEFINE_ON_DECODED(kind, block, panels, tokens, name)                                                 \
    NOINLINE void MICROKERNEL(kind, panels, tokens, name)(const pq_tile *tile) {                             \
        run_decoded(&decoding_##name, MICROKERNEL(kind, panels, tokens, DECODED(name)), panels,              \
                    activation_bytes(LAYOUT_OF(DECODED(name)), block), tile);                                \
    }
#define DEFINE_BOTH_ON_DECODED(kind, panels, tokens, name)                                                   \
    DEFINE_ON_DECODED(kind, SLICE, panels, tokens, name)                                                     \
    DEFINE_ON_DECODED(kind##_superblock, MAX_BLOCK, panels, tokens, name)
#define KERNEL_OF(what, name) KERNEL(what, name)

// Stamps out a format's kernels, and set_<name>, as DEFINE_PANEL_KERNELS has done for the layout it decodes
// to.
#define DEFINE_DECODED_KERNELS(name)                                                                         \
    NOINLINE void KERNEL(decode, name)(const uint8_t *panel, size_t blocks, uint8_t *out) {                  \
        decode_panel(LAYOUT(name), LAYOUT_OF(DECODED(name)), panel, blocks, out);                            \
    }                                                                                                        \
    static const decoding decoding_##name = {LAYOUT(name), KERNEL(decode, name)};                            \
    DEFINE_PACKER(name)                                                                                      \
    NOINLINE void KERNEL(unpack_to_int8, name)(const uint8_t *panel, size_t columns, uint8_t *out) {         \
        const int bytes = MAX_BLOCK / slice_group(LAYOUT(name)) * int8_group_bytes(LAYOUT(name));            \
        unpack_decoded(&decoding_##name, KERNEL_OF(unpack_to_int8, DECODED(name)), bytes, panel, columns,    \
                       out);                                                                                 \
    }                                                                                                        \
    NOINLINE void KERNEL(unpack_superblocks, name)(const uint8_t *panel, size_t columns, uint8_t *out) {     \
        const int bytes = int8_superblock_bytes(LAYOUT(name));                                               \
        unpack_decoded(&decoding_##name, KERNEL_OF(unpack_superblocks, DECODED(name)), bytes, panel,         \
                       columns, out);                                                                        \
    }                                                                                                        \
    PACKED_TILES(DEFINE_BOTH_ON_DECODED, name)                                                               \
    static const pq_microkernel packed_##name[] = {PACKED_TILES(LIST_MICROKERNEL, name){0}};                 \
    static const pq_microkernel packed_superblock_##name[] = {                                               \
        PACKED_TILES(LIST_SUPERBLOCK_MICROKERNEL, name){0}};                                                 \
    DEFINE_SETTER_OF(name, DECODED(name))
#define DEFINE_SETTER_OF(name, decoded) DEFINE_SETTER(name, decoded)
