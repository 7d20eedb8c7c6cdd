// AVX-512 F, BW, DQ, VL and VNNI: Cascade Lake, Zen 4 and later.
#pragma once
#define ISA avx512
#define INT8_ONLY 0
#define DPBUSD _mm512_dpbusd_epi32
#include "v512.h"

// 32 registers hold 12 integer and 12 float sums.
#define PACKED_TILES(X, f)                                                                                   \
    X(packed, 2, 6, f) X(packed, 2, 4, f) X(packed, 2, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define INT8_PANEL_TILES(X, f) X(int8_panel, 2, 6, f) X(int8_panel, 2, 4, f)
#define FLOAT_TILES(X, f)                                                                                    \
    X(float, 2, 12, f)                                                                                       \
    X(float, 2, 8, f) X(float, 2, 4, f) X(float, 2, 3, f) X(float, 2, 2, f) X(float, 4, 1, f)

static const pq_tuning tuning = {.int8_panel_from = 18,
                                 .int8_panel_from_costly = 18,
                                 .int8_panel_from_amd = 48,
                                 .k_block = 4096,
                                 .superblock_unroll = 32};
