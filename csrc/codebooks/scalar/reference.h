// The scalar reference for the formats whose kernels are in this folder.
#pragma once
#include "scalar/reference.h"

// A block of a grid format, with its fields laid side by side.
typedef struct {
    uint16_t scale;
    uint16_t sub_scales[GRID_BLOCK / 16];
    uint16_t indices[GRID_BLOCK / 4];
    // For each 8 weights, bit i is weight i's sign; under EVEN_SIGNS, bit 7 is not written, and is worked out
    // on reading. Under SHIFT_SIGNS, one bit for each shift group.
    uint16_t signs[GRID_BLOCK / 8];
} pq_grid_fields;

// grid_blocks.c
void pq_read_grid_block(const pq_grid_format *f, const uint8_t *block, pq_grid_fields *fields);
void pq_write_grid_block(const pq_grid_format *f, const pq_grid_fields *fields, uint8_t *block);

// The same block with a code for each weight, and each sub-scale as the factor that it stands for.
void pq_decode_grid_block(const pq_grid_format *f, const uint8_t *block, pq_fields *fields);
// `importance` is this block's, or NULL.
void pq_choose_grid_fields(const pq_grid_format *f, pq_method method, const float *x, const float *importance,
                           pq_grid_fields *fields);

// direct.c
float pq_from_ue4m3(uint8_t byte);
void pq_choose_ternary(const float *x, pq_fields *fields);
void pq_choose_signs(const float *x, pq_fields *fields);
void pq_choose_nvfp4(const float *x, pq_fields *fields);
