// The one list of formats, and where each keeps its bits.
//
// Every format decodes the same way:
//     weight = scale * sub_scale * (code - zero, or levels[code]) + offset (* -sub_offset)
// The vector kernels are specialised from the rows below. The scalar reference takes only the sizes and
// meanings from them, and has its own readers and writers (scalar/blocks.c, with a diagram of each block).
#pragma once
#include "compiler.h"

#define PQ_FORMATS(X)                                                                                        \
    X(q4_0)                                                                                                  \
    X(q4_1)                                                                                                  \
    X(q5_0)                                                                                                  \
    X(q5_1)                                                                                                  \
    X(q8_0)                                                                                                  \
    X(q2_k) X(q3_k) X(q4_k) X(q5_k) X(q6_k) X(iq4_nl) X(iq4_xs) X(mxfp4) X(q2_0) X(q4_2) X(q4_3) X(q3_0)

#define FORMAT_ID(name) PQ_##name,
typedef enum { PQ_FORMATS(FORMAT_ID) PQ_FORMAT_COUNT } pq_format;

enum { MAX_BLOCK = 256, MAX_BLOCK_BYTES = 210, MAX_GROUPS = 16 };

// `bits` bits of every number in a list, from byte `at` on. Consecutive numbers take consecutive bytes for
// `run` bytes, and then start over in those bytes' next higher bits. So with 4 bits, a run of 16 puts
// numbers j and j + 16 in byte j, and a run of 1 puts neighbours in one byte. 8-bit planes are signed.
typedef struct {
    int at, bits, run;
} pq_plane;

// Numbers split over one or two planes, and the number that means 0.
typedef struct {
    pq_plane low, high;
    int zero;
} pq_numbers;

// How ggml chooses the scales. The numbers that tune each search are in tuning.h.
typedef enum { BY_FULL_RANGE, BY_SYMMETRIC, BY_MIN_MAX, BY_EXPONENT, BY_LEVELS, BY_SUPERBLOCK } pq_ggml_rule;

typedef struct {
    const char *name;
    int ggml_type;
    int size, bytes, group; // weights per block, bytes per block, weights per scale
    int scale_at;           // a float16, or for BY_EXPONENT a power of two in one byte
    int offset_at;          // a float16; 0 if there is none
    pq_numbers codes;
    pq_ggml_rule rule;
    pq_numbers subs; // a sub-scale per group, then a sub-offset per group if the format has an offset
    const int8_t *levels;
} pq_layout;

static const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t fp4_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// clang-format off
static const pq_layout pq_layouts[PQ_FORMAT_COUNT] = {
//   name    type size bytes group scale offset    low plane    high plane  zero
    {"q4_0",    2,  32,  18, 32,   0,  0, {{ 2, 4, 16}, {  0, 0,  0},   8}, .rule = BY_FULL_RANGE},
    {"q4_1",    3,  32,  20, 32,   0,  2, {{ 4, 4, 16}, {  0, 0,  0},   0}, .rule = BY_MIN_MAX},
    {"q5_0",    6,  32,  22, 32,   0,  0, {{ 6, 4, 16}, {  2, 1,  1},  16}, .rule = BY_FULL_RANGE},
    {"q5_1",    7,  32,  24, 32,   0,  2, {{ 8, 4, 16}, {  4, 1,  1},   0}, .rule = BY_MIN_MAX},
    {"q8_0",    8,  32,  34, 32,   0,  0, {{ 2, 8, 32}, {  0, 0,  0}, 128}, .rule = BY_SYMMETRIC},
    {"q2_k",   10, 256,  84, 16,  80, 82, {{16, 2, 32}, {  0, 0,  0},   0}, .rule = BY_SUPERBLOCK,
                                 .subs = {{  0, 4, 16}, {  0, 0,  0},   0}},
    {"q3_k",   11, 256, 110, 16, 108,  0, {{32, 2, 32}, {  0, 1, 32},   4}, .rule = BY_SUPERBLOCK,
                                 .subs = {{ 96, 4,  8}, {104, 2,  4},  32}},
    {"q4_k",   12, 256, 144, 32,   0,  2, {{16, 4, 32}, {  0, 0,  0},   0}, .rule = BY_SUPERBLOCK,
                                 .subs = {{  4, 6,  0}, {  0, 0,  0},   0}},
    {"q5_k",   13, 256, 176, 32,   0,  2, {{48, 4, 32}, { 16, 1, 32},   0}, .rule = BY_SUPERBLOCK,
                                 .subs = {{  4, 6,  0}, {  0, 0,  0},   0}},
    {"q6_k",   14, 256, 210, 16, 208,  0, {{ 0, 4, 64}, {128, 2, 32},  32}, .rule = BY_SUPERBLOCK,
                                 .subs = {{192, 8, 16}, {  0, 0,  0}, 128}},
    {"iq4_nl", 20,  32,  18, 32,   0,  0, {{ 2, 4, 16}, {  0, 0,  0},   0}, .rule = BY_LEVELS, .levels = iq4_levels},
    {"iq4_xs", 23, 256, 136, 32,   0,  0, {{ 8, 4, 16}, {  0, 0,  0},   0}, .rule = BY_LEVELS, .levels = iq4_levels,
                                 .subs = {{  4, 4,  1}, {  2, 2,  1},  32}},
    {"mxfp4",  39,  32,  17, 32,   0,  0, {{ 1, 4, 16}, {  0, 0,  0},   0}, .rule = BY_EXPONENT, .levels = fp4_levels},
    {"q2_0",   42,  64,  18, 64,   0,  0, {{ 2, 2,  1}, {  0, 0,  0},   1}, .rule = BY_SYMMETRIC},
    {"q4_2",   -1,  16,  10, 16,   0,  0, {{ 2, 4,  8}, {  0, 0,  0},   8}, .rule = BY_FULL_RANGE},
    {"q4_3",   -1,  16,  12, 16,   0,  2, {{ 4, 4,  8}, {  0, 0,  0},   0}, .rule = BY_MIN_MAX},
    {"q3_0",   -1,  32,  14, 32,   0,  0, {{ 2, 2,  8}, { 10, 1,  4},   4}, .rule = BY_FULL_RANGE},
};
// clang-format on

INLINE int bits_of(pq_numbers n) { return n.low.bits + n.high.bits; }
INLINE int top_of(pq_numbers n) { return (1 << bits_of(n)) - 1; }
INLINE bool has_offset(const pq_layout *f) { return f->offset_at != 0; }
INLINE bool has_subs(const pq_layout *f) { return f->subs.low.bits != 0; }
INLINE int groups_of(const pq_layout *f) { return f->size / f->group; }
INLINE size_t row_bytes(const pq_layout *f, size_t columns) { return columns / f->size * f->bytes; }

// The codes of these formats, or their levels, fill a signed byte.
INLINE bool is_wide(const pq_layout *f) { return f->codes.low.bits == 8 || f->rule == BY_LEVELS; }

// Where one number's share of a plane is.
typedef struct {
    int byte, shift, bits;
} pq_field;

INLINE pq_field field_of(pq_plane p, int index) {
    if (!p.bits) return (pq_field){0, 0, 0};
    const unsigned i = index, run = p.run, per_byte = 8 / p.bits;
    return (pq_field){p.at + (int)(i / (run * per_byte) * run + i % run), (int)(i / run % per_byte) * p.bits,
                      p.bits};
}

// The low or high part of a sub-scale. Only q4_k's and q5_k's 6-bit numbers are not in planes: of each eight,
// four have a byte's low 6 bits, and four have a nibble plus the 2 bits left over in those bytes.
INLINE pq_field sub_field(const pq_layout *f, int index, bool high) {
    if (f->subs.low.bits != 6) return field_of(high ? f->subs.high : f->subs.low, index);
    const int at = f->subs.low.at + index % 4, list = index / 8;
    if (index % 8 < 4) return (pq_field){at + 4 * list, 0, high ? 0 : 6};
    return high ? (pq_field){at + 4 * list, 6, 2} : (pq_field){at + 8, 4 * list, 4};
}
