// AVX2 with a 256-bit vpdpbusd: Alder Lake, Zen 5 and later.
#define ISA avx_vnni
#define FALLBACK avx2
#define INT8_ONLY
#define DPBUSD _mm256_dpbusd_avx_epi32
#include "v256.h"

#define INT8_SHAPES(X, f)                                                                                    \
    X(expanded, 2, 6, f) X(packed, 2, 4, f) X(packed, 2, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define EXPAND_FROM 18
#define EXPAND_CHUNK 2048

#include "vector/table.h"
