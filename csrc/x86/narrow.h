// What the 128- and 256-bit primitives share: both keep their 16-bit numbers in one xmm register.
#pragma once

#define VECTOR_REGISTERS 16

INLINE vf f_round(vf v) { return MM(round_ps)(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }

INLINE __m128i load_128(const uint8_t *p) { return _mm_loadu_si128((const __m128i *)p); }
INLINE __m128 load_four_doubles(const uint8_t *p) {
    return _mm256_cvtpd_ps(_mm256_loadu_pd((const double *)p));
}
INLINE void store_four_doubles(uint8_t *p, __m128 v) { _mm256_storeu_pd((double *)p, _mm256_cvtps_pd(v)); }

INLINE float sum_of_four(__m128 v) {
    v = _mm_add_ps(v, _mm_movehl_ps(v, v));
    return _mm_cvtss_f32(_mm_add_ss(v, _mm_movehdup_ps(v)));
}

INLINE vh h_gather(const uint8_t *p, const int at[LANES], int limit) {
    (void)limit;
    return LANES == 4 ? gather_four(p, at) : gather_eight(p, at);
}
