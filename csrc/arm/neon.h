// NEON alone, which every 64-bit Arm CPU has: Cortex-A53 and A72, Raspberry Pi 3 and 4.
#pragma once
#define ISA neon
#define INT8_ONLY 0
#include "smlal.h"

#define PACKED_TILES(X, f) X(packed, 1, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define INT8_PANEL_TILES(X, f) X(int8_panel, 2, 2, f)
#define FLOAT_TILES(X, f) X(float, 2, 8, f) X(float, 2, 4, f) X(float, 2, 2, f) X(float, 4, 1, f)

static const pq_tuning tuning = {
    .int8_panel_from = 8, .int8_panel_from_costly = 8, .k_block = 1024, .superblock_unroll = 64};
