// AVX2 with FMA and F16C: Haswell, Zen and later.
#define ISA avx2
#define FALLBACK scalar
#include "v256.h"

#define INT8_SHAPES(X, f)                                                                                    \
    X(expanded, 2, 4, f) X(packed, 1, 4, f) X(packed, 1, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define FLOAT_SHAPES(X) X(2, 4) X(1, 4) X(2, 3) X(2, 2) X(4, 1) X(2, 1) X(1, 1)
#define EXPAND_FROM 8
#define EXPAND_CHUNK 1024

#include "vector/table.h"
