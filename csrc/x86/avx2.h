// AVX2 with FMA and F16C: Haswell, Zen and later.
#pragma once
#define ISA avx2
#define INT8_ONLY 0
#include "v256.h"

#define PACKED_TILES(X, f)                                                                                   \
    X(packed, 2, 4, f) X(packed, 2, 3, f) X(packed, 2, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define PACKED_SUPERBLOCK_TILES(X, f)                                                                        \
    X(packed, 1, 3, f) X(packed, 2, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define INT8_PANEL_TILES(X, f) X(int8_panel, 2, 5, f) X(int8_panel, 2, 4, f) X(int8_panel, 2, 3, f)
#define FLOAT_TILES(X, f) X(float, 2, 4, f) X(float, 2, 3, f) X(float, 2, 2, f) X(float, 4, 1, f)

static const pq_tuning tuning = {
    .int8_panel_from = 12, .int8_panel_from_costly = 4, .k_block = 1536, .superblock_unroll = 128};
