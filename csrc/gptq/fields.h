// Between each format's blocks and GPTQ's kernel, which knows no format.
#pragma once
#include "codebooks/scalar/reference.h"
#include "group.h"

typedef union {
    pq_fields plain;
    pq_grid_fields grid;
} open_block;

INLINE void take_apart(int format, const uint8_t *bytes, open_block *block) {
    if (pq_layouts[format].grid)
        pq_read_grid_block(pq_layouts[format].grid, bytes, &block->grid);
    else
        pq_read_block(format, bytes, &block->plain);
}

INLINE void put_together(int format, const open_block *block, uint8_t *bytes) {
    if (pq_layouts[format].grid)
        pq_write_grid_block(pq_layouts[format].grid, &block->grid, bytes);
    else
        pq_write_block(format, &block->plain, bytes);
}

// ---- Formats that round each weight by itself

static void describe_levels(const pq_layout *f, pq_gptq_levels *l, uint8_t code_of_level[256]) {
    const int zero_point = f->codes.zero_point;
    const int top = f->quantizer == QUANTIZER_TERNARY ? 2 : top_of(f->codes);
    for (int code = top; code >= 0; code--)
        code_of_level[(uint8_t)(f->codebook ? f->codebook[code] : code - zero_point)] = (uint8_t)code;
    l->low = (float)-zero_point, l->high = (float)(top - zero_point);
    if (!f->codebook) return;
    for (int level = INT8_MIN; level <= INT8_MAX; level++)
        if (memchr(f->codebook, level, top + 1)) l->codebook[l->codebook_size++] = (float)level;
    l->low = l->codebook[0], l->high = l->codebook[l->codebook_size - 1];
}

static pq_gptq_storable storable_scales(const pq_layout *f) {
    const pq_numbers sub = f->scales.sub;
    if (has_sub_scales(f))
        return (pq_gptq_storable){
            .low = (float)-sub.zero_point, .high = (float)(top_of(sub) - sub.zero_point), .bits = 24};
    pq_gptq_storable floats = {.low = -65504 * 0x1p24f, .high = 65504 * 0x1p24f, .bits = 11};
    if (has_ue4m3_scales(f)) floats = (pq_gptq_storable){.high = 224 * 0x1p10f, .bits = 4};
    for (int row = 0; row < GPTQ_ROWS; row++) floats.unit[row] = has_ue4m3_scales(f) ? 0x1p-10f : 0x1p-24f;
    return floats;
}

// The inverse of pq_from_ue4m3.
INLINE uint8_t ue4m3_of(float scale) {
    if (scale < 0x1p-7f) return (uint8_t)(scale * 0x1p10f);
    return (uint8_t)((read_u32(&scale) >> 20) - ((127 - 8) << 3));
}

INLINE void read_scales(const pq_layout *f, const pq_fields *block, int group, pq_gptq_levels *l, int row) {
    l->scale[row] = pq_group_scale(f, block, group), l->offset[row] = pq_group_offset(f, block, group);
    if (has_sub_scales(f))
        l->scales.unit[row] = pq_from_half(block->scale), l->offsets.unit[row] = -pq_from_half(block->offset);
}

INLINE void write_scales(const pq_layout *f, const pq_gptq_levels *l, int row, pq_fields *block, int group) {
    if (has_sub_scales(f)) {
        const long multiple = lrintf(l->scale[row] * inverse(l->scales.unit[row]));
        block->sub_scales[group] = (uint8_t)(multiple + f->scales.sub.zero_point);
        block->sub_offsets[group] = (uint8_t)lrintf(l->offset[row] * inverse(l->offsets.unit[row]));
    } else if (has_ue4m3_scales(f)) {
        block->sub_scales[group] = ue4m3_of(l->scale[row]);
    } else {
        block->scale = pq_to_half(l->scale[row]), block->offset = pq_to_half(l->offset[row]);
    }
}

// ---- Formats that store codewords

static void describe_grid(const pq_grid_format *f, pq_gptq_codewords *c) {
    c->format = f, c->grid = pq_grid_of(f->grid);
    const int half_points = dimensions_of(f) == 8 ? 81 : 64;
    for (int i = 0; i < c->grid->size; i++) {
        const int number = number_of_point(dimensions_of(f), c->grid->points[i]);
        c->halves[i][0] = (uint8_t)(number % half_points), c->halves[i][1] = (uint8_t)(number / half_points);
    }
}

INLINE void write_codewords(const pq_gptq_group *g, int row, pq_grid_fields *block, int group) {
    const pq_gptq_codewords *c = &g->codewords;
    const int in_octet = OCTET / dimensions_of(c->format);
    block->sub_scales[group] = (uint16_t)c->sub_scale[row];
    for (int o = 0; o < g->size / OCTET; o++) {
        const int octet = g->plan->order[g->first + OCTET * o] % GRID_BLOCK / OCTET;
        for (int i = 0; i < in_octet; i++)
            block->indices[octet * in_octet + i] = (uint16_t)c->indices[o][i][row];
        block->signs[octet * OCTET / weights_per_sign_field(c->format)] = (uint16_t)c->signs[o][row];
    }
}

// ---- Either

static void describe_format(const pq_layout *f, pq_gptq_group *g, uint8_t code_of_level[256]) {
    if (f->grid) {
        describe_grid(f->grid, &g->codewords);
        return;
    }
    describe_levels(f, &g->levels, code_of_level);
    g->levels.has_offset = has_offset(f);
    g->levels.scales = g->levels.offsets = storable_scales(f);
}

INLINE void read_group(const pq_layout *f, const open_block *block, int group, pq_gptq_group *g, int row) {
    if (!f->grid) {
        read_scales(f, &block->plain, group, &g->levels, row);
        return;
    }
    g->codewords.unit[row] = pq_from_half(block->grid.scale) * f->grid->unit;
    g->codewords.sub_scale[row] = block->grid.sub_scales[group];
}

INLINE void write_group(const pq_layout *f, const pq_gptq_group *g, int row, const uint8_t code_of_level[256],
                        open_block *block, int group) {
    if (f->grid) {
        write_codewords(g, row, &block->grid, group);
        return;
    }
    const int *order = g->plan->order + g->first;
    for (int j = 0; j < f->group; j++)
        block->plain.codes[order[j] & (f->size - 1)] = code_of_level[(uint8_t)(int)g->levels.chosen[j][row]];
    if (g->plan->trial_count) write_scales(f, &g->levels, row, &block->plain, group);
}
