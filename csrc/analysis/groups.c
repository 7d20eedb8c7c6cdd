// Measures of each group in the small samples that `compare` quantizes again. NumPy would spend longer on
// its calls than these loops do on the values.
#include "compiler.h"
#include "pyquant.h"

void pq_group_products(const float *x, const float *y, const float *honest, size_t groups, size_t size,
                       double *products) {
    for (size_t group = 0; group < groups; group++, x += size, y += size, honest += size) {
        double sums[PQ_GROUP_PRODUCTS] = {0};
        for (size_t i = 0; i < size; i++) {
            const double weight = x[i], error = y[i] - weight, honest_error = honest[i] - weight;
            sums[PQ_ENERGY] += weight * weight;
            sums[PQ_ERROR_ENERGY] += error * error;
            sums[PQ_HONEST_ERROR_ENERGY] += honest_error * honest_error;
            sums[PQ_ERROR_ALONG] += error * weight;
            sums[PQ_HONEST_ERROR_ALONG] += honest_error * weight;
        }
        EACH(k, PQ_GROUP_PRODUCTS) products[k * groups + group] = sums[k];
    }
}

void pq_group_disorder(const float *x, const float *y, size_t groups, size_t size, float *disorder) {
    enum { WIDTH = 16 }; // weights that are held against the rest of their group at once
    for (size_t group = 0; group < groups; group++, x += size, y += size) {
        float gaps[WIDTH] = {0};
        for (size_t first = 0; first < size; first += WIDTH) {
            for (size_t j = 0; j < size; j++) {
                ROLLED for (size_t i = 0; i < WIDTH; i++) {
                    // A mask, since compilers turn a choice or a product with 0 or 1 into a branch.
                    union {
                        float value;
                        int32_t bits;
                    } gap = {y[j] - y[first + i]};
                    gap.bits &= -(int32_t)(x[j] < x[first + i]);
                    gaps[i] = gap.value > gaps[i] ? gap.value : gaps[i];
                }
            }
        }
        disorder[group] = 0;
        EACH(i, WIDTH) disorder[group] = gaps[i] > disorder[group] ? gaps[i] : disorder[group];
    }
}
