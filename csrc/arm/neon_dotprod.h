// NEON with sdot: Cortex-A55 and A76, Neoverse N1, Apple M1, Raspberry Pi 5 and later.
#pragma once
#define ISA neon_dotprod
#define INT8_ONLY 1
#include "sdot.h"

#define PACKED_TILES(X, f) X(packed, 1, 4, f) X(packed, 1, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define INT8_PANEL_TILES(X, f) X(int8_panel, 2, 4, f) X(int8_panel, 2, 2, f)
#define FLOAT_TILES(X, f)

static const pq_tuning tuning = {
    .int8_panel_from = 12, .int8_panel_from_costly = 12, .k_block = 1024, .superblock_unroll = 64};
