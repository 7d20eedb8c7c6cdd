// What every file of units/ starts with. Each is compiled once for each ISA, whose header defines:
//     ISA          its name
//     INT8_ONLY    1 if all that it adds to its fallback is a better sums_add
//     tuning       a pq_tuning
//     PACKED_TILES(X, f), INT8_PANEL_TILES(X, f), FLOAT_TILES(X, f)
//                  its microkernels, most tokens first, as X(kind, panels, tokens, f).
//                  PACKED_SUPERBLOCK_TILES may give superblocks others.
#pragma once
#include PQ_ISA_HEADER

#include "basics.h"

#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define QUOTE_NOW(text) #text
#define QUOTE(text) QUOTE_NOW(text)

#define KERNEL(what, name) JOIN(pq_##what##_##name##_, ISA) // such as pq_dot_q4_0_avx2
#define OVERLAY(unit) JOIN(pq_overlay_##unit##_, ISA)
#define LAYOUT(name) (&pq_layouts[PQ_##name])

// A quick build, with -DPQ_ONLY_FORMAT=q4_0, leaves all other formats inherited.
#ifdef PQ_ONLY_FORMAT
#define IS_BUILT(name) (PQ_##name == JOIN(PQ_, PQ_ONLY_FORMAT))
#else
#define IS_BUILT(name) true
#endif

// Calls set_<name> for a format that is built. The compiler drops the kernels of the others.
#define SET_FORMAT(name)                                                                                     \
    if (IS_BUILT(name)) set_##name(&table->formats[PQ_##name]);

// A format's quantize kernel, which runs `loop` on its layout, and its set_<name>.
#define DEFINE_QUANTIZER(name, loop)                                                                         \
    NOINLINE size_t KERNEL(quantize, name)(const pq_rule *rule, const uint8_t *x, pq_dtype dtype,            \
                                           size_t rows, size_t columns, uint8_t *out) {                      \
        return loop(LAYOUT(name), rule, x, dtype, rows, columns, out);                                       \
    }                                                                                                        \
    INLINE void set_##name(pq_format_kernels *kernels) { kernels->quantize = KERNEL(quantize, name); }
