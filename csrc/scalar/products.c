// Decoding, and products of what was decoded, summed in float64.
#include "codebooks/scalar/reference.h"
#include "threads.h"

#include <stdlib.h>

float pq_group_scale(const pq_layout *f, const pq_fields *block, int group) {
    if (f->scales.type == SCALE_FLOAT32) return block->float32_scale;
    if (has_e8m0_scale(f)) return ldexpf(1, block->scale - 128);
    if (has_ue4m3_scales(f)) return pq_from_ue4m3(block->sub_scales[group]);
    const float scale = pq_from_half(block->scale);
    if (f->grid) return scale * f->grid->unit * block->sub_scales[group];
    return has_sub_scales(f) ? scale * (float)(block->sub_scales[group] - f->scales.sub.zero_point) : scale;
}

float pq_group_offset(const pq_layout *f, const pq_fields *block, int group) {
    const float offset = pq_from_half(block->offset);
    return has_sub_scales(f) ? -(offset * block->sub_offsets[group]) : offset;
}

void pq_reference_dequantize(int format, const uint8_t *data, size_t blocks, float *out) {
    const pq_layout *f = &pq_layouts[format];
    for (size_t b = 0; b < blocks; b++) {
        pq_fields block;
        pq_read_block(format, data + b * f->bytes, &block);
        for (int g = 0; g < groups_of(f); g++) {
            const float scale = pq_group_scale(f, &block, g), offset = pq_group_offset(f, &block, g);
            for (int i = g * f->group; i < (g + 1) * f->group; i++) {
                const int code = block.codes[i];
                const float value =
                    scale * (float)(f->codebook ? f->codebook[code] : code - f->codes.zero_point);
                write_f32(out++, has_offset(f) ? value + offset : value);
            }
        }
    }
}

void pq_split_blocks(int format, const void *data, size_t blocks, uint8_t *codes, float *scales,
                     float *offsets) {
    const pq_layout *f = &pq_layouts[format];
    for (size_t b = 0; b < blocks; b++) {
        pq_fields block;
        pq_read_block(format, (const uint8_t *)data + b * f->bytes, &block);
        memcpy(codes + b * f->size, block.codes, f->size);
        for (int g = 0; g < groups_of(f); g++) {
            *scales++ = pq_group_scale(f, &block, g);
            *offsets++ = pq_group_offset(f, &block, g);
        }
    }
}

static void decode(int format, const uint8_t *row, size_t first, size_t count, float *out) {
    if (format == FLOAT_ROW) {
        memcpy(out, row + first * sizeof(float), count * sizeof(float));
    } else {
        const pq_layout *f = &pq_layouts[format];
        pq_reference_dequantize(format, row + row_bytes(f, first), count / f->size, out);
    }
}

double pq_reference_dot(int format, const uint8_t *a, int b_format, const uint8_t *b, size_t columns) {
    double sum = 0;
    for (size_t first = 0; first < columns; first += MAX_BLOCK) {
        const size_t count = min_size(MAX_BLOCK, columns - first);
        float left[MAX_BLOCK], right[MAX_BLOCK];
        decode(format, a, first, count, left);
        decode(b_format, b, first, count, right);
        for (size_t i = 0; i < count; i++) sum += (double)left[i] * right[i];
    }
    return sum;
}

// Replaces a block of activations with what its int8 codes stand for. A NaN or infinity spoils all of it.
static void quantize_block(float *x, int count, float static_scale) {
    const float largest = fmaxf(fabsf(signed_absmax(count, x)), SMALLEST_ACTIVATION);
    const float multiplier = static_scale ? static_scale : 127 / largest;
    float scale = static_scale ? 1 / static_scale : largest / 127;
    for (int i = 0; i < count; i++)
        if (!isfinite(x[i])) scale = NAN;
    for (int i = 0; i < count; i++) x[i] = scale * nearest(x[i] * multiplier, -127, 127);
}

typedef struct {
    const pq_matrix *w;
    const float *x, *bias;
    float *y;
    size_t tokens;
} linear_job;

static void multiply_rows(void *context, size_t first, size_t count, int worker) {
    (void)worker;
    const linear_job *job = context;
    const pq_matrix *w = job->w;
    for (size_t row = first; row < first + count; row++) {
        const uint8_t *weights =
            (const uint8_t *)w->data + row * row_bytes(&pq_layouts[w->format], w->columns);
        for (size_t t = 0; t < job->tokens; t++) {
            const uint8_t *x = (const uint8_t *)(job->x + t * w->columns);
            const double sum = pq_reference_dot(w->format, weights, FLOAT_ROW, x, w->columns);
            write_f32(job->y + t * w->rows + row, (float)(job->bias ? sum + read_f32(job->bias + row) : sum));
        }
    }
}

int pq_reference_linear(const pq_matrix *w, const void *x, pq_dtype dtype, size_t tokens,
                        pq_activations activations, float static_scale, const float *bias, float *y,
                        int threads) {
    const size_t columns = w->columns;
    float *floats = malloc(tokens * columns * sizeof(float) + 1);
    if (!floats) return 0;
    pq_reference_widen(x, dtype, tokens * columns, floats);
    const size_t block = activations == PQ_INT8_PER_32 ? SLICE : activation_block(&pq_layouts[w->format]);
    for (size_t t = 0; t < tokens && activations != PQ_KEEP_FLOAT; t++)
        for (size_t at = 0; at < columns; at += block)
            quantize_block(floats + t * columns + at, (int)min_size(block, columns - at),
                           activations == PQ_INT8_STATIC ? static_scale : 0);
    linear_job job = {w, floats, bias, y, tokens};
    pq_parallel(multiply_rows, &job, w->rows, 1, threads);
    free(floats);
    return 1;
}
