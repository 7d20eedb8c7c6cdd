// Shares attention out among threads, by heads and runs of queries.
#include <stdlib.h>

#include "kernels.h"
#include "threads.h"

typedef struct {
    pq_attention_kernel *kernel;
    pq_attention_head all;
    size_t tokens, runs, scratch_floats;
    float *scratch;
} attention_job;

static void attend_runs(void *argument, size_t first, size_t count, int worker) {
    const attention_job *job = argument;
    for (size_t item = first; item < first + count; item++) {
        const size_t index = item / job->runs, token = item % job->runs * ATTENTION_QUERIES;
        pq_attention_head head = job->all;
        const size_t shared = index / (head.queries.heads / head.keys.heads);
        head.queries.data += index * head.queries.head_stride;
        head.out.data += index * head.out.head_stride;
        head.keys.data += shared * head.keys.head_stride;
        head.values.data += shared * head.values.head_stride;
        job->kernel(&head, token, min_size(ATTENTION_QUERIES, job->tokens - token),
                    job->scratch + worker * job->scratch_floats);
    }
}

int pq_attention(int isa, const pq_heads *queries, const pq_heads *keys, const pq_heads *values,
                 const pq_heads *out, size_t tokens, float scale, int threads) {
    enum { CACHE_LINE = 64 };
    const size_t floats = attention_scratch_floats(keys->size, values->size);
    uint8_t *memory = malloc(threads * floats * sizeof(float) + CACHE_LINE);
    if (!memory) return 0;
    attention_job job = {.kernel = common_kernels(isa)->attention,
                         .all = {*queries, *keys, *values, *out, scale},
                         .tokens = tokens,
                         .runs = divide_up(tokens, ATTENTION_QUERIES),
                         .scratch_floats = floats,
                         .scratch = (float *)(memory + CACHE_LINE - (uintptr_t)memory % CACHE_LINE)};
    pq_parallel(attend_runs, &job, queries->heads * job.runs, 1, threads);
    free(memory);
    return 1;
}
