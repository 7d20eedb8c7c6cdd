#include "kernels.h"

const pq_kernels pq_kernels_avx2 = {.fallback = &pq_kernels_scalar};
