// A planned product with its memory, through which each M-block is quantized and then multiplied.
#pragma once
#include "plan.h"

enum { M_BLOCK_BYTES = 4 << 20 }; // of quantized activations; each M-block reads the weights once

typedef struct {
    pq_plan plan;
    pq_dtype dtype;
    float static_scale; // 0 for a scale per block
    int threads;

    void *memory;
    uint8_t *x; // quantized inputs, plan.x_stride apart
    uint8_t *scratch;
    pq_token *tokens; // for the caller to fill, as are the tasks
    pq_task *tasks;
} pq_product;

// Allocates for so many at a time. Returns false if there is no memory; otherwise the caller frees `memory`.
bool pq_allocate_product(pq_product *product, size_t inputs, size_t tokens, size_t tasks);

// Quantizes `count` rows of `source`, from `first` on, into x.
void pq_quantize_inputs(const pq_product *product, const void *source, size_t first, size_t count);

// Runs the first `count` tasks as one threaded job.
void pq_run_tasks(const pq_product *product, size_t count);
