// Causal attention in float32, for scoring whole chunks of text.
#pragma once

// Strides count floats. Each token's `size` values are contiguous.
typedef struct {
    float *data;
    size_t heads, head_stride, token_stride, size;
} pq_heads;

// out = softmax(scale * queries keys^T) values, where a token sees only itself and those before it.
// Consecutive heads of `queries` share a head of `keys` and `values`. Returns 0 if there was no memory.
int pq_attention(int isa, const pq_heads *queries, const pq_heads *keys, const pq_heads *values,
                 const pq_heads *out, size_t tokens, float scale, int threads);
