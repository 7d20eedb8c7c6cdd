// Reads, writes and decodes the blocks of the grid formats.
#include "group.h"

// Adds each number of `list` to `numbers`, from their bit `from` up.
static void read_list(pq_bit_list list, const uint8_t *block, int count, int from, uint16_t *numbers) {
    for (int i = 0; list.bits && i < count; i++) {
        const int at = bit_position(list, i);
        const int pair = at % 8 + list.bits > 8 ? read_u16(block + at / 8) : block[at / 8];
        numbers[i] |= (uint16_t)((pair >> at % 8 & ((1 << list.bits) - 1)) << from);
    }
}

static void write_list(pq_bit_list list, uint8_t *block, int count, int from, const uint16_t *numbers) {
    for (int i = 0; list.bits && i < count; i++) {
        const int at = bit_position(list, i), pair = (numbers[i] >> from & ((1 << list.bits) - 1)) << at % 8;
        block[at / 8] |= (uint8_t)pair;
        if (pair >> 8) block[at / 8 + 1] |= (uint8_t)(pair >> 8);
    }
}

void pq_read_grid_block(const pq_grid_format *f, const uint8_t *block, pq_grid_fields *fields) {
    const int codewords = GRID_BLOCK / dimensions_of(f);
    uint16_t nibbles[4] = {0};
    memset(fields, 0, sizeof *fields);
    read_list(f->scale, block, 4, 0, nibbles);
    for (int i = 0; i < 4; i++) fields->scale |= (uint16_t)(nibbles[i] << 4 * i);
    read_list(f->sub_scales, block, GRID_BLOCK / f->group, 0, fields->sub_scales);
    read_list(f->index_low, block, codewords, 0, fields->indices);
    read_list(f->index_high, block, codewords, f->index_low.bits, fields->indices);
    read_list(f->signs, block, GRID_BLOCK / weights_per_sign_field(f), 0, fields->signs);
    for (int i = 0; f->sign_rule == EVEN_SIGNS && i < GRID_BLOCK / 8; i++)
        for (int bit = 0; bit < 7; bit++) fields->signs[i] ^= (fields->signs[i] >> bit & 1) << 7;
}

void pq_write_grid_block(const pq_grid_format *f, const pq_grid_fields *fields, uint8_t *block) {
    const int codewords = GRID_BLOCK / dimensions_of(f);
    const uint16_t nibbles[4] = {fields->scale, fields->scale >> 4, fields->scale >> 8, fields->scale >> 12};
    memset(block, 0, f->bytes);
    write_list(f->scale, block, 4, 0, nibbles);
    write_list(f->sub_scales, block, GRID_BLOCK / f->group, 0, fields->sub_scales);
    write_list(f->index_low, block, codewords, 0, fields->indices);
    write_list(f->index_high, block, codewords, f->index_low.bits, fields->indices);
    write_list(f->signs, block, GRID_BLOCK / weights_per_sign_field(f), 0, fields->signs);
}

void pq_decode_grid_block(const pq_grid_format *f, const uint8_t *block, pq_fields *fields) {
    const pq_grid *grid = pq_grid_of(f->grid);
    const int n = grid->dimensions;
    pq_grid_fields stored;
    pq_read_grid_block(f, block, &stored);
    fields->scale = stored.scale;
    for (int g = 0; g < GRID_BLOCK / f->group; g++)
        fields->sub_scales[g] = (uint8_t)(2 * stored.sub_scales[g] + 1);
    for (int c = 0; c < GRID_BLOCK / n; c++) {
        const pq_point point = grid->points[stored.indices[c]];
        const int field = stored.signs[c * n / weights_per_sign_field(f)];
        const int signs = f->sign_rule == SHIFT_SIGNS ? 255 * field : field >> c * n % 8;
        for (int i = 0, width = field_width(n); i < n; i++)
            fields->codes[c * n + i] =
                (uint8_t)((point >> width * i & (width - 1)) + (signs >> i & 1) * GRID_SIGN);
    }
}

void pq_choose_grid_fields(const pq_grid_format *f, pq_method method, const float *x, const float *importance,
                           pq_grid_fields *fields) {
    const int n = dimensions_of(f);
    int levels[GRID_BLOCK] = {0};
    memset(fields, 0, sizeof *fields);
    fields->scale = pq_to_half(method == PQ_RMSE ? pq_search_grid_rmse(f, x, importance, levels, fields)
                                                 : pq_search_grid_as_ggml(f, x, importance, levels, fields));
    for (int c = 0; c < GRID_BLOCK / n; c++)
        fields->indices[c] = (uint16_t)pq_grid_of(f->grid)->index_of[number_of(n, levels + c * n)];
}

int pq_grid_levels(int format, uint8_t *levels) {
    const pq_grid *grid = pq_grid_of(pq_layouts[format].grid->grid);
    const int n = grid->dimensions;
    for (int at = 0; at < grid->size * n; at++)
        levels[at] = (uint8_t)level_at(n, grid->points[at / n], at % n);
    return grid->size * n;
}
