// One pass over a layer's inputs, for ActivationStats. The loops are left for the compiler to vectorize.
#include <math.h>

#include "compiler.h"
#include "pyquant.h"

enum { ROWS_AT_ONCE = 4 };

// Each column has its own sums, so that no addition needs reordering to run in a vector's lanes.
INLINE void add_rows(const float *x, int rows, size_t columns, double *restrict sums,
                     double *restrict magnitudes, double *restrict squares) {
    for (size_t column = 0; column < columns; column++) {
        double sum = 0, magnitude = 0, square = 0;
        EACH(row, rows) {
            double value = x[row * columns + column];
            sum += value;
            magnitude += fabs(value);
            square += value * value;
        }
        sums[column] += sum;
        magnitudes[column] += magnitude;
        squares[column] += square;
    }
}

float pq_observe(const float *x, size_t rows, size_t columns, double *sums, uint32_t *counts) {
    uint32_t largest = 0; // the bits of magnitudes are in the order of their values, with NaN last
    for (size_t row = 0; row < rows;) {
        size_t count = rows - row >= ROWS_AT_ONCE ? ROWS_AT_ONCE : 1;
        const float *first = x + row * columns;
        if (count == ROWS_AT_ONCE)
            add_rows(first, ROWS_AT_ONCE, columns, sums, sums + columns, sums + 2 * columns);
        else
            add_rows(first, 1, columns, sums, sums + columns, sums + 2 * columns);
        for (size_t i = 0; i < count * columns; i++) {
            uint32_t bits = read_u32(first + i) & 0x7fffffff;
            largest = bits > largest ? bits : largest;
            counts[bits >> 16]++;
        }
        row += count;
    }
    return read_f32(&largest);
}
