// The integer part of the microkernels: one group of a tile's columns, multiplied and summed exactly.
#pragma once
#include "tile.h"

// With 16-bit sums, two products of an unsigned byte and a signed one could saturate. So for wide codes the
// activation's sign moves to the weight, and then a pair is at most 2 * 127 * 128 = 32512.
INLINE bool splits_signs(const pq_layout *f) { return HAS_16_BIT_SUMS && is_wide(f); }

// What sums_add is told of the codes. A 16-bit sum starts from minus the zero point times the activations,
// and may wrap on the way, so only the size of the values counts.
INLINE int panel_max_code(const pq_layout *f) {
    return HAS_16_BIT_SUMS ? max_int(negative_range(f), positive_range(f)) : max_code_of(f);
}

// A 16-bit sum takes half of a run's products: 16 * 16 * 127 = 32512 fits, as do 8 * 32 * 127 and 4 * 64 *
// 127.
INLINE int run_of(const pq_layout *f) {
    const int code = panel_max_code(f);
    return min_int(slice_group(f), !HAS_16_BIT_SUMS || is_wide(f) || code <= 16 ? 32 : code <= 32 ? 16 : 8);
}

// The activations that the microkernels read, with a scale for each `block` columns.
INLINE pq_activation_format panel_activations(const pq_layout *f, int block) {
    const pq_activation_sums for_offsets = block == SLICE ? SUMS_SCALED : SUMS_IN_DIGITS;
    return (pq_activation_format){.block = block,
                                  .group = slice_group(f),
                                  .run = run_of(f),
                                  .splits_signs = splits_signs(f),
                                  .sums = has_offset(f) ? for_offsets : SUMS_START,
                                  .zero_point = int8_zero_point(f),
                                  .start_bits = block == SLICE ? FLOAT_SUM_START : 0};
}

// Where a microkernel finds one group's codes.
typedef struct {
    bool is_packed;
    const uint8_t *panels[MAX_TILE_PANELS]; // the packed block, or the group's own int8 codes
    k_unroll at;                            // this and the next are only for packed codes
    int column;                             // of the group, within the K-unroll
} group_codes;

// Which of the group's words a step takes. In the order 0, 4, 1, 5, a loaded word's high nibbles are used
// right after its low ones.
INLINE int word_for_step(const group_codes *w, int run_columns, int run, int step) {
    return w->at.loads_once && run_columns == SLICE ? step / 2 + step % 2 * 4 : run * run_columns / 4 + step;
}

INLINE vi load_codes(const pq_layout *f, const group_codes *w, int panel, int word) {
    return w->is_packed ? panel_codes(f, w->panels[panel], w->at, w->column + 4 * word)
                        : in_register(i_load(w->panels[panel] + word * VECTOR_BYTES));
}

INLINE vi load_start(pq_activation_format a, const tile_inputs *x, int token, int run) {
    const bool is_stored = a.sums == SUMS_START && (a.zero_point || a.splits_signs);
    return i_set(is_stored ? read_u32(input_of(x, token) + sums_at(a) + 4 * run) : a.start_bits);
}

typedef sums tile_sums[MAX_TILE_PANELS][MAX_TILE_TOKENS];

// Multiplies the `run`th run of a group by the tokens' current records.
INLINE void multiply_run(const pq_layout *f, pq_activation_format a, const group_codes *w,
                         const tile_inputs *x, int run, int panels, int tokens, tile_sums s) {
    EACH(t, tokens)
        EACH(p, panels) s[p][t] = sums_resume(load_start(a, x, t, run));
    EACH(step, a.run / 4) {
        const int word = word_for_step(w, a.run, run, step);
        vi codes[MAX_TILE_PANELS];
        EACH(p, panels) codes[p] = load_codes(f, w, p, word);
        EACH(t, tokens) {
            const four_words words = load_four_words(input_of(x, t) + word / 4 * 16);
            EACH(p, panels)
                s[p][t] = sums_add_word(s[p][t], codes[p], words, word % 4, step, panel_max_code(f));
        }
    }
}

#if HAS_16_BIT_SUMS
INLINE void multiply_split_panels(const pq_layout *f, const group_codes *w, const tile_inputs *x,
                                  const vi *subs, int first, int panels, int tokens,
                                  vi totals[MAX_TILE_PANELS][MAX_TILE_TOKENS]) {
    EACH(step, SLICE / 4) {
        const int word = word_for_step(w, SLICE, 0, step);
        vi codes[MAX_TILE_PANELS];
        EACH(p, panels) codes[p] = load_codes(f, w, first + p, word);
        EACH(t, tokens) {
            const vi sizes = i_set(read_u32(input_of(x, t) + 4 * word));
            const vi signs = i_set(read_u32(input_of(x, t) + SLICE + 4 * word));
            EACH(p, panels) {
                const sums pair = sums_add(sums_start(i_set(0)), sizes, i_xor(codes[p], signs), 0, 127);
                totals[first + p][t] = scaled_add(totals[first + p][t], pair, subs[first + p]);
            }
        }
    }
}

// For a format that splits signs: adds a group's products, times each panel's sub-scale, to `totals`. The
// sub-scales are as scaled_add takes them. The caller adds the group's start.
INLINE void multiply_split_group(const pq_layout *f, const group_codes *w, const tile_inputs *x,
                                 const vi *subs, int panels, int tokens,
                                 vi totals[MAX_TILE_PANELS][MAX_TILE_TOKENS]) {
    // Looking up two panels' codes in turn needs more registers than there are, and one token gains nothing
    // by it.
    const int together = tokens == 1 && f->codebook ? 1 : panels;
    EACH(i, panels / together) multiply_split_panels(f, w, x, subs, i * together, together, tokens, totals);
}
#endif
