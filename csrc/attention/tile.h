// The contract of the attention kernel.
#pragma once
#include "compiler.h"
#include "pyquant.h"

enum {
    ATTENTION_QUERIES = 48, // in one call: three vectors of 16 lanes, and a multiple of three narrower ones
    ATTENTION_KEYS = 64,    // between two rescalings of the result
    ATTENTION_ROWS = 4,     // keys, or dimensions of the result, in the microkernel
};

// One head of each.
typedef struct {
    pq_heads queries, keys, values, out;
    float scale;
} pq_attention_head;

INLINE size_t attention_scratch_floats(size_t key_size, size_t value_size) {
    return ATTENTION_QUERIES * (key_size + ATTENTION_KEYS + value_size + ATTENTION_ROWS);
}

// Writes the result for `count` queries, ATTENTION_QUERIES at most, from token `first` on.
typedef void pq_attention_kernel(const pq_attention_head *head, size_t first, size_t count, float *scratch);
pq_attention_kernel pq_attention_scalar;
