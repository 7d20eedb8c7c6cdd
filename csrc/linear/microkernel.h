// What the matrix product asks of an ISA: panels of weights, quantized activations, and microkernels.
#pragma once
#include "formats.h"
#include "pyquant.h"

// ---- Panels
//
// A panel is `lanes` rows, interleaved so that one vector holds the same 4-byte word of every row. Where a
// block's size is not a multiple of 4, its tail bytes are its scale. For a block of q4_0, with rows a to d:
//     | a.d b.d c.d d.d | a.word0 b.word0 c.word0 d.word0 | a.word1 b.word1 c.word1 d.word1 | ...
// So what was at byte i of each row's block starts at byte i * lanes of the panel's.

INLINE int tail_bytes(const pq_layout *f) { return f->bytes % 4; }
INLINE int words_of(const pq_layout *f) { return f->bytes / 4; }
INLINE int words_at(const pq_layout *f) { return f->scales.at == 0 ? tail_bytes(f) : 0; }

enum { MAX_LANES = 16, PACK_OVERREAD = 16 };

typedef struct {
    // Interleaves `blocks` blocks of `lanes` rows. Reads up to PACK_OVERREAD bytes past a row.
    void (*pack)(const uint8_t *rows, size_t stride, size_t blocks, uint8_t *panel);
    void (*unpack)(const uint8_t *panel, size_t blocks, uint8_t *rows, size_t stride);
} pq_packer;

// ---- Activation formats, which do the job of ggml's vec_dot_type
//
// A token is quantized to int8 codes in -127..127, and stored as one record for each group of weights:
//     | codes [group] | signs [group], if they are split off | sums, 4 bytes each | float32 scale |

// The columns that share a scale by default. As in ggml, a superblock with integer sub-scales gets one, so
// that its whole sum can be formed in integers.
INLINE int activation_block(const pq_layout *f) {
    return has_sub_scales(f) && f->size == MAX_BLOCK ? MAX_BLOCK : SLICE;
}

typedef enum {
    // What the integer sum over each run of columns starts from: minus the weights' zero point times the sum
    // of the codes, plus `start_bits`.
    SUMS_START,
    // For weights with an offset: the sum of the group's codes times the scale, as one float32.
    SUMS_SCALED,
    // For weights with a min for each group: the sums of the codes, in bytes, so that they are multiplied by
    // mins as codes are by weights. Each sum is 64 * high + low. Four groups make a word of low digits and
    // one
    // of high digits, and min_digits_at says in which records those are.
    SUMS_IN_DIGITS,
} pq_activation_sums;

typedef struct {
    int block; // columns that share a scale
    int group; // columns in a record
    int run;   // columns that a microkernel sums before it has to widen the sum
    // Each code is stored as its size, and a sign byte of 0 or 0xff for the microkernel to xor with the
    // weight. As w * x = ~w * |x| + |x| for a negative x, a group's one sum then holds the sizes of its
    // negative codes.
    bool splits_signs;
    pq_activation_sums sums;
    int zero_point;
    uint32_t start_bits;
    bool along_row; // no records: `lanes` slices at a time, as vectors (row_activations, in activations.h)
} pq_activation_format;

INLINE int sums_at(pq_activation_format a) { return (1 + a.splits_signs) * a.group; }
INLINE int scale_at(pq_activation_format a) {
    return sums_at(a) + 4 * (a.sums == SUMS_START ? a.group / a.run : 1);
}
INLINE int record_bytes(pq_activation_format a) { return scale_at(a) + 4; }
INLINE int slice_bytes(pq_activation_format a) {
    return a.along_row ? SLICE + 12 : SLICE / a.group * record_bytes(a);
}

// From the start of a block's records, for groups 4 * word to 4 * word + 3.
INLINE int min_digits_at(pq_activation_format a, int word, int digit) {
    return (word * a.group / 8 + digit) * slice_bytes(a) + sums_at(a);
}

// Quantizes one token. `out` starts a cache line, and has room for a multiple of `lanes` slices. A
// static_scale of 0 gives each block its own scale.
typedef void pq_activation_quantizer(const pq_activation_format *format, const uint8_t *x, pq_dtype dtype,
                                     size_t columns, float static_scale, uint8_t *out);

typedef struct {
    pq_activation_quantizer *quantize; // NULL for float32 activations
    pq_activation_format format;
} pq_activation_input;

// ---- Microkernels

enum { MAX_TILE_PANELS = 4, MAX_TILE_TOKENS = 12 };

typedef struct {
    const uint8_t *x; // its records, or its floats
    float *y;         // its row of the result
} pq_token;

// One call of a microkernel: some panels times some tokens, over `columns`. All microkernels of a pq_gemm add
// in the same order, so the bits do not depend on how the work was cut up. They read all of their y before
// they write any, so a token or a panel may be given twice to fill a tile.
typedef struct {
    const pq_layout *f;
    int zero_point; // of the codes in int8 panels; this and `f` are for microkernels that serve every format
    size_t columns;
    const uint8_t *w; // packed panels, or int8 ones
    size_t w_stride;  // bytes to the next panel
    const pq_token *tokens;
    size_t x_offset;      // bytes into each token's x
    size_t row, row_step; // the first panel's first row, and rows to the next panel
    bool accumulates;     // adds to y, which holds the sum over earlier columns
    const float *bias;    // one for each row, or NULL; not used by a tile that accumulates
    const uint8_t *ahead; // weights that will be wanted soon: prefetched along the way, and never read
    size_t ahead_stride;  // bytes to the next panel's
    size_t ahead_step;    // bytes to go on by for each block
} pq_tile;

typedef struct {
    int panels, tokens;
    void (*run)(const pq_tile *tile);
    const char *name; // of that function
} pq_microkernel;

// Unpacks one panel to int8 codes and wide scales, at the start of a cache line.
typedef void pq_int8_unpacker(const uint8_t *panel, size_t columns, uint8_t *out);

// A product of panels and tokens. Each list has the most tokens first, and ends with an empty entry.
typedef struct {
    pq_activation_input input;
    // For a few tokens: these unpack codes in registers. NULL if there are none.
    const pq_microkernel *packed_microkernels;
    // From `int8_panel_from` tokens on, each K-block of a panel is unpacked to int8 once, for these.
    const pq_microkernel *int8_panel_microkernels;
    pq_int8_unpacker *unpack_to_int8;
    int int8_panel_from;
    int k_block;          // columns, roughly: rows are cut into equal parts
    int int8_panel_bytes; // for MAX_BLOCK columns
    int zero_point;       // of the codes in int8 panels
} pq_gemm;

// One token times rows in ggml's layout, with no panels.
typedef struct {
    pq_activation_input input;
    // y[row] = bias[row] + the row times x. `bias` may be NULL. Reads on as far as `end`.
    void (*run)(const uint8_t *w, size_t rows, size_t columns, const uint8_t *end, const uint8_t *x,
                const float *bias, float *y);
    const char *name;
} pq_matvec;
