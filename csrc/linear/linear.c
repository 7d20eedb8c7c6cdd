// pq_linear, for one matrix or for several that share their input.
#include "product.h"
#include "scalar/reference.h"

#include <stdlib.h>

int pq_linear_each(int isa, const pq_layer *layers, size_t count, const void *x, pq_dtype dtype,
                   size_t tokens, pq_activations activations, float static_scale, int threads) {
    if (!tokens || !count) return 1;
    pq_product product;
    product.dtype = dtype, product.static_scale = activations == PQ_INT8_STATIC ? static_scale : 0,
    product.threads = threads;
    pq_matrix largest = *layers[0].w;
    for (size_t i = 1; i < count; i++) largest.rows = max_size(largest.rows, layers[i].w->rows);
    if (!pq_plan_product(&product.plan, isa, &largest, tokens, activations)) {
        int done = 1;
        for (const pq_layer *l = layers; l < layers + count; l++)
            done &= pq_reference_linear(l->w, x, dtype, tokens, activations, static_scale, l->bias, l->y,
                                        threads);
        return done;
    }
    const size_t m_block = pq_plan_m_block(&product.plan, tokens, 1, M_BLOCK_BYTES);
    if (!pq_allocate_product(&product, m_block, count * m_block, count)) return 0;
    for (size_t first = 0; first < tokens; first += m_block) {
        const size_t length = min_size(m_block, tokens - first);
        pq_quantize_inputs(&product, x, first, length);
        for (size_t i = 0; i < count; i++) {
            const pq_matrix *w = layers[i].w;
            pq_token *list = product.tokens + i * m_block;
            for (size_t t = 0; t < length; t++)
                list[t] = (pq_token){product.x + t * product.plan.x_stride,
                                     (float *)layers[i].y + (first + t) * w->rows};
            product.tasks[i] = (pq_task){
                .w = w->data, .rows = w->rows, .bias = layers[i].bias, .tokens = list, .token_count = length};
        }
        pq_run_tasks(&product, count);
    }
    free(product.memory);
    return 1;
}

int pq_linear(int isa, const pq_matrix *w, const void *x, pq_dtype dtype, size_t tokens,
              pq_activations activations, float static_scale, const void *bias, void *y, int threads) {
    const pq_layer layer = {w, bias, y};
    return pq_linear_each(isa, &layer, 1, x, dtype, tokens, activations, static_scale, threads);
}
