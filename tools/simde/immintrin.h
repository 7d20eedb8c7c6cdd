// Stands in for the compiler's <immintrin.h> where tools/emulate.py runs the AVX-512 and AVX-VNNI kernels on
// a CPU with AVX2 alone. SIMDe supplies most of the intrinsics. Add any that it lacks at the end.
#ifndef PQ_EMULATED_IMMINTRIN
#define PQ_EMULATED_IMMINTRIN
#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "compiler.h"

// An emulated vector fits in no register.
#undef OPAQUE
#define OPAQUE(variable, kind) (void)(variable)

// The linker's --wrap sends dispatch here, so that it chooses the best ISA that was built.
__attribute__((weak)) unsigned __wrap_pq_cpu_features(void) { return ~0u; }

// ---- What SIMDe 0.8.2 lacks

// Defines a function that casts each lane of a vector to another type.
#define DEFINE_CAST(name, from_vector, from_lane, to_vector, to_lane)                                        \
    static inline to_vector name(from_vector v) {                                                            \
        from_lane in[sizeof(from_vector) / sizeof(from_lane)];                                               \
        to_lane out[sizeof(to_vector) / sizeof(to_lane)];                                                    \
        to_vector result;                                                                                    \
        memcpy(in, &v, sizeof v);                                                                            \
        for (size_t i = 0; i < sizeof out / sizeof *out; i++) out[i] = (to_lane)in[i];                       \
        memcpy(&result, out, sizeof result);                                                                 \
        return result;                                                                                       \
    }

#define _mm512_cvtepi32_epi16 emulated_cvtepi32_epi16
DEFINE_CAST(emulated_cvtepi32_epi16, __m512i, int32_t, __m256i, int16_t)
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
DEFINE_CAST(emulated_cvtepi8_epi32, __m128i, int8_t, __m512i, int32_t)
#define _mm512_cvtepu8_epi16 emulated_cvtepu8_epi16
DEFINE_CAST(emulated_cvtepu8_epi16, __m256i, uint8_t, __m512i, uint16_t)
#define _mm512_cvtpd_ps emulated_cvtpd_ps
DEFINE_CAST(emulated_cvtpd_ps, __m512d, double, __m256, float)
#define _mm512_cvtps_pd emulated_cvtps_pd
DEFINE_CAST(emulated_cvtps_pd, __m256, float, __m512d, double)

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(v, rounding)                                                                         \
    _mm256_set_m128i(_mm256_cvtps_ph(_mm512_extractf32x8_ps(v, 1), rounding),                                \
                     _mm256_cvtps_ph(_mm512_castps512_ps256(v), rounding))

#define _mm512_reduce_add_ps emulated_reduce_add_ps
static inline float emulated_reduce_add_ps(__m512 v) {
    float lanes[16];
    memcpy(lanes, &v, sizeof v);
    for (int width = 8; width; width /= 2)
        for (int i = 0; i < width; i++) lanes[i] += lanes[i + width];
    return lanes[0];
}

#define _mm512_cmpeq_epi16_mask(a, b) (_mm512_cmpge_epu16_mask(a, b) & _mm512_cmpge_epu16_mask(b, a))
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

#endif
