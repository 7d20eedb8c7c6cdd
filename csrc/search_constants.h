// The numbers that define each way of choosing a scale. Changing one changes the bytes that are written.
// Those of ggml's searches are from ggml-quants.c (MIT licence, the ggml authors).
#pragma once
#include "formats.h"

#define NEGLIGIBLE 1e-15f // ggml's GROUP_MAX_EPS: its searches treat a group below this as zero
#define TOO_LARGE 1e9f    // no float16 scale is this large, and below it no search overflows

// ---- ggml's searches

// The arguments of make_qkx2_quants and make_qkx3_quants: rmin, rdelta, nstep and use_mad.
typedef struct {
    float first, spacing;
    int last;
    bool absolute; // judge by absolute error, not squared
} pq_offset_tries;

INLINE pq_offset_tries offset_tries_of(const pq_layout *f, bool importance) {
    if (importance) return (pq_offset_tries){-0.9f, 0.05f, 36, false};
    if (bits_of(f->codes) == 4) return (pq_offset_tries){-1.0f, 0.1f, 20, false};
    return (pq_offset_tries){-0.5f, 0.1f, 15, f->quantizer == QUANTIZER_Q2_K};
}

// Where try number `step`, from 0 to `last`, puts a group's maximum: near the top code.
INLINE float code_of_maximum(pq_offset_tries tries, int top, int step) {
    return tries.first + tries.spacing * (float)step + (float)top;
}

enum {
    SCALE_TRIES = 9,     // make_qx_quants maps the absmax to the lowest code, +- this many tenths
    SUB_SCALE_TRIES = 4, // make_qp_quants maps the maximum to the top code, +- this many tenths
    CODEBOOK_TRIES = 7,  // iq4 maps the absmax to its codebook's lowest entry, +- this many
    REFINE_PASSES = 5,   // of make_q3_quants and make_qp_quants, which move one code at a time
};

// Whether importance makes ggml search for a scale that it otherwise takes from the block's range.
INLINE bool searches_with_importance(const pq_layout *f) {
    return f->quantizer == QUANTIZER_FULL_RANGE || f->quantizer == QUANTIZER_MIN_MAX;
}

// ---- The values of the two end codes. In q4_0 the far end is -8 and the near end is 7.

INLINE int far_end(const pq_layout *f) {
    const int highest = top_of(f->codes) - f->codes.zero_point;
    return highest > f->codes.zero_point ? highest : -f->codes.zero_point;
}
INLINE int near_end(const pq_layout *f) { return top_of(f->codes) - 2 * f->codes.zero_point - far_end(f); }

// ---- rmse, mad and weighted, which are pyquant's own

// They map the absmax to FIT_STEPS places around each end, and then nudge the best scale up and down.
enum { FIT_STEPS = 24, FIT_NUDGES = 4 };
INLINE float fit_divisor(int end, int step) {
    const float from = 0.75f * (float)end, to = (float)(end < 0 ? end - 2 : end + 2);
    return from + (to - from) * (float)step / (FIT_STEPS - 1);
}
INLINE float fit_nudge(int end, int step) { return 1 + 0.04f * (float)step / (float)end; }

// With an offset, they instead move each end of the range inward by FIT_INSETS amounts, counted in codes.
enum { FIT_INSETS = 11 };
INLINE float fit_inset(int step) { return 0.25f * (float)(step - 4); }

// Last, they try each scale that the weights are multiples of, to within this part of it. That allows for
// multiples that were then rounded: to bfloat16 up to 16 of them, and to float16 up to 128.
#define FIT_MULTIPLE_TOLERANCE 0.125f

// ---- Activations below this share one scale, so that its inverse stays finite.
#define SMALLEST_ACTIVATION 0x1p-119f
