// AVX alone, whose integer instructions are 128 bits wide: Sandy Bridge and Ivy Bridge.
#define ISA avx
#define FALLBACK scalar
#include "v128.h"

#define INT8_SHAPES(X, f) X(expanded, 2, 4, f) X(packed, 1, 1, f)
#define FLOAT_SHAPES(X) X(2, 4) X(2, 1) X(1, 1)
#define EXPAND_FROM 4
#define EXPAND_CHUNK 1024

#include "vector/table.h"
