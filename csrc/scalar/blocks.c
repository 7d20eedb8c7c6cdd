// Where each format keeps its fields, spelled out. One walk per format serves reading and writing.
// In the diagrams, d is the scale and m the offset, both float16, and numbers in brackets are bytes.
#include "codebooks/scalar/reference.h"

typedef struct {
    bool reading;
    const uint8_t *from;
    uint8_t *to; // all zeros at first
} cursor;

// Bits `up`.. of `number` are the `count` bits at `shift` in `byte`.
INLINE void bits(cursor c, int byte, int shift, int count, uint8_t *number, int up) {
    const int mask = (1 << count) - 1;
    if (c.reading)
        *number |= (uint8_t)((c.from[byte] >> shift & mask) << up);
    else
        c.to[byte] |= (uint8_t)((*number >> up & mask) << shift);
}

// A two's complement byte, for a number that has 128 added.
INLINE void signed_byte(cursor c, int byte, uint8_t *number) {
    if (c.reading)
        *number = c.from[byte] ^ 0x80;
    else
        c.to[byte] = *number ^ 0x80;
}

INLINE void half(cursor c, int byte, uint16_t *value) {
    if (c.reading)
        *value = read_u16(c.from + byte);
    else
        write_u16(c.to + byte, *value);
}

// `count` bytes: byte j has code j in its low nibble and code j + count in its high one.
INLINE void nibbles(cursor c, int byte, int count, uint8_t *codes) {
    for (int j = 0; j < count; j++) {
        bits(c, byte + j, 0, 4, &codes[j], 0);
        bits(c, byte + j, 4, 4, &codes[j + count], 0);
    }
}

// `count` bytes: byte j has two bits each of codes j, j + count, j + 2 count and j + 3 count.
INLINE void bit_pairs(cursor c, int byte, int count, uint8_t *codes, int up) {
    for (int quarter = 0; quarter < 4; quarter++)
        for (int j = 0; j < count; j++) bits(c, byte + j, 2 * quarter, 2, &codes[quarter * count + j], up);
}

// `count` bytes: bit k of byte j belongs to code j + k count.
INLINE void single_bits(cursor c, int byte, int count, uint8_t *codes, int up) {
    for (int k = 0; k < 8; k++)
        for (int j = 0; j < count; j++) bits(c, byte + j, k, 1, &codes[k * count + j], up);
}

// | d | nibbles [16] |
INLINE void walk_q4_0(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    nibbles(c, 2, 16, b->codes);
}

// | d | m | nibbles [16] |
INLINE void walk_q4_1(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    half(c, 2, &b->offset);
    nibbles(c, 4, 16, b->codes);
}

// | d | fifth bits, in order [4] | nibbles [16] |
INLINE void walk_q5_0(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    for (int j = 0; j < 4; j++) single_bits(c, 2 + j, 1, b->codes + 8 * j, 4);
    nibbles(c, 6, 16, b->codes);
}

// | d | m | fifth bits, in order [4] | nibbles [16] |
INLINE void walk_q5_1(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    half(c, 2, &b->offset);
    for (int j = 0; j < 4; j++) single_bits(c, 4 + j, 1, b->codes + 8 * j, 4);
    nibbles(c, 8, 16, b->codes);
}

// | d | int8 [32] |
INLINE void walk_q8_0(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    for (int j = 0; j < 32; j++) signed_byte(c, 2 + j, &b->codes[j]);
}

// | sub-scale and sub-offset nibbles [16] | bit pairs [32] x 2 | d | m |
INLINE void walk_q2_k(cursor c, pq_fields *b) {
    for (int g = 0; g < 16; g++) {
        bits(c, g, 0, 4, &b->sub_scales[g], 0);
        bits(c, g, 4, 4, &b->sub_offsets[g], 0);
    }
    for (int i = 0; i < 2; i++) bit_pairs(c, 16 + 32 * i, 32, b->codes + 128 * i, 0);
    half(c, 80, &b->scale);
    half(c, 82, &b->offset);
}

// | third bits [32] | bit pairs [32] x 2 | sub-scale nibbles [8] | their top bit pairs [4] | d |
INLINE void walk_q3_k(cursor c, pq_fields *b) {
    single_bits(c, 0, 32, b->codes, 2);
    for (int i = 0; i < 2; i++) bit_pairs(c, 32 + 32 * i, 32, b->codes + 128 * i, 0);
    nibbles(c, 96, 8, b->sub_scales);
    bit_pairs(c, 104, 4, b->sub_scales, 4);
    half(c, 108, &b->scale);
}

// | d | m | 6-bit sub-scales and sub-offsets [12] |
INLINE void six_bit_header(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    half(c, 2, &b->offset);
    for (int g = 0; g < 4; g++) {
        bits(c, 4 + g, 0, 6, &b->sub_scales[g], 0);
        bits(c, 4 + g, 6, 2, &b->sub_scales[g + 4], 4);
        bits(c, 8 + g, 0, 6, &b->sub_offsets[g], 0);
        bits(c, 8 + g, 6, 2, &b->sub_offsets[g + 4], 4);
        bits(c, 12 + g, 0, 4, &b->sub_scales[g + 4], 0);
        bits(c, 12 + g, 4, 4, &b->sub_offsets[g + 4], 0);
    }
}

// | header [16] | nibbles [32] x 4 |
INLINE void walk_q4_k(cursor c, pq_fields *b) {
    six_bit_header(c, b);
    for (int i = 0; i < 4; i++) nibbles(c, 16 + 32 * i, 32, b->codes + 64 * i);
}

// | header [16] | fifth bits [32] | nibbles [32] x 4 |
INLINE void walk_q5_k(cursor c, pq_fields *b) {
    six_bit_header(c, b);
    single_bits(c, 16, 32, b->codes, 4);
    for (int i = 0; i < 4; i++) nibbles(c, 48 + 32 * i, 32, b->codes + 64 * i);
}

// | nibbles [64] x 2 | top bit pairs [32] x 2 | int8 sub-scales [16] | d |
INLINE void walk_q6_k(cursor c, pq_fields *b) {
    for (int i = 0; i < 2; i++) {
        nibbles(c, 64 * i, 64, b->codes + 128 * i);
        bit_pairs(c, 128 + 32 * i, 32, b->codes + 128 * i, 4);
    }
    for (int g = 0; g < 16; g++) signed_byte(c, 192 + g, &b->sub_scales[g]);
    half(c, 208, &b->scale);
}

INLINE void walk_iq4_nl(cursor c, pq_fields *b) { walk_q4_0(c, b); }

// | d | sub-scales' top bit pairs, in order [2] | their nibbles, in order [4] | nibbles [16] x 8 |
INLINE void walk_iq4_xs(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    for (int j = 0; j < 2; j++) bit_pairs(c, 2 + j, 1, b->sub_scales + 4 * j, 4);
    for (int j = 0; j < 4; j++) nibbles(c, 4 + j, 1, b->sub_scales + 2 * j);
    for (int g = 0; g < 8; g++) nibbles(c, 8 + 16 * g, 16, b->codes + 32 * g);
}

// | exponent [1] | nibbles [16] |
INLINE void walk_mxfp4(cursor c, pq_fields *b) {
    uint8_t exponent = (uint8_t)b->scale;
    bits(c, 0, 0, 8, &exponent, 0);
    b->scale = exponent;
    nibbles(c, 1, 16, b->codes);
}

// | d | bit pairs, in order [16] |
INLINE void walk_q2_0(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    for (int j = 0; j < 16; j++) bit_pairs(c, 2 + j, 1, b->codes + 4 * j, 0);
}

// | d | nibbles [8] |
INLINE void walk_q4_2(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    nibbles(c, 2, 8, b->codes);
}

// | d | m | nibbles [8] |
INLINE void walk_q4_3(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    half(c, 2, &b->offset);
    nibbles(c, 4, 8, b->codes);
}

// | d | bit pairs [8] | third bits [4] |
INLINE void walk_q3_0(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    bit_pairs(c, 2, 8, b->codes, 0);
    single_bits(c, 10, 4, b->codes, 2);
}

// `count` bytes: byte j has codes j, j + count and so on as the digits of a fraction in base 3, rounded up to
// 256ths.
INLINE void trits(cursor c, int byte, int count, int digits, uint8_t *codes) {
    for (int j = 0; j < count; j++) {
        if (c.reading) {
            for (int k = 0, rest = c.from[byte + j]; k < digits; k++, rest = 3 * rest % 256)
                codes[k * count + j] = (uint8_t)(3 * rest / 256);
        } else {
            int number = 0;
            for (int k = 0; k < 5; k++) number = 3 * number + (k < digits ? codes[k * count + j] : 0);
            c.to[byte + j] = (uint8_t)((256 * number + 242) / 243);
        }
    }
}

// | five trits each [32] | five trits each [16] | four trits each [4] | d |
INLINE void walk_tq1_0(cursor c, pq_fields *b) {
    trits(c, 0, 32, 5, b->codes);
    trits(c, 32, 16, 5, b->codes + 160);
    trits(c, 48, 4, 4, b->codes + 240);
    half(c, 52, &b->scale);
}

// | bit pairs [32] x 2 | d |
INLINE void walk_tq2_0(cursor c, pq_fields *b) {
    for (int i = 0; i < 2; i++) bit_pairs(c, 32 * i, 32, b->codes + 128 * i, 0);
    half(c, 64, &b->scale);
}

// | d | bits, in order [16] |
INLINE void walk_q1_0(cursor c, pq_fields *b) {
    half(c, 0, &b->scale);
    for (int j = 0; j < 16; j++) single_bits(c, 2 + j, 1, b->codes + 8 * j, 0);
}

// | each group's scale [4] | nibbles [8] x 4 |
INLINE void walk_nvfp4(cursor c, pq_fields *b) {
    for (int g = 0; g < 4; g++) {
        bits(c, g, 0, 8, &b->sub_scales[g], 0);
        nibbles(c, 4 + 8 * g, 8, b->codes + 16 * g);
    }
}

// A grid format can only be read this way. codebooks/scalar/grid_blocks.c has its own reader and writer.
INLINE void walk(int format, cursor c, pq_fields *fields) {
#define WALK(name)                                                                                           \
    case PQ_##name: walk_##name(c, fields); break;
    switch (format) {
        PQ_PLANE_FORMATS(WALK)
        PQ_DIRECT_FORMATS(WALK)
    default:
        if (c.reading) pq_decode_grid_block(pq_layouts[format].grid, c.from, fields);
    }
}

void pq_read_block(int format, const uint8_t *block, pq_fields *fields) {
    memset(fields, 0, offsetof(pq_fields, codes) + pq_layouts[format].size);
    if (is_activation_format(format))
        pq_read_activation_block(format, block, fields);
    else
        walk(format, (cursor){true, block, NULL}, fields);
}

void pq_write_block(int format, const pq_fields *fields, uint8_t *block) {
    pq_fields copy = *fields;
    memset(block, 0, pq_layouts[format].bytes);
    walk(format, (cursor){false, NULL, block}, &copy);
}
