// Rounding with error feedback. Part of the cffi cdef.
#pragma once

// One scale group of every row. Its n columns are rounded one after another, and listed in that order.
typedef struct {
    size_t group;       // which group of the row
    const int *places;  // [n] where each column is in the group
    const float *costs; // [n] the price of each column's squared error
    const float *carry; // [n][n] the share of column i's error that a later column j takes on
    const float *goals; // [rows][n] what each weight should be, given the errors of earlier groups
    float *weights;     // [rows][n] the weights going in, and their errors coming out
    int search;         // whether to look for a better scale and offset than the block has
} pq_feedback;

// Rewrites that group in `data`, which holds the rows already quantized.
void pq_round_group(int format, const pq_feedback *step, void *data, size_t rows, size_t columns,
                    int threads);
