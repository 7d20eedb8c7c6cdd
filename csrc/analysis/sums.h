// The inner loop of comparison, in float64. Each ISA compiles it at its own width.
#pragma once
#include "compiler.h"
#include "pyquant.h"
#include <math.h>

#if defined(_MSC_VER) && !defined(__clang__) // it has no vector types with operators
typedef double doubles;
#elif defined(__AVX512F__)
typedef double doubles __attribute__((vector_size(64)));
#elif defined(__AVX__)
typedef double doubles __attribute__((vector_size(32)));
#else
typedef double doubles __attribute__((vector_size(16)));
#endif

enum { DOUBLES = sizeof(doubles) / sizeof(double) };

typedef union {
    doubles all;
    double lane[DOUBLES];
} double_lanes;

INLINE double greater(double a, double b) { return a > b ? a : b; }

// Each of these loops compiles to one instruction.
INLINE doubles load_doubles(const uint8_t *x, bool wide) {
    double_lanes v;
    EACH(i, DOUBLES) v.lane[i] = wide ? read_f64(x + 8 * i) : read_f32(x + 4 * i);
    return v.all;
}

INLINE doubles abs_doubles(doubles x) {
    double_lanes v = {x};
    EACH(i, DOUBLES) v.lane[i] = fabs(v.lane[i]);
    return v.all;
}

INLINE doubles max_doubles(doubles x, doubles y) {
    double_lanes v = {x}, w = {y};
    EACH(i, DOUBLES) v.lane[i] = greater(v.lane[i], w.lane[i]);
    return v.all;
}

INLINE doubles multiply_add(doubles x, doubles y, doubles z) {
#if defined(FP_FAST_FMA) || defined(__FMA__) // the adders are the bottleneck, and this spares them
    double_lanes u = {x}, v = {y}, w = {z};
    EACH(i, DOUBLES) w.lane[i] = fma(u.lane[i], v.lane[i], w.lane[i]);
    return w.all;
#else
    return x * y + z;
#endif
}

// This order keeps few temporaries live, so that they and the 11 sums fit in 16 registers.
INLINE void add_to_sums(doubles *s, doubles a, doubles b, bool judging, double rtol, double *errors) {
    s[PQ_SUM_AA] = multiply_add(a, a, s[PQ_SUM_AA]);
    s[PQ_SUM_BB] = multiply_add(b, b, s[PQ_SUM_BB]);
    s[PQ_SUM_AB] = multiply_add(a, b, s[PQ_SUM_AB]);
    if (judging) s[PQ_SUM_A] += a, s[PQ_SUM_B] += b;
    const doubles d = abs_doubles(a - b);
    s[PQ_SUM_DD] = multiply_add(d, d, s[PQ_SUM_DD]);
    s[PQ_MAX_D] = max_doubles(s[PQ_MAX_D], d);
    if (!judging) {
        memcpy(errors, &d, sizeof d);
        return;
    }
    const doubles size = abs_doubles(a);
    s[PQ_SUM_D] += d;
    s[PQ_SUM_ABS_A] += size;
    s[PQ_MAX_ABS_A] = max_doubles(s[PQ_MAX_ABS_A], size);
    s[PQ_MAX_EXCESS] = max_doubles(s[PQ_MAX_EXCESS], multiply_add((doubles){0} - rtol, size, d));
}

INLINE void sum_as(const uint8_t *a, const uint8_t *b, bool wide, size_t count, bool judging, double rtol,
                   double *errors, double *sums) {
    const size_t width = wide ? 8 : 4, whole = count - count % DOUBLES;
    doubles s[PQ_SUM_COUNT];
    EACH(k, PQ_SUM_COUNT) s[k] = (doubles){0};
    for (size_t at = 0; at < whole; at += DOUBLES)
        add_to_sums(s, load_doubles(a + at * width, wide), load_doubles(b + at * width, wide), judging, rtol,
                    judging ? NULL : errors + at);
    if (whole < count) { // zeros change no sum
        uint8_t tails[2][sizeof(doubles)] = {{0}};
        memcpy(tails[0], a + whole * width, (count - whole) * width);
        memcpy(tails[1], b + whole * width, (count - whole) * width);
        add_to_sums(s, load_doubles(tails[0], wide), load_doubles(tails[1], wide), judging, rtol,
                    judging ? NULL : errors + whole);
    }
    EACH(k, PQ_SUM_COUNT) {
        const double_lanes v = {s[k]};
        double total = 0;
        EACH(i, DOUBLES) total = k < PQ_MAX_D ? total + v.lane[i] : greater(total, v.lane[i]);
        sums[k] = total;
    }
}

INLINE void sum_pair(const uint8_t *a, const uint8_t *b, pq_dtype dtype, size_t count, double rtol,
                     double *errors, double *sums) {
    if (dtype == PQ_FLOAT64)
        errors ? sum_as(a, b, true, count, false, 0, errors, sums)
               : sum_as(a, b, true, count, true, rtol, NULL, sums);
    else
        errors ? sum_as(a, b, false, count, false, 0, errors, sums)
               : sum_as(a, b, false, count, true, rtol, NULL, sums);
}
