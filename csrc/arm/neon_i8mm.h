// NEON with sdot and smmla: Neoverse N2 and V1, Graviton 3, Apple M2 and later.
#pragma once
#define ISA neon_i8mm
#define INT8_ONLY 1
#include "sdot.h"

#define PACKED_TILES(X, f) X(packed, 1, 4, f) X(packed, 1, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define INT8_PANEL_TILES(X, f) X(smmla, 4, 4, f) X(smmla, 4, 2, f)
#define FLOAT_TILES(X, f)

static const pq_tuning tuning = {
    .int8_panel_from = 8, .int8_panel_from_costly = 8, .k_block = 1024, .superblock_unroll = 64};

#define HAS_SMMLA 1 // its microkernels are in smmla.h
#define PEAK_ADD(s, w, x) vmmlaq_s32(s, (int8x16_t)(w), (int8x16_t)(x))
#define PEAK_PRODUCTS 32
