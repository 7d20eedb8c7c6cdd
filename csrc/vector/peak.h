// The ISA's multiply-add with nothing else to wait for: the limit that `pyquant bench` holds batches to.
#pragma once
#include "basics.h"

// Ten sums hide the latency, and still fit in 16 registers.
NOINLINE double peak(const uint8_t *zeros, bool floats, size_t steps) {
    enum { ROWS = 2, COLUMNS = 5, REACH = 1 }; // so small a reach that no narrow sum is ever widened
    const uint8_t *volatile afresh = zeros;    // so that no product can be hoisted out of the loop
    vf y[ROWS * COLUMNS], total = f_zero();
    sums s[ROWS * COLUMNS];
    if (floats) {
        EACH(i, ROWS * COLUMNS) y[i] = f_zero();
        for (size_t step = 0; step < steps; step++) {
            const uint8_t *p = afresh;
            EACH(c, COLUMNS)
                EACH(r, ROWS)
                    y[c * ROWS + r] = f_fma(f_load(p + r * VECTOR_BYTES),
                                            f_load(p + (ROWS + c) * VECTOR_BYTES), y[c * ROWS + r]);
        }
    } else {
        EACH(i, ROWS * COLUMNS) s[i] = sums_start(i_set(0));
        for (size_t step = 0; step < steps; step++) {
            const uint8_t *p = afresh;
            EACH(c, COLUMNS)
                EACH(r, ROWS)
                    s[c * ROWS + r] = sums_add(s[c * ROWS + r], i_load(p + r * VECTOR_BYTES),
                                               i_load(p + (ROWS + c) * VECTOR_BYTES), 1, REACH);
        }
        EACH(i, ROWS * COLUMNS) y[i] = f_from_int(sums_total(s[i]));
    }
    EACH(i, ROWS * COLUMNS) total = f_add(total, y[i]);
    return (double)steps * ROWS * COLUMNS * (floats ? LANES : VECTOR_BYTES) +
           f_sum(total); // adds 0, but keeps the sums alive
}
