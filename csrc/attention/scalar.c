// The reference for attention.
#include <math.h>

#include "tile.h"

static double score(const pq_attention_head *head, size_t query, size_t key) {
    const float *q = head->queries.data + query * head->queries.token_stride;
    const float *k = head->keys.data + key * head->keys.token_stride;
    double sum = 0;
    for (size_t i = 0; i < head->keys.size; i++) sum += (double)q[i] * k[i];
    return sum * head->scale;
}

void pq_attention_scalar(const pq_attention_head *head, size_t first, size_t count, float *scratch) {
    const pq_heads *values = &head->values;
    double *sums = (double *)scratch;
    for (size_t query = first; query < first + count; query++) {
        double largest = -INFINITY, total = 0;
        for (size_t key = 0; key <= query; key++) largest = fmax(largest, score(head, query, key));
        for (size_t i = 0; i < values->size; i++) sums[i] = 0;
        for (size_t key = 0; key <= query; key++) {
            const double weight = exp(score(head, query, key) - largest);
            total += weight;
            for (size_t i = 0; i < values->size; i++)
                sums[i] += weight * values->data[key * values->token_stride + i];
        }
        for (size_t i = 0; i < values->size; i++)
            head->out.data[query * head->out.token_stride + i] = (float)(sums[i] / total);
    }
}
