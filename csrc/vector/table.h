// Stamps out every format's kernels for one ISA, and its table. Before including this, an ISA's file has its
// primitives and defines:
//   ISA, FALLBACK   its name, and that of the ISA that it inherits from
//   INT8_ONLY       if all it adds to its fallback is a better sums_add
//   INT8_SHAPES(X, ...), FLOAT_SHAPES(X)   its tiles, most tokens first, as X(kind, panels, tokens, ...)
//   EXPAND_FROM, EXPAND_CHUNK              see pq_product
#pragma once
#include "activations.h"
#include "analysis/sums.h"
#include "convert.h"
#include "dot.h"
#include "peak.h"
#include "matvec.h"
#include "quantize.h"
#include "tiles.h"

#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define KERNEL(what, name) JOIN(pq_##what##_##name##_, ISA) // such as pq_dot_q4_0_avx2
#define LAYOUT(name) (&pq_layouts[PQ_##name])

// For quick builds while working on the kernels: -DPQ_ONLY_FORMAT=q4_0 leaves all other formats inherited.
#ifdef PQ_ONLY_FORMAT
#define WITH(X, name) X(name)
#define BUILT_FORMATS(X) WITH(X, PQ_ONLY_FORMAT)
#elif !defined(BUILT_FORMATS)
#define BUILT_FORMATS PQ_FORMATS
#endif

extern const pq_kernels JOIN(pq_kernels_, FALLBACK);

// ---- Kernels that multiply in int8

#ifdef INT8_ONLY
#define DECLARE_DECODED_DOT(name)
#define DECODED_DOT(name) JOIN(pq_kernels_, FALLBACK).formats[PQ_##name].dot_self
#else
#define DECLARE_DECODED_DOT(name) static pq_dot_kernel KERNEL(dot_decoded, name);
#define DECODED_DOT(name) KERNEL(dot_decoded, name)
#endif

#define TILE_NAME(kind, panels, tokens, name) KERNEL(kind##_##panels##x##tokens, name)
#define DEFINE_TILE(kind, panels, tokens, name)                                                              \
    static void TILE_NAME(kind, panels, tokens, name)(const pq_tile *tile) {                                 \
        kind##_tile(LAYOUT(name), tile, panels, tokens);                                                     \
    }
enum { packed_is_expanded = false, expanded_is_expanded = true };
#define TILE_ROW(kind, panels, tokens, name)                                                                 \
    {panels, tokens, kind##_is_expanded, TILE_NAME(kind, panels, tokens, name)},

#define DEFINE_INT8(name)                                                                                    \
    static double KERNEL(dot, name)(const uint8_t *a, const uint8_t *b, size_t columns) {                    \
        return dot_int8(LAYOUT(name), LAYOUT(q8_0), a, b, columns);                                          \
    }                                                                                                        \
    DECLARE_DECODED_DOT(name)                                                                                \
    static double KERNEL(dot_self, name)(const uint8_t *a, const uint8_t *b, size_t columns) {               \
        if (PQ_##name == PQ_q8_0) return KERNEL(dot, name)(a, b, columns);                                   \
        if (!suits_int8(LAYOUT(name))) return DECODED_DOT(name)(a, b, columns);                              \
        return dot_int8(LAYOUT(name), LAYOUT(name), a, b, columns);                                          \
    }                                                                                                        \
    static void KERNEL(matvec, name)(const uint8_t *w, size_t rows, size_t columns, const uint8_t *end,      \
                                     const uint8_t *x, const float *bias, float *y) {                        \
        matvec(LAYOUT(name), w, rows, columns, end, x, bias, y);                                             \
    }                                                                                                        \
    static void KERNEL(expand, name)(const uint8_t *panel, size_t columns, uint8_t *out) {                   \
        expand(LAYOUT(name), panel, columns, out);                                                           \
    }                                                                                                        \
    INT8_SHAPES(DEFINE_TILE, name)                                                                           \
    static const pq_product KERNEL(int8_product, name) = {                                                   \
        KERNEL(expand, name), EXPAND_CHUNK, EXPAND_FROM, {INT8_SHAPES(TILE_ROW, name)}};

#define INT8_SLOTS(name)                                                                                     \
    .dot_q8_0 = KERNEL(dot, name), .dot_self = KERNEL(dot_self, name), .matvec = KERNEL(matvec, name),       \
    .int8_product = &KERNEL(int8_product, name)

BUILT_FORMATS(DEFINE_INT8)

// ---- The rest

#ifdef INT8_ONLY
#define TABLE_ROW(name) [PQ_##name] = {INT8_SLOTS(name)},
#else
#define DEFINE_FLOAT_TILE(panels, tokens)                                                                    \
    static void KERNEL(tile, float_##panels##x##tokens)(const pq_tile *tile) {                               \
        float_tile(tile, panels, tokens);                                                                    \
    }
#define FLOAT_TILE_ROW(panels, tokens) {panels, tokens, true, KERNEL(tile, float_##panels##x##tokens)},
FLOAT_SHAPES(DEFINE_FLOAT_TILE)

#define DEFINE_REST(name)                                                                                    \
    static size_t KERNEL(quantize, name)(const pq_rule *rule, const uint8_t *x, pq_dtype dtype, size_t rows, \
                                         size_t columns, uint8_t *out) {                                     \
        return quantize(LAYOUT(name), rule, x, dtype, rows, columns, out);                                   \
    }                                                                                                        \
    NOINLINE void KERNEL(dequantize, name)(const uint8_t *data, size_t blocks, float *out) {                 \
        decode_row(LAYOUT(name), data, blocks * LAYOUT(name)->size, (sink){.stores = true, .out = out});     \
    }                                                                                                        \
    NOINLINE double KERNEL(dot_float, name)(const uint8_t *a, const uint8_t *b, size_t columns) {            \
        return decode_row(LAYOUT(name), a, columns, (sink){.x = b});                                         \
    }                                                                                                        \
    static double KERNEL(dot_decoded, name)(const uint8_t *a, const uint8_t *b, size_t columns) {            \
        return dot_decoded(LAYOUT(name), a, b, columns, KERNEL(dequantize, name), KERNEL(dot_float, name));  \
    }                                                                                                        \
    static void KERNEL(pack, name)(const uint8_t *rows, size_t stride, size_t blocks, uint8_t *panel) {      \
        pack(LAYOUT(name), rows, stride, blocks, panel);                                                     \
    }                                                                                                        \
    static void KERNEL(unpack, name)(const uint8_t *panel, size_t blocks, uint8_t *rows, size_t stride) {    \
        unpack(LAYOUT(name), panel, blocks, rows, stride);                                                   \
    }                                                                                                        \
    static const pq_product KERNEL(float_product, name) = {                                                  \
        KERNEL(expand, name), MAX_BLOCK, 1, {FLOAT_SHAPES(FLOAT_TILE_ROW)}};

BUILT_FORMATS(DEFINE_REST)

#define TABLE_ROW(name)                                                                                      \
    [PQ_##name] = {INT8_SLOTS(name),                                                                         \
                   .quantize = KERNEL(quantize, name),                                                       \
                   .dequantize = KERNEL(dequantize, name),                                                   \
                   .dot_float = KERNEL(dot_float, name),                                                     \
                   .pack = KERNEL(pack, name),                                                               \
                   .unpack = KERNEL(unpack, name),                                                           \
                   .float_product = &KERNEL(float_product, name)},
#endif

const pq_kernels JOIN(pq_kernels_, ISA) = {
    .fallback = &JOIN(pq_kernels_, FALLBACK),
    .lanes = LANES,
#ifndef INT8_ONLY
    .widen = widen,
    .narrow = narrow,
    .sum_pair = sum_pair,
#endif
    .round = round_activations,
    .peak = peak,
    .formats = {BUILT_FORMATS(TABLE_ROW)},
};
