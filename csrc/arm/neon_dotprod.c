// NEON with sdot: Cortex-A55 and A76, Neoverse N1, Apple M1, Raspberry Pi 5 and later.
#define ISA neon_dotprod
#define FALLBACK neon
#define INT8_ONLY
#include "sdot.h"

#define INT8_SHAPES(X, f)                                                                                    \
    X(expanded, 2, 4, f) X(packed, 1, 4, f) X(packed, 1, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define EXPAND_FROM 12
#define EXPAND_CHUNK 1024

#include "vector/table.h"
