// The ISA's multiply-add with nothing else to wait for: the limit that `pyquant bench` holds products to.
#pragma once
#include "basics.h"

#ifndef PEAK_ADD // an ISA whose batches have a better instruction than sums_add's defines both
#define PEAK_ADD(s, w, x) sums_add(s, w, x, 1, 1) // so small a reach that no narrow sum is ever widened
#define PEAK_PRODUCTS VECTOR_BYTES
#endif

// Ten sums hide the latency, and nearly fit in 16 registers beside their operands.
NOINLINE double peak(const uint8_t *zeros, bool floats, size_t steps) {
    enum { ROWS = 2, COLUMNS = 5, SUMS = ROWS * COLUMNS, RUN = 8 };
    const uint8_t *volatile afresh = zeros; // so that no product can be hoisted out of its loop
    vi x[COLUMNS];
    vf y[SUMS], total = f_zero();
    sums s[SUMS];
    EACH(c, COLUMNS) x[c] = i_load(zeros + c * VECTOR_BYTES);
    EACH(i, SUMS) y[i] = f_zero();
    ROLLED for (size_t left = floats ? steps * RUN : 0; left; left--) {
        EACH(row, ROWS) {
            const vf w = f_load(afresh);
            EACH(c, COLUMNS) y[c * ROWS + row] = f_fma(w, f_from_bits(x[c]), y[c * ROWS + row]);
        }
    }
    EACH(i, SUMS) s[i] = sums_start(f_bits(y[i]));
    // In runs, as gcc copies every integer sum once each time round a loop.
    for (size_t left = floats ? 0 : steps; left; left--) {
        EACH(row, RUN * ROWS) {
            const vi w = i_load(afresh);
            EACH(c, COLUMNS) s[c * ROWS + row % ROWS] = PEAK_ADD(s[c * ROWS + row % ROWS], w, x[c]);
        }
    }
    EACH(i, SUMS) total = f_add(total, f_from_int(sums_total(s[i])));
    return (double)steps * RUN * SUMS * (floats ? LANES : PEAK_PRODUCTS) +
           f_sum(total); // 0, but it keeps the sums
}
