// The integer part of the microkernels: one run of a tile's columns, multiplied and summed exactly.
#pragma once
#include "tile.h"

// With 16-bit sums, two products of 8-bit codes could saturate. There each activation is split into two 4-bit
// digits, which doubles the multiplies but needs no trick with signs, and is right for the code -128.
INLINE int digits_for(const pq_layout *f) { return HAS_16_BIT_SUMS && is_wide(f) ? 2 : 1; }

// What sums_add is told of the codes. A 16-bit sum starts from minus the zero point times the activations,
// and may wrap on the way, so only the size of the values counts. 128 times a digit is below 16 times 127.
INLINE int panel_max_code(const pq_layout *f) {
    if (HAS_16_BIT_SUMS) return is_wide(f) ? 16 : max_int(negative_range(f), positive_range(f));
    return is_wide(f) ? WIDE_CODES : negative_range(f) + positive_range(f);
}

// A 16-bit sum takes half of a run's products: 16 * 16 * 127 = 32512 fits, as do 8 * 32 * 127 and 4 * 64 *
// 127.
INLINE int run_of(const pq_layout *f) {
    const int code = panel_max_code(f);
    return min_int(slice_group(f), !HAS_16_BIT_SUMS || code <= 16 ? 32 : code <= 32 ? 16 : 8);
}

// The activations that the microkernels read.
INLINE pq_activation_format panel_activations(const pq_layout *f) {
    return (pq_activation_format){.block = SLICE,
                                  .group = slice_group(f),
                                  .run = run_of(f),
                                  .digits = digits_for(f),
                                  .sums = has_offset(f) ? SUMS_SCALED : SUMS_START,
                                  .zero_point = panel_zero_point(f),
                                  .start_bits = FLOAT_SUM_START};
}

// Where a microkernel finds one group's codes.
typedef struct {
    bool is_packed;
    const uint8_t *panels[MAX_TILE_PANELS]; // the packed block, or the group's own int8 codes
    k_unroll at;                            // this and the next are only for packed codes
    int column;                             // of the group, within the K-unroll
} group_codes;

typedef sums tile_sums[MAX_TILE_PANELS][MAX_TILE_TOKENS][2]; // the last index is the digit

// Multiplies the `run`th run of a group by the tokens' current records.
INLINE void multiply_run(const pq_layout *f, pq_activation_format a, const group_codes *w,
                         const tile_inputs *x, int run, int panels, int tokens, tile_sums s) {
    const bool has_start = a.sums == SUMS_START && a.zero_point;
    EACH(t, tokens) {
        EACH(d, a.digits) {
            const uint8_t *stored = input_of(x, t) + sums_at(a) + 4 * (d * (a.group / a.run) + run);
            const vi start = i_set(has_start ? read_u32(stored) : a.start_bits);
            EACH(p, panels) s[p][t][d] = sums_resume(start);
        }
    }
    EACH(step, a.run / 4) {
        // Words 0, 4, 1, 5 and so on: a loaded word's high nibbles are used right after its low ones.
        const int word =
            w->at.loads_once && a.run == SLICE ? step / 2 + step % 2 * 4 : run * a.run / 4 + step;
        vi codes[MAX_TILE_PANELS];
        EACH(p, panels)
            codes[p] = w->is_packed ? panel_codes(f, w->panels[p], w->at, w->column + 4 * word)
                                    : i_load(w->panels[p] + word * VECTOR_BYTES);
        EACH(t, tokens) {
            EACH(d, a.digits) {
                const four_words words = load_four_words(input_of(x, t) + d * a.group + word / 4 * 16);
                EACH(p, panels)
                    s[p][t][d] =
                        sums_add_word(s[p][t][d], codes[p], words, word % 4, step, panel_max_code(f));
            }
        }
    }
}
