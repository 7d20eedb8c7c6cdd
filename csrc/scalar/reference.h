// The scalar reference: plain C, one number at a time. It defines the right answer for every other ISA.
#pragma once
#include "kernels.h"
#include "search_constants.h"

#include <math.h>

// A block with its fields laid side by side. Codes and sub-scales are as stored: unsigned, zero not
// taken off.
typedef struct {
    uint16_t scale, offset;
    float float32_scale; // q8_k's
    uint8_t sub_scales[MAX_GROUPS], sub_offsets[MAX_GROUPS];
    uint8_t codes[MAX_BLOCK];
} pq_fields;

// blocks.c
void pq_read_block(int format, const uint8_t *block, pq_fields *fields);
void pq_write_block(int format, const pq_fields *fields, uint8_t *block);

// activation_blocks.c. A quantizer returns whether its block's scales are finite.
void pq_read_activation_block(int format, const uint8_t *block, pq_fields *fields);
bool pq_quantize_q8_1_block(const float *x, uint8_t *block);
bool pq_quantize_q8_k_block(const float *x, uint8_t *block);
double pq_reference_dot_q8_1(int format, const uint8_t *a, const uint8_t *b, size_t columns);

// floats.c
float pq_from_half(uint16_t half);
uint16_t pq_to_half(float value);
void pq_reference_widen(const uint8_t *x, pq_dtype dtype, size_t count, float *out);
void pq_reference_narrow(const float *x, size_t count, uint8_t *out, pq_dtype dtype);

// methods.c and superblocks.c. `importance` is this block's, or NULL; `row_power` is its row's mean square.
void pq_choose_fields(const pq_layout *f, const pq_rule *rule, const float *x, const float *importance,
                      float row_power, pq_fields *out);
void pq_choose_superblock(const pq_layout *f, const float *x, const float *importance, pq_fields *out);
void pq_choose_iq4(const pq_layout *f, const float *x, const float *importance, pq_fields *out);

// least_error.c. `w` says how much each weight's error counts.
float pq_block_error(const pq_layout *f, const pq_fields *block, const float *x, const float *w,
                     bool absolute);
void pq_choose_least_error(const pq_layout *f, bool absolute, const float *x, const float *w, pq_fields *out);

// searches.c: ggml's searches over n values with weights w. Each returns the scale that it found.
float pq_search_scale(int n, int zero_point, const float *x, const float *w, uint8_t *codes);
float pq_search_scale_and_offset(int n, int top, pq_offset_tries tries, const float *x, const float *w,
                                 uint8_t *codes, float *offset);
float pq_search_by_refining(int n, int zero_point, const float *x, const float *w, uint8_t *codes);
float pq_search_sub_scales(int n, int top, const float *x, const float *w, uint8_t *codes);
float pq_search_codebook(int n, const int8_t *codebook, const float *x, const float *w);
int pq_nearest_in_codebook(const int8_t *codebook, float value);

// products.c
float pq_group_scale(const pq_layout *f, const pq_fields *block, int group);
float pq_group_offset(const pq_layout *f, const pq_fields *block, int group);
void pq_reference_dequantize(int format, const uint8_t *data, size_t blocks, float *out);
double pq_reference_dot(int format, const uint8_t *a, int b_format, const uint8_t *b, size_t columns);
int pq_reference_linear(const pq_matrix *w, const void *x, pq_dtype dtype, size_t tokens,
                        pq_activations activations, float static_scale, const float *bias, float *y,
                        int threads);

// A NaN goes to the low end, as in the vector kernels.
INLINE float clamp(float v, float low, float high) { return !(v > low) ? low : v < high ? v : high; }
INLINE float nearest(float v, int low, int high) { return rintf(clamp(v, (float)low, (float)high)); }
INLINE float as_stored(float scale) { return pq_from_half(pq_to_half(scale)); }

// 1 / scale, or 0 where that is not finite.
INLINE float inverse(float scale) { return fabsf(1 / scale) < INFINITY ? 1 / scale : 0; }

// The first value of the largest magnitude, with its sign. +0 if all are zero.
INLINE float signed_absmax(int n, const float *x) {
    float absmax = 0;
    for (int i = 0; i < n; i++)
        if (fabsf(x[i]) > fabsf(absmax)) absmax = x[i];
    return absmax;
}

INLINE void range_of(int n, const float *x, float *min, float *max) {
    *min = *max = x[0];
    for (int i = 1; i < n; i++) {
        if (x[i] < *min) *min = x[i];
        if (x[i] > *max) *max = x[i];
    }
}

INLINE float sum_of_squares(int n, const float *x) {
    float sum = 0;
    for (int i = 0; i < n; i++) sum += x[i] * x[i];
    return sum;
}

// ggml's blend of importance and size, as weights for a search.
INLINE void weigh(int n, const float *x, const float *importance, float power, float *w) {
    for (int i = 0; i < n; i++) w[i] = importance[i] * sqrtf(power + x[i] * x[i]);
}
