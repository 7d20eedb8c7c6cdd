// Statistics over long runs of floats. Part of the cffi cdef.
#pragma once

enum {
    PQ_PIECE = 1024,   // a longer row is judged in pieces this long, the last of which takes the remainder
    PQ_BIN_SHIFT = 46, // an error's bin is its float64 bits less these many: 64 bins to each power of two
};

typedef struct {
    const void *data;
    int format; // -1 for floats of `dtype`
    pq_dtype dtype;
} pq_values;

// Of a and b, and of d = |a - b|. The first eight add up; the rest are maxima.
typedef enum {
    PQ_SUM_A,
    PQ_SUM_B,
    PQ_SUM_D,
    PQ_SUM_AA,
    PQ_SUM_BB,
    PQ_SUM_AB,
    PQ_SUM_DD,
    PQ_SUM_ABS_A,
    PQ_MAX_D,
    PQ_MAX_ABS_A,
    PQ_MAX_EXCESS, // d - rtol * |a|
    PQ_SUM_COUNT,
} pq_sum;

// Places where either side is a NaN or an infinity are counted, and left out of all else.
typedef struct {
    double sums[PQ_SUM_COUNT];
    size_t max_at; // where d is greatest
    double max_values[2];
    size_t nans[2], infinities[2], left_out;
    double max_failing; // the greatest d in a row that failed
    int bytes_differ;
} pq_totals;

// d may reach atol + rtol * |a| + of_mean * (the row's mean |a|). With of_row instead, the L2 norm of a row's
// d may reach that share of the lesser of its two norms, and no one d may go far past the row's greatest |a|.
typedef struct {
    double atol, rtol, of_mean, of_row;
    int equal_nan;
} pq_tolerance;

typedef enum { PQ_WITHIN, PQ_PAST_TOLERANCE, PQ_GARBAGE } pq_verdict;

// The sums of a * a, b * b and d * d over each run of `size` values, which is a multiple of 8 and divides
// both a row and PQ_PIECE.
typedef struct {
    size_t size;
    float *aa, *bb, *dd;
} pq_group_sums;

// Writes the sum of d and a pq_verdict for each piece of each row. `groups` may be NULL.
pq_totals pq_compare(int isa, const pq_values *a, const pq_values *b, size_t rows, size_t columns,
                     const pq_tolerance *tolerance, double *errors, uint8_t *verdicts,
                     const pq_group_sums *groups, int threads);
// Adds each d to one of `threads` histograms. Leaves out the sums that only pq_compare needs.
pq_totals pq_count_errors(int isa, const pq_values *a, const pq_values *b, size_t count, uint64_t *histograms,
                          int threads);

// Adds each column's values, magnitudes and squares to sums[3][columns], and counts the magnitudes by their
// top 16 bits in counts[32768]. Returns the largest magnitude, or a NaN if there is one.
float pq_observe(const float *x, size_t rows, size_t columns, double *sums, uint32_t *counts);

// Sums over a group of the weights x, of their errors in two decoded copies, and of each error times x.
typedef enum {
    PQ_ENERGY,
    PQ_ERROR_ENERGY,
    PQ_HONEST_ERROR_ENERGY,
    PQ_ERROR_ALONG,
    PQ_HONEST_ERROR_ALONG,
    PQ_GROUP_PRODUCTS,
} pq_group_product;

// Fills products[pq_group_product][group].
void pq_group_products(const float *x, const float *y, const float *honest, size_t groups, size_t size,
                       double *products);
// The most by which a weight's y is below that of a smaller weight in its group. `size` is a multiple of 16.
void pq_group_disorder(const float *x, const float *y, size_t groups, size_t size, float *disorder);
