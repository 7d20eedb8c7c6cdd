// pq_linear_experts: each input is quantized once, and each expert multiplies the inputs routed to it.
#include "product.h"
#include "scalar/reference.h"

#include <stdlib.h>

// An expert sees only a few of the tokens, so reading the weights is repaid by more of them.
enum { EXPERT_M_BLOCK_BYTES = 8 * M_BLOCK_BYTES };

typedef struct {
    const pq_routing *routing;
    pq_matrix first; // expert
    size_t expert_bytes;
    const float *bias;
    float *y;
} expert_stack;

static const uint8_t *weights_of(const expert_stack *stack, size_t expert) {
    return (const uint8_t *)stack->first.data + expert * stack->expert_bytes;
}

static const float *bias_of(const expert_stack *stack, size_t expert) {
    return stack->bias ? stack->bias + expert * stack->first.rows : NULL;
}

// A route is one slot of one token. This is the row of x that it multiplies.
static size_t input_of(const pq_routing *routing, size_t route) {
    return routing->input_per_slot ? route : route / routing->slots;
}

// Sorts `length` tokens' routes by expert, into a task for each expert that has any. Returns their number.
// `ends` has room for a number per expert.
static size_t make_tasks(pq_product *product, const expert_stack *stack, size_t first, size_t length,
                         size_t *ends) {
    const pq_routing *routing = stack->routing;
    const size_t routes = length * routing->slots, rows = stack->first.rows;
    const int32_t *ids = routing->ids + first * routing->slots;
    memset(ends, 0, routing->experts * sizeof *ends);
    for (size_t route = 0; route < routes; route++) ends[ids[route]]++;
    size_t tasks = 0;
    for (size_t expert = 0, start = 0; expert < routing->experts; expert++) {
        const size_t count = ends[expert];
        if (count)
            product->tasks[tasks++] = (pq_task){.w = weights_of(stack, expert),
                                                .rows = rows,
                                                .bias = bias_of(stack, expert),
                                                .tokens = product->tokens + start,
                                                .token_count = count};
        ends[expert] = start;
        start += count;
    }
    for (size_t route = 0; route < routes; route++)
        product->tokens[ends[ids[route]]++] =
            (pq_token){product->x + input_of(routing, route) * product->plan.x_stride,
                       stack->y + (first * routing->slots + route) * rows};
    return tasks;
}

static int reference_experts(const expert_stack *stack, const uint8_t *x, pq_dtype dtype, size_t routes,
                             pq_activations activations, float static_scale, int threads) {
    int done = 1;
    pq_matrix w = stack->first;
    for (size_t route = 0; route < routes; route++) {
        const size_t expert = stack->routing->ids[route];
        w.data = weights_of(stack, expert);
        done &= pq_reference_linear(&w, x + input_of(stack->routing, route) * w.columns * dtype_bytes(dtype),
                                    dtype, 1, activations, static_scale, bias_of(stack, expert),
                                    stack->y + route * w.rows, threads);
    }
    return done;
}

int pq_linear_experts(int isa, const pq_matrix *w, const pq_routing *routing, const void *x, pq_dtype dtype,
                      size_t tokens, pq_activations activations, float static_scale, const void *bias,
                      void *y, int threads) {
    const size_t routes = tokens * routing->slots, inputs = routing->input_per_slot ? routing->slots : 1;
    if (!routes || !w->rows) return 1;
    expert_stack stack = {routing, *w, .bias = bias, .y = y};
    stack.first.rows = w->rows / routing->experts;
    stack.expert_bytes = stack.first.rows * row_bytes(&pq_layouts[w->format], w->columns);

    size_t *counts = calloc(routing->experts, sizeof *counts), busiest = 0;
    if (!counts) return 0;
    for (size_t route = 0; route < routes; route++)
        busiest = max_size(busiest, ++counts[routing->ids[route]]);
    pq_product product = {
        .dtype = dtype, .static_scale = activations == PQ_INT8_STATIC ? static_scale : 0, .threads = threads};
    int done;
    if (pq_plan_product(&product.plan, isa, &stack.first, busiest, activations)) {
        const size_t m_block = pq_plan_m_block(&product.plan, tokens, inputs, EXPERT_M_BLOCK_BYTES);
        done = pq_allocate_product(&product, m_block * inputs, m_block * routing->slots,
                                   min_size(routing->experts, routes));
        for (size_t first = 0; done && first < tokens; first += m_block) {
            const size_t length = min_size(m_block, tokens - first);
            pq_quantize_inputs(&product, x, first * inputs, length * inputs);
            pq_run_tasks(&product, make_tasks(&product, &stack, first, length, counts));
        }
        free(product.memory);
    } else {
        done = reference_experts(&stack, x, dtype, routes, activations, static_scale, threads);
    }
    free(counts);
    return done;
}
