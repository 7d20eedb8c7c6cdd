// Quantize, dequantize and convert: finding the kernel and sharing out the work.
#include "kernels.h"
#include "threads.h"

enum {
    GRAIN = 16384, // weights; a multiple of the widest vector of the largest block
    STAGE = 2048,  // floats that are converted at a time, in L1
};

typedef struct {
    const pq_layout *f;
    const pq_format_kernels *kernels;
    const pq_common_kernels *converter;
    const uint8_t *in;
    uint8_t *out;
    pq_dtype from, to;
    size_t columns;
} codec_job;

typedef struct {
    codec_job codec;
    const pq_rule *rule;
    size_t first_bad[MAX_THREADS];
} quantize_job;

static void quantize_rows(void *context, size_t first, size_t count, int worker) {
    quantize_job *job = context;
    const codec_job *c = &job->codec;
    const size_t bad =
        c->kernels->quantize(job->rule, c->in + first * c->columns * dtype_bytes(c->from), c->from, count,
                             c->columns, c->out + first * row_bytes(c->f, c->columns));
    if (bad != NO_BLOCK)
        job->first_bad[worker] = min_size(job->first_bad[worker], first * (c->columns / c->f->size) + bad);
}

int64_t pq_quantize(int isa, int format, const pq_rule *rule, const void *x, pq_dtype dtype, size_t rows,
                    size_t columns, void *out, int threads) {
    const pq_layout *f = &pq_layouts[format];
    if (columns == 0) return -1;
    if (!rule->importance) { // then rows mean nothing, and the kernels like many short ones
        rows *= columns / f->size;
        columns = f->size;
    }
    quantize_job job;
    job.codec = (codec_job){f, format_kernels(isa, format), NULL, x, out, dtype, dtype, columns};
    job.rule = rule;
    threads = (int)min_size(threads, MAX_THREADS);
    for (int i = 0; i < threads; i++) job.first_bad[i] = NO_BLOCK;
    pq_parallel(quantize_rows, &job, rows, divide_up(GRAIN, columns * MAX_LANES) * MAX_LANES, threads);
    size_t bad = NO_BLOCK;
    for (int i = 0; i < threads; i++) bad = min_size(bad, job.first_bad[i]);
    return bad == NO_BLOCK ? -1 : (int64_t)bad;
}

// Blocks or floats in, floats of any type out, by way of float32.
static void decode_weights(void *context, size_t first, size_t count, int worker) {
    (void)worker;
    const codec_job *job = context;
    _Alignas(64) float stage[STAGE];
    const bool direct = job->to == PQ_FLOAT32;
    const size_t end = first + count, step = direct ? count : STAGE;
    for (size_t at = first; at < end; at += step) {
        const size_t n = min_size(step, end - at);
        uint8_t *out = job->out + at * dtype_bytes(job->to);
        float *floats = direct ? (float *)out : stage;
        if (job->f)
            job->kernels->dequantize(job->in + row_bytes(job->f, at), n / job->f->size, floats);
        else
            job->converter->widen(job->in + at * dtype_bytes(job->from), job->from, n, floats);
        if (!direct) job->converter->narrow(stage, n, out, job->to);
    }
}

void pq_dequantize(int isa, int format, const void *data, size_t blocks, void *out, pq_dtype dtype,
                   int threads) {
    codec_job job = {&pq_layouts[format], format_kernels(isa, format), common_kernels(isa), data, out,
                     .to = dtype};
    pq_parallel(decode_weights, &job, blocks * job.f->size, GRAIN, threads);
}

void pq_convert(int isa, const void *x, pq_dtype from, size_t count, void *out, pq_dtype to, int threads) {
    codec_job job = {NULL, NULL, common_kernels(isa), x, out, from, to, 0};
    pq_parallel(decode_weights, &job, count, GRAIN, threads);
}
