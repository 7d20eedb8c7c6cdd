#include "kernels.h"

const pq_kernels pq_kernels_avx512 = {.fallback = &pq_kernels_scalar};
