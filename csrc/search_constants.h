// The numbers that define each way of choosing a scale. Changing one changes the bytes that are written.
#pragma once
#include "formats.h"

#define NEGLIGIBLE 1e-15f // ggml's searches treat a group below this as zero
#define TOO_LARGE 1e9f    // no float16 scale reaches this, and below it no search overflows

// A search with an offset tries to span the group with top code + first + i * step codes, for i in 0..last.
typedef struct {
    float first, step;
    int last;
    bool absolute; // judge by absolute error, not squared
} pq_range_search;

INLINE pq_range_search range_search_of(const pq_layout *f, bool importance) {
    if (importance) return (pq_range_search){-0.9f, 0.05f, 36, false};
    if (bits_of(f->codes) == 4) return (pq_range_search){-1.0f, 0.1f, 20, false};
    return (pq_range_search){-0.5f, 0.1f, 15, f->quantizer == QUANTIZER_Q2_K};
}

enum {
    SCALE_TRIES = 9,    // a search without an offset tries the end code +- this many tenths
    SUB_TRIES = 4,      // the same, for sub-scales under importance
    CODEBOOK_TRIES = 7, // iq4 tries its lowest level +- this many
    REFINE_PASSES = 5,  // passes that move one code at a time
};

// The code, less its zero, that full range gives the absmax: whichever end is further out.
INLINE int far_end(const pq_layout *f) {
    const int above = top_of(f->codes) - f->codes.zero_point;
    return above > f->codes.zero_point ? above : -f->codes.zero_point;
}
INLINE int near_end(const pq_layout *f) { return top_of(f->codes) - 2 * f->codes.zero_point - far_end(f); }

// rmse, mad and weighted send the absmax to FIT_STEPS places around each end code, then nudge the best
// scale.
enum { FIT_STEPS = 24, FIT_NUDGES = 4 };
INLINE float fit_divisor(int end, int step) {
    const float from = 0.75f * (float)end, to = (float)(end < 0 ? end - 2 : end + 2);
    return from + (to - from) * (float)step / (FIT_STEPS - 1);
}
INLINE float fit_nudge(int end, int step) { return 1 + 0.04f * (float)step / (float)end; }

// With an offset they pull each end of the range in by FIT_INSETS amounts, in codes.
enum { FIT_INSETS = 11 };
INLINE float fit_inset(int step) { return 0.25f * (float)(step - 4); }

// Activations below this share one scale, so that its inverse stays finite.
#define SMALLEST_ACTIVATION 0x1p-119f
