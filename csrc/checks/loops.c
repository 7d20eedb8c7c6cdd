// The loops that `pyquant bench` times, so that no Python is in the figures.
#include "kernels.h"

void pq_sum_pair(int isa, const void *a, const void *b, pq_dtype dtype, size_t count, double rtol,
                 void *errors, void *sums) {
    common_kernels(isa)->sum_pair(a, b, dtype, count, rtol, errors, sums);
}

static void call(const pq_ring *ring, const pq_matrix *w, void *out) {
    const int isa = ring->isa;
    const size_t weights = w->rows * w->columns;
    const pq_matrix other = {ring->x, 1, w->columns, ring->op == PQ_OP_DOT_Q8_0 ? PQ_q8_0 : w->format, 0};
    switch (ring->op) {
    case PQ_OP_QUANTIZE:
        pq_quantize(isa, w->format, ring->rule, w->data, PQ_FLOAT32, w->rows, w->columns, out, 1);
        break;
    case PQ_OP_DEQUANTIZE:
        pq_dequantize(isa, w->format, w->data, weights / pq_layouts[w->format].size, out, PQ_FLOAT32, 1);
        break;
    case PQ_OP_DOT_Q8_0:
    case PQ_OP_DOT_SELF: write_f64(out, pq_dot(isa, w, &other)); break;
    case PQ_OP_DOT_FLOAT: write_f64(out, pq_dot_float(isa, w, ring->x)); break;
    case PQ_OP_LINEAR:
        pq_linear(isa, w, ring->x, PQ_FLOAT32, ring->tokens, PQ_INT8_PER_BLOCK, 0, NULL, out, 1);
        break;
    case PQ_OP_LINEAR_FLOAT:
        pq_linear(isa, w, ring->x, PQ_FLOAT32, ring->tokens, PQ_KEEP_FLOAT, 0, NULL, out, 1);
        break;
    case PQ_OP_PACK: pq_pack(isa, w, out, 1); break;
    case PQ_OP_CONVERT: pq_convert(isa, w->data, PQ_FLOAT32, weights, out, PQ_FLOAT16, 1); break;
    case PQ_OP_SUM_PAIR: pq_sum_pair(isa, w->data, ring->x, PQ_FLOAT32, weights, 0, NULL, out); break;
    case PQ_OP_ATTENTION: { // the row is one head's queries, keys and values alike
        enum { SIZE = 64 };
        const pq_heads head = {(float *)w->data, 1, 0, SIZE, SIZE}, result = {out, 1, 0, SIZE, SIZE};
        pq_attention(isa, &head, &head, &head, &result, weights / SIZE, 1, 1);
        break;
    }
    }
}

void pq_repeat_kernel(pq_ring *ring, size_t calls) {
    pq_matrix w = ring->first;
    while (calls--) {
        w.data = (const uint8_t *)ring->first.data + ring->next * ring->in_step;
        call(ring, &w, (uint8_t *)ring->out + ring->next * ring->out_step);
        if (++ring->next == ring->length) ring->next = 0;
    }
}

uint64_t pq_repeat_read(const void *data, size_t bytes, size_t streams, size_t calls) {
    enum { LOADS = 8, LINE = 64, WORDS = LINE / sizeof(uint64_t) };
    // Each step loads 8 lines, shared among the streams. An odd length keeps them in different cache sets.
    const size_t length = (bytes / LINE / streams - 1) | 1, run = LOADS / streams;
    size_t at[LOADS];
    EACH(i, LOADS) at[i] = (i % streams * length + i / streams) * WORDS;
    uint64_t seen = 0;
    while (calls--) {
        const volatile uint64_t *words = data;
        for (size_t steps = length / run; steps; steps--, words += run * WORDS) {
            uint64_t step = 0;
            EACH(i, LOADS) step |= words[at[i]];
            seen += step;
        }
    }
    return seen;
}

void pq_repeat_write(void *data, size_t bytes, size_t calls) {
    void *(*const volatile fill)(void *, int, size_t) = memset; // or all but the last call would be dropped
    while (calls--) fill(data, 1, bytes);
}

double pq_repeat_multiply(int isa, int floats, size_t calls) {
    _Alignas(64) const uint8_t zeros[512] = {0};
    const pq_common_kernels *table = common_kernels(isa);
    return table->peak ? table->peak(zeros, floats, calls) : 0;
}
