// AVX2 with a 256-bit vpdpbusd: Alder Lake, Zen 5 and later.
#pragma once
#define ISA avx_vnni
#define INT8_ONLY 1
#define DPBUSD _mm256_dpbusd_avx_epi32
#include "v256.h"

#define PACKED_TILES(X, f) X(packed, 2, 4, f) X(packed, 2, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define INT8_PANEL_TILES(X, f) X(int8_panel, 2, 6, f) X(int8_panel, 2, 4, f)
#define FLOAT_TILES(X, f)

static const pq_tuning tuning = {
    .int8_panel_from = 18, .int8_panel_from_costly = 18, .k_block = 2048, .superblock_unroll = 32};
