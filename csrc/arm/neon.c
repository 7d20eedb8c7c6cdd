// NEON alone, which every 64-bit Arm CPU has: Cortex-A53 and A72, Raspberry Pi 3 and 4.
#define ISA neon
#define FALLBACK scalar
#include "smlal.h"

#define INT8_SHAPES(X, f) X(expanded, 2, 2, f) X(packed, 1, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define FLOAT_SHAPES(X) X(2, 8) X(2, 4) X(2, 2) X(4, 1) X(1, 1)
#define EXPAND_FROM 8
#define EXPAND_CHUNK 1024

#include "vector/table.h"
