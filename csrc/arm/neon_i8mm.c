// NEON with sdot and smmla: Neoverse N2 and V1, Graviton 3, Apple M2 and later.
#define ISA neon_i8mm
#define FALLBACK neon_dotprod
#define INT8_ONLY
#include "smmla.h"

#define INT8_SHAPES(X, f)                                                                                    \
    X(paired, 4, 4, f) X(packed, 1, 4, f) X(packed, 1, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define EXPAND_FROM 8
#define EXPAND_CHUNK 1024

#include "vector/table.h"
