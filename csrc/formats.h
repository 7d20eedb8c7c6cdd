// The one list of formats. A row says three separate things: how scales are stored, how codes are stored,
// and which quantizer chooses them. limits.c refuses to compile a row that the kernels cannot hold.
//
// Every format decodes the same way:
//     weight = scale * sub_scale * value + offset        value = code - zero_point, or codebook[code]
// In the K-quants, the offset is minus a second float16 times the group's min, a number like its sub-scale.
//
// The vector kernels are specialised from these rows. The scalar reference takes only the sizes and meanings
// from them, and has its own readers and writers (scalar/blocks.c, with a diagram of each block).
//
// The layouts and the codebooks define ggml's formats (ggml-common.h; MIT licence, the ggml authors).
#pragma once
#include "codebooks/grid_formats.h"

// clang-format off
#define PQ_PLANE_FORMATS(X) \
    X(q4_0) X(q4_1) X(q5_0) X(q5_1) X(q8_0) X(q2_k) X(q3_k) X(q4_k) X(q5_k) X(q6_k) \
    X(iq4_nl) X(iq4_xs) X(mxfp4) X(q2_0) X(q4_2) X(q4_3) X(q3_0)
// These have their kernels in codebooks/.
#define PQ_GRID_FORMATS(X) X(iq1_s) X(iq1_m) X(iq2_xxs) X(iq2_xs) X(iq2_s) X(iq3_xxs) X(iq3_s)
#define PQ_DIRECT_FORMATS(X) X(tq1_0) X(tq2_0) X(q1_0) X(nvfp4)
#define PQ_FORMATS(X) PQ_PLANE_FORMATS(X) PQ_GRID_FORMATS(X) PQ_DIRECT_FORMATS(X)
// These are for a row of activations, and never for weights. Each brings sums of its codes.
#define PQ_ACTIVATION_FORMATS(X) X(q8_1) X(q8_k)
// clang-format on

#define FORMAT_ID(name) PQ_##name,
typedef enum { PQ_FORMATS(FORMAT_ID) PQ_ACTIVATION_FORMATS(FORMAT_ID) PQ_FORMAT_COUNT } pq_format;

// The vector kernels decode a grid format's blocks to one of these layouts of bit planes, and then treat them
// as any other. They follow the formats in pq_layouts, and are never stored.
#define PQ_DECODED_LAYOUTS(X) X(iq1_32) X(iq1_16) X(iq2_32) X(iq2_16) X(iq3_xxs_32) X(iq3_s_32)
enum { PQ_LAST_FORMAT = PQ_FORMAT_COUNT - 1, PQ_DECODED_LAYOUTS(FORMAT_ID) PQ_LAYOUT_COUNT };

enum {
    MAX_BLOCK = 256,       // weights
    MAX_BLOCK_BYTES = 210, // q6_k's
    MAX_GROUPS = 16,       // in a block
    MAX_PLAIN_BLOCK = 64,  // weights, for the quantizers that choose one scale for a block
    SLICE = 32,            // weights that the vector kernels unpack at a time
    NOT_IN_GGML = -1,
};

// q8_1 is | float16 scale | float16 sum of the block's values | 32 signed codes |
// q8_k is | float32 scale | 256 signed codes | the int16 sum of each 16 codes |
enum { Q8_1_SUM_AT = 2, Q8_1_CODES_AT = 4, Q8_1_BYTES = 36 };
enum { Q8_K_CODES_AT = 4, Q8_K_SUMS_AT = 260, Q8_K_BYTES = 292 };

// 6 times the halfway point between nvfp4's largest scale and the next: beyond it, weights would be clipped.
#define TOO_LARGE_FOR_NVFP4 (6 * 464.0f)

// A bit plane: `bits` bits of every number in a list, from byte `at` on. Consecutive numbers take consecutive
// bytes for `run` bytes, and then start over in those bytes' next higher bits. So with 4 bits, a run of 16
// puts numbers j and j + 16 in byte j, and a run of 1 puts neighbours in one byte. 8-bit planes are signed.
typedef struct {
    int at, bits, run;
} pq_plane;

// Numbers split over one or two planes, and the number that means 0.
typedef struct {
    pq_plane low, high;
    int zero_point;
} pq_numbers;

typedef enum {
    SCALE_FLOAT16,
    SCALE_FLOAT32,
    SCALE_E8M0,  // one byte, which means 2^(byte - 128) beside a codebook of doubled values
    SCALE_UE4M3, // one byte for each group: an 8-bit float with no sign, halved for the same codebook
} pq_scale_type;

typedef enum {
    SUBS_IN_PLANES,
    SUBS_IN_12_BYTES, // q4_k's and q5_k's sixteen 6-bit numbers: see sub_field
} pq_sub_packing;

typedef struct {
    pq_scale_type type;
    int at;         // the byte where the block's scale is
    int offset_at;  // a float16, or 0 if the format has no offset
    pq_numbers sub; // a sub-scale for each group, then a min for each group if the format has an offset
    pq_sub_packing sub_packing;
} pq_scales;

// How ggml chooses a block's scales and codes. search_constants.h has the numbers that tune each search.
typedef enum {
    QUANTIZER_FULL_RANGE, // the signed absmax goes to the outermost code
    QUANTIZER_SYMMETRIC,  // the absmax goes to the outermost code that both signs have
    QUANTIZER_MIN_MAX,
    QUANTIZER_MXFP4,
    QUANTIZER_IQ4,
    QUANTIZER_Q2_K,
    QUANTIZER_Q3_K,
    QUANTIZER_Q4_K, // and q5_k's
    QUANTIZER_Q6_K,
    QUANTIZER_GRID,
    QUANTIZER_TERNARY, // the absmax goes to 1
    QUANTIZER_SIGN,    // the scale is the mean magnitude
    QUANTIZER_NVFP4,
} pq_quantizer;

typedef struct {
    const char *name;
    int ggml_type;
    int size, bytes; // of a block: its weights, and what they take
    int group;       // weights that share a scale
    pq_scales scales;
    pq_numbers codes;
    const int8_t *codebook; // the value of each code, or NULL
    // Or NULL. A grid format says there how its scales and codewords are stored, and its codes are what those
    // decode to: a weight's level, plus GRID_SIGN if its sign is set.
    const pq_grid_format *grid;
    pq_quantizer quantizer;
} pq_layout;

static const int8_t iq4_codebook[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t fp4_codebook[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
static const int8_t sign_codebook[16] = {-1, 1};

// clang-format off
// | float32 scale | int8 sub-scales | nibbles [4] x 32 |
#define DECODED_GRID(group_size, values) { \
    .size = 256, .bytes = 4 + 256 / group_size + 128, .group = group_size, \
    .scales = {.type = SCALE_FLOAT32, .at = 0, .sub = {.low = {.at = 4, .bits = 8, .run = 16}, .zero_point = 128}}, \
    .codes = {.low = {.at = 4 + 256 / group_size, .bits = 4, .run = 4}}, .codebook = values}

static const pq_layout pq_layouts[PQ_LAYOUT_COUNT] = {
    [PQ_q4_0] = {
        .name = "q4_0", .ggml_type = 2, .size = 32, .bytes = 18, .group = 32,
        .scales = {.type = SCALE_FLOAT16, .at = 0},
        .codes = {.low = {.at = 2, .bits = 4, .run = 16}, .zero_point = 8},
        .quantizer = QUANTIZER_FULL_RANGE},
    [PQ_q4_1] = {
        .name = "q4_1", .ggml_type = 3, .size = 32, .bytes = 20, .group = 32,
        .scales = {.type = SCALE_FLOAT16, .at = 0, .offset_at = 2},
        .codes = {.low = {.at = 4, .bits = 4, .run = 16}},
        .quantizer = QUANTIZER_MIN_MAX},
    [PQ_q5_0] = {
        .name = "q5_0", .ggml_type = 6, .size = 32, .bytes = 22, .group = 32,
        .scales = {.type = SCALE_FLOAT16, .at = 0},
        .codes = {.low = {.at = 6, .bits = 4, .run = 16}, .high = {.at = 2, .bits = 1, .run = 1}, .zero_point = 16},
        .quantizer = QUANTIZER_FULL_RANGE},
    [PQ_q5_1] = {
        .name = "q5_1", .ggml_type = 7, .size = 32, .bytes = 24, .group = 32,
        .scales = {.type = SCALE_FLOAT16, .at = 0, .offset_at = 2},
        .codes = {.low = {.at = 8, .bits = 4, .run = 16}, .high = {.at = 4, .bits = 1, .run = 1}},
        .quantizer = QUANTIZER_MIN_MAX},
    [PQ_q8_0] = {
        .name = "q8_0", .ggml_type = 8, .size = 32, .bytes = 34, .group = 32,
        .scales = {.type = SCALE_FLOAT16, .at = 0},
        .codes = {.low = {.at = 2, .bits = 8, .run = 32}, .zero_point = 128},
        .quantizer = QUANTIZER_SYMMETRIC},
    [PQ_q2_k] = {
        .name = "q2_k", .ggml_type = 10, .size = 256, .bytes = 84, .group = 16,
        .scales = {.type = SCALE_FLOAT16, .at = 80, .offset_at = 82,
                   .sub = {.low = {.at = 0, .bits = 4, .run = 16}}},
        .codes = {.low = {.at = 16, .bits = 2, .run = 32}},
        .quantizer = QUANTIZER_Q2_K},
    [PQ_q3_k] = {
        .name = "q3_k", .ggml_type = 11, .size = 256, .bytes = 110, .group = 16,
        .scales = {.type = SCALE_FLOAT16, .at = 108,
                   .sub = {.low = {.at = 96, .bits = 4, .run = 8}, .high = {.at = 104, .bits = 2, .run = 4}, .zero_point = 32}},
        .codes = {.low = {.at = 32, .bits = 2, .run = 32}, .high = {.at = 0, .bits = 1, .run = 32}, .zero_point = 4},
        .quantizer = QUANTIZER_Q3_K},
    [PQ_q4_k] = {
        .name = "q4_k", .ggml_type = 12, .size = 256, .bytes = 144, .group = 32,
        .scales = {.type = SCALE_FLOAT16, .at = 0, .offset_at = 2, .sub = {.low = {.at = 4, .bits = 6}}, .sub_packing = SUBS_IN_12_BYTES},
        .codes = {.low = {.at = 16, .bits = 4, .run = 32}},
        .quantizer = QUANTIZER_Q4_K},
    [PQ_q5_k] = {
        .name = "q5_k", .ggml_type = 13, .size = 256, .bytes = 176, .group = 32,
        .scales = {.type = SCALE_FLOAT16, .at = 0, .offset_at = 2, .sub = {.low = {.at = 4, .bits = 6}}, .sub_packing = SUBS_IN_12_BYTES},
        .codes = {.low = {.at = 48, .bits = 4, .run = 32}, .high = {.at = 16, .bits = 1, .run = 32}},
        .quantizer = QUANTIZER_Q4_K},
    [PQ_q6_k] = {
        .name = "q6_k", .ggml_type = 14, .size = 256, .bytes = 210, .group = 16,
        .scales = {.type = SCALE_FLOAT16, .at = 208,
                   .sub = {.low = {.at = 192, .bits = 8, .run = 16}, .zero_point = 128}},
        .codes = {.low = {.at = 0, .bits = 4, .run = 64}, .high = {.at = 128, .bits = 2, .run = 32}, .zero_point = 32},
        .quantizer = QUANTIZER_Q6_K},
    [PQ_iq4_nl] = {
        .name = "iq4_nl", .ggml_type = 20, .size = 32, .bytes = 18, .group = 32,
        .scales = {.type = SCALE_FLOAT16, .at = 0},
        .codes = {.low = {.at = 2, .bits = 4, .run = 16}}, .codebook = iq4_codebook,
        .quantizer = QUANTIZER_IQ4},
    [PQ_iq4_xs] = {
        .name = "iq4_xs", .ggml_type = 23, .size = 256, .bytes = 136, .group = 32,
        .scales = {.type = SCALE_FLOAT16, .at = 0,
                   .sub = {.low = {.at = 4, .bits = 4, .run = 1}, .high = {.at = 2, .bits = 2, .run = 1}, .zero_point = 32}},
        .codes = {.low = {.at = 8, .bits = 4, .run = 16}}, .codebook = iq4_codebook,
        .quantizer = QUANTIZER_IQ4},
    [PQ_mxfp4] = {
        .name = "mxfp4", .ggml_type = 39, .size = 32, .bytes = 17, .group = 32,
        .scales = {.type = SCALE_E8M0, .at = 0},
        .codes = {.low = {.at = 1, .bits = 4, .run = 16}}, .codebook = fp4_codebook,
        .quantizer = QUANTIZER_MXFP4},
    [PQ_q2_0] = {
        .name = "q2_0", .ggml_type = 42, .size = 64, .bytes = 18, .group = 64,
        .scales = {.type = SCALE_FLOAT16, .at = 0},
        .codes = {.low = {.at = 2, .bits = 2, .run = 1}, .zero_point = 1},
        .quantizer = QUANTIZER_SYMMETRIC},
    [PQ_q4_2] = {
        .name = "q4_2", .ggml_type = NOT_IN_GGML, .size = 16, .bytes = 10, .group = 16,
        .scales = {.type = SCALE_FLOAT16, .at = 0},
        .codes = {.low = {.at = 2, .bits = 4, .run = 8}, .zero_point = 8},
        .quantizer = QUANTIZER_FULL_RANGE},
    [PQ_q4_3] = {
        .name = "q4_3", .ggml_type = NOT_IN_GGML, .size = 16, .bytes = 12, .group = 16,
        .scales = {.type = SCALE_FLOAT16, .at = 0, .offset_at = 2},
        .codes = {.low = {.at = 4, .bits = 4, .run = 8}},
        .quantizer = QUANTIZER_MIN_MAX},
    [PQ_q3_0] = {
        .name = "q3_0", .ggml_type = NOT_IN_GGML, .size = 32, .bytes = 14, .group = 32,
        .scales = {.type = SCALE_FLOAT16, .at = 0},
        .codes = {.low = {.at = 2, .bits = 2, .run = 8}, .high = {.at = 10, .bits = 1, .run = 4}, .zero_point = 4},
        .quantizer = QUANTIZER_FULL_RANGE},
    [PQ_iq1_s] = {
        .name = "iq1_s", .ggml_type = 19, .size = 256, .bytes = 50, .group = 32,
        .grid = &grid_iq1_s, .codebook = iq1_codebook,
        .quantizer = QUANTIZER_GRID},
    [PQ_iq1_m] = {
        .name = "iq1_m", .ggml_type = 29, .size = 256, .bytes = 56, .group = 16,
        .grid = &grid_iq1_m, .codebook = iq1_codebook,
        .quantizer = QUANTIZER_GRID},
    [PQ_iq2_xxs] = {
        .name = "iq2_xxs", .ggml_type = 16, .size = 256, .bytes = 66, .group = 32,
        .grid = &grid_iq2_xxs, .codebook = iq2_codebook,
        .quantizer = QUANTIZER_GRID},
    [PQ_iq2_xs] = {
        .name = "iq2_xs", .ggml_type = 17, .size = 256, .bytes = 74, .group = 16,
        .grid = &grid_iq2_xs, .codebook = iq2_codebook,
        .quantizer = QUANTIZER_GRID},
    [PQ_iq2_s] = {
        .name = "iq2_s", .ggml_type = 22, .size = 256, .bytes = 82, .group = 16,
        .grid = &grid_iq2_s, .codebook = iq2_codebook,
        .quantizer = QUANTIZER_GRID},
    [PQ_iq3_xxs] = {
        .name = "iq3_xxs", .ggml_type = 18, .size = 256, .bytes = 98, .group = 32,
        .grid = &grid_iq3_xxs, .codebook = iq3_xxs_codebook,
        .quantizer = QUANTIZER_GRID},
    [PQ_iq3_s] = {
        .name = "iq3_s", .ggml_type = 21, .size = 256, .bytes = 110, .group = 32,
        .grid = &grid_iq3_s, .codebook = iq3_s_codebook,
        .quantizer = QUANTIZER_GRID},
    [PQ_tq1_0] = {
        .name = "tq1_0", .ggml_type = 34, .size = 256, .bytes = 54, .group = 256,
        .scales = {.type = SCALE_FLOAT16, .at = 52},
        .codes = {.low = {.bits = 2}, .zero_point = 1}, // in no plane: five share a byte, as digits in base 3
        .quantizer = QUANTIZER_TERNARY},
    [PQ_tq2_0] = {
        .name = "tq2_0", .ggml_type = 35, .size = 256, .bytes = 66, .group = 256,
        .scales = {.type = SCALE_FLOAT16, .at = 64},
        .codes = {.low = {.at = 0, .bits = 2, .run = 32}, .zero_point = 1},
        .quantizer = QUANTIZER_TERNARY},
    [PQ_q1_0] = {
        .name = "q1_0", .ggml_type = 41, .size = 128, .bytes = 18, .group = 128,
        .scales = {.type = SCALE_FLOAT16, .at = 0},
        .codes = {.low = {.at = 2, .bits = 1, .run = 1}}, .codebook = sign_codebook,
        .quantizer = QUANTIZER_SIGN},
    [PQ_nvfp4] = {
        .name = "nvfp4", .ggml_type = 40, .size = 64, .bytes = 36, .group = 16,
        .scales = {.type = SCALE_UE4M3, .at = 0},
        .codes = {.low = {.at = 4, .bits = 4, .run = 8}}, .codebook = fp4_codebook,
        .quantizer = QUANTIZER_NVFP4},
    [PQ_q8_1] = {
        .name = "q8_1", .ggml_type = 9, .size = 32, .bytes = Q8_1_BYTES, .group = 32,
        .scales = {.type = SCALE_FLOAT16, .at = 0},
        .codes = {.low = {.at = Q8_1_CODES_AT, .bits = 8, .run = 32}, .zero_point = 128}},
    [PQ_q8_k] = {
        .name = "q8_k", .ggml_type = 15, .size = 256, .bytes = Q8_K_BYTES, .group = 256,
        .scales = {.type = SCALE_FLOAT32, .at = 0},
        .codes = {.low = {.at = Q8_K_CODES_AT, .bits = 8, .run = 256}, .zero_point = 128}},
    [PQ_iq1_32] = DECODED_GRID(32, iq1_codebook),
    [PQ_iq1_16] = DECODED_GRID(16, iq1_codebook),
    [PQ_iq2_32] = DECODED_GRID(32, iq2_codebook),
    [PQ_iq2_16] = DECODED_GRID(16, iq2_codebook),
    [PQ_iq3_xxs_32] = DECODED_GRID(32, iq3_xxs_codebook),
    [PQ_iq3_s_32] = DECODED_GRID(32, iq3_s_codebook),
};
// clang-format on

INLINE bool is_activation_format(int format) { return format == PQ_q8_1 || format == PQ_q8_k; }
INLINE int bits_of(pq_numbers n) { return n.low.bits + n.high.bits; }
INLINE int top_of(pq_numbers n) { return (1 << bits_of(n)) - 1; }
INLINE bool has_offset(const pq_layout *f) { return f->scales.offset_at != 0; }
INLINE bool has_sub_scales(const pq_layout *f) { return f->scales.sub.low.bits || f->grid; }
INLINE bool has_e8m0_scale(const pq_layout *f) { return f->scales.type == SCALE_E8M0; }
INLINE bool has_ue4m3_scales(const pq_layout *f) { return f->scales.type == SCALE_UE4M3; }
INLINE int groups_of(const pq_layout *f) { return f->size / f->group; }
INLINE size_t row_bytes(const pq_layout *f, size_t columns) { return columns / f->size * f->bytes; }

// The part of a group that lies in one slice, and how many of those a slice has.
INLINE int slice_group(const pq_layout *f) { return f->group < SLICE ? f->group : SLICE; }
INLINE int groups_in_slice(const pq_layout *f) { return SLICE / slice_group(f); }

// The size of the most negative value, and of the most positive one. Adding the first makes values unsigned.
INLINE int negative_range(const pq_layout *f) {
    if (!f->codebook) return f->codes.zero_point;
    int range = 0;
    EACH(code, top_of(f->codes) + 1) range = max_int(range, -f->codebook[code]);
    return range;
}
INLINE int positive_range(const pq_layout *f) {
    if (!f->codebook) return top_of(f->codes) - f->codes.zero_point;
    int range = 0;
    EACH(code, top_of(f->codes) + 1) range = max_int(range, f->codebook[code]);
    return range;
}

// Whether the values need all 8 bits of a byte.
INLINE bool is_wide(const pq_layout *f) { return negative_range(f) + positive_range(f) > 127; }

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

INLINE bool subs_have_high_bits(const pq_layout *f) {
    return f->scales.sub.high.bits || f->scales.sub_packing == SUBS_IN_12_BYTES;
}

// The low or high part of a sub-scale or a min. SUBS_IN_12_BYTES keeps sub-scales s and mins m like this,
// for j from 0 to 3:
//     byte j      | s[j + 4] >> 4 : 2 | s[j] : 6 |
//     byte 4 + j  | m[j + 4] >> 4 : 2 | m[j] : 6 |
//     byte 8 + j  | m[j + 4] : 4 | s[j + 4] : 4 |
INLINE pq_field sub_field(const pq_layout *f, int index, bool high) {
    const pq_numbers sub = f->scales.sub;
    if (f->scales.sub_packing == SUBS_IN_PLANES) return field_of(high ? sub.high : sub.low, index);
    const int at = sub.low.at + index % 4, list = index / 8;
    if (index % 8 < 4) return (pq_field){at + 4 * list, 0, high ? 0 : 6};
    return high ? (pq_field){at + 4 * list, 6, 2} : (pq_field){at + 8, 4 * list, 4};
}
