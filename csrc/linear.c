// pq_linear, for now on the reference alone.
#include "kernels.h"
#include "scalar/reference.h"

int pq_linear(int isa, const pq_matrix *w, const void *x, pq_dtype dtype, size_t tokens,
              pq_activations activations, float static_scale, const void *bias, void *y, int threads) {
    (void)isa;
    return pq_reference_linear(w, x, dtype, tokens, activations, static_scale, bias, y, threads);
}
