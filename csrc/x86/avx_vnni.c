#include "kernels.h"

const pq_kernels pq_kernels_avx_vnni = {.fallback = &pq_kernels_scalar};
