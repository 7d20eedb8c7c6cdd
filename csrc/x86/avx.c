#include "kernels.h"

const pq_kernels pq_kernels_avx = {.fallback = &pq_kernels_scalar};
