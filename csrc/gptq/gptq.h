// GPTQ: rounding with error feedback. Part of the cffi cdef.
#pragma once

// What all the rows of a matrix share. Columns are listed in the order of rounding, which keeps each scale
// group together.
typedef struct {
    int format;
    size_t columns;
    const int *order;    // [columns] where each column is in a row
    const float *factor; // [columns][columns] the share of column i's error that a later column j takes on is
                         // at [j][i]
    const float *costs;  // [columns] the price of each column's squared distance from its target
    int trial_count;     // 0 keeps the scales that the blocks have; for levels.h, a multiple of 4
    const float *trials; // [trial_count][2] what levels.h or codewords.h makes scales from
} pq_gptq_plan;

// Rewrites `data`, which holds `x` already quantized. Returns 0 if there was no memory for scratch.
int pq_gptq(int isa, const pq_gptq_plan *plan, const float *x, size_t rows, void *data, int threads);
