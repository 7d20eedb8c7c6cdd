// Attention with one query to a lane, so that the softmax needs no sum across lanes.
//
// Queries, scores and the result are held transposed, as rows of QUERY_VECTORS vectors. Keys and values stay
// as they are, and are broadcast. Keys come a block at a time, under a running maximum, as in FlashAttention.
#pragma once
#include "tile.h"

enum { QUERY_VECTORS = 3, QUERY_LANES = QUERY_VECTORS * LANES };
_Static_assert(ATTENTION_QUERIES % QUERY_LANES == 0, "a call's queries are whole tiles");

// e^x for x <= 0, within 3e-7 of it. Below e^-60 it gives 0, so that no product is subnormal.
INLINE vf exp_of_negative(vf x) {
    // x = n ln 2 + r. Adding this rounds to a whole n, and leaves n + 127, an exponent, in the low bits.
    const vf large = f_set(0x1.8p23f + 127), shifted = f_fma(x, f_set(1.44269504f), large);
    const vf n = f_sub(shifted, large);
    const vf r = f_fma(n, f_set(2.12194440e-4f), f_fma(n, f_set(-0.693359375f), x));
    static const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vf sum = f_set(1.0f / 720);
    EACH(i, 6) sum = f_fma(sum, r, f_set(taylor[i]));
    return f_select(f_less(x, f_set(-60)), f_zero(), f_mul(sum, f_from_bits(i_left(f_bits(shifted), 23))));
}

// The microkernel: sums[r] += a[r][k * step] * row k of `b`, for each k below `depth`.
INLINE void add_products(const float *const a[ATTENTION_ROWS], size_t step, const float *b, size_t depth,
                         vf sums[ATTENTION_ROWS][QUERY_VECTORS]) {
    for (size_t k = 0; k < depth; k++) {
        vf row[QUERY_VECTORS];
        EACH(v, QUERY_VECTORS) row[v] = f_load(b + k * QUERY_LANES + v * LANES);
        EACH(r, ATTENTION_ROWS) {
            const vf factor = f_set(a[r][k * step]);
            EACH(v, QUERY_VECTORS) sums[r][v] = f_fma(factor, row[v], sums[r][v]);
        }
    }
}

// Row i of `scores` is for key `first` + i. Up to three rows past `count` repeat the last.
NOINLINE void score_keys(const pq_heads *keys, size_t first, size_t count, const float *queries,
                         float *scores) {
    for (size_t i = 0; i < count; i += ATTENTION_ROWS) {
        const float *rows[ATTENTION_ROWS];
        vf sums[ATTENTION_ROWS][QUERY_VECTORS];
        EACH(r, ATTENTION_ROWS) {
            rows[r] = keys->data + (first + min_size(i + r, count - 1)) * keys->token_stride;
            EACH(v, QUERY_VECTORS) sums[r][v] = f_zero();
        }
        add_products(rows, 1, queries, keys->size, sums);
        EACH(r, ATTENTION_ROWS)
            EACH(v, QUERY_VECTORS) f_store(scores + (i + r) * QUERY_LANES + v * LANES, sums[r][v]);
    }
}

// result = result * decay + the values of `count` keys from `first` on, times their `weights`.
NOINLINE void add_values(const pq_heads *values, size_t first, size_t count, const float *weights,
                         const vf decay[QUERY_VECTORS], float *result) {
    for (size_t i = 0; i < values->size; i += ATTENTION_ROWS, result += ATTENTION_ROWS * QUERY_LANES) {
        const float *columns[ATTENTION_ROWS];
        vf sums[ATTENTION_ROWS][QUERY_VECTORS];
        EACH(r, ATTENTION_ROWS) {
            columns[r] = values->data + first * values->token_stride + min_size(i + r, values->size - 1);
            EACH(v, QUERY_VECTORS) sums[r][v] = f_mul(f_load(result + r * QUERY_LANES + v * LANES), decay[v]);
        }
        add_products(columns, values->token_stride, weights, count, sums);
        EACH(r, ATTENTION_ROWS)
            EACH(v, QUERY_VECTORS) f_store(result + r * QUERY_LANES + v * LANES, sums[r][v]);
    }
}

// Turns one vector's column of scores into weights, and returns what earlier weights must be multiplied by.
INLINE vf soften(float *scores, size_t count, vf *largest, vf *total) {
    vf peak = *largest, sum = f_zero();
    for (size_t i = 0; i < count; i++) peak = f_max(peak, f_load(scores + i * QUERY_LANES));
    for (size_t i = 0; i < count; i++) {
        const vf weight = exp_of_negative(f_sub(f_load(scores + i * QUERY_LANES), peak));
        f_store(scores + i * QUERY_LANES, weight);
        sum = f_add(sum, weight);
    }
    const vf decay = exp_of_negative(f_sub(*largest, peak));
    *largest = peak;
    *total = f_fma(*total, decay, sum);
    return decay;
}

// Up to QUERY_LANES queries. Spare lanes repeat the last.
NOINLINE void attend_tile(const pq_attention_head *head, size_t first, size_t count, float *scratch) {
    const size_t key_size = head->keys.size, value_size = head->values.size, end = first + count;
    float *queries = scratch, *scores = queries + key_size * QUERY_LANES;
    float *result = scores + ATTENTION_KEYS * QUERY_LANES;
    for (size_t lane = 0; lane < QUERY_LANES; lane++) {
        const float *query =
            head->queries.data + min_size(first + lane, end - 1) * head->queries.token_stride;
        for (size_t i = 0; i < key_size; i++) queries[i * QUERY_LANES + lane] = query[i] * head->scale;
    }
    memset(result, 0, (value_size + ATTENTION_ROWS) * QUERY_LANES * sizeof(float));

    vf largest[QUERY_VECTORS], total[QUERY_VECTORS], decay[QUERY_VECTORS];
    EACH(v, QUERY_VECTORS) largest[v] = f_set(-INFINITY), total[v] = f_zero();
    for (size_t key = 0; key < end; key += ATTENTION_KEYS) {
        const size_t keys = min_size(ATTENTION_KEYS, end - key);
        score_keys(&head->keys, key, keys, queries, scores);
        // Key `first` + n comes after the queries in the first n lanes.
        for (size_t later = key > first ? key : first; later < key + keys; later++)
            for (size_t lane = 0; lane < later - first; lane++)
                scores[(later - key) * QUERY_LANES + lane] = -INFINITY;
        EACH(v, QUERY_VECTORS) decay[v] = soften(scores + v * LANES, keys, &largest[v], &total[v]);
        add_values(&head->values, key, keys, scores, decay, result);
    }

    float shares[QUERY_LANES];
    EACH(v, QUERY_VECTORS) f_store(shares + v * LANES, f_div(f_set(1), total[v]));
    for (size_t lane = 0; lane < count; lane++) {
        float *out = head->out.data + (first + lane) * head->out.token_stride;
        for (size_t i = 0; i < value_size; i++) out[i] = result[i * QUERY_LANES + lane] * shares[lane];
    }
}

NOINLINE void attention(const pq_attention_head *head, size_t first, size_t count, float *scratch) {
    for (size_t done = 0; done < count; done += QUERY_LANES)
        attend_tile(head, first + done, min_size(QUERY_LANES, count - done), scratch);
}
