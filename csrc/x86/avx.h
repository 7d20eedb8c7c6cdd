// AVX alone, whose integer instructions are 128 bits wide: Sandy Bridge and Ivy Bridge.
#pragma once
#define ISA avx
#define INT8_ONLY 0
#include "v128.h"

#define PACKED_TILES(X, f) X(packed, 1, 2, f) X(packed, 1, 1, f)
#define INT8_PANEL_TILES(X, f) X(int8_panel, 2, 4, f) X(int8_panel, 2, 2, f)
#define FLOAT_TILES(X, f) X(float, 2, 4, f) X(float, 2, 1, f)

static const pq_tuning tuning = {
    .int8_panel_from = 4, .int8_panel_from_costly = 4, .k_block = 1024, .superblock_unroll = 64};
