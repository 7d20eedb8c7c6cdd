// AVX-512 F, BW, DQ, VL and VNNI: Cascade Lake, Zen 4 and later.
#define ISA avx512
#define FALLBACK scalar
#define DPBUSD _mm512_dpbusd_epi32
#include "v512.h"

// 32 registers hold 12 integer and 12 float sums.
#define INT8_SHAPES(X, f)                                                                                    \
    X(expanded, 2, 6, f)                                                                                     \
    X(packed, 2, 6, f) X(packed, 2, 4, f) X(packed, 2, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define FLOAT_SHAPES(X) X(2, 12) X(1, 12) X(2, 8) X(2, 4) X(1, 4) X(2, 3) X(2, 2) X(4, 1) X(2, 1) X(1, 1)
#define EXPAND_FROM 18
#define EXPAND_CHUNK 2048

#include "vector/table.h"
