// What the 128- and 256-bit primitives share: both keep their 16-bit numbers in one xmm register.
#pragma once

INLINE __m128i load_quad(const uint8_t *p) { return _mm_loadu_si128((const __m128i *)p); }
INLINE __m128 load_four_doubles(const uint8_t *p) {
    return _mm256_cvtpd_ps(_mm256_loadu_pd((const double *)p));
}
INLINE void store_four_doubles(uint8_t *p, __m128 v) { _mm256_storeu_pd((double *)p, _mm256_cvtps_pd(v)); }

INLINE float sum_of_four(__m128 v) {
    v = _mm_add_ps(v, _mm_movehl_ps(v, v));
    return _mm_cvtss_f32(_mm_add_ss(v, _mm_movehdup_ps(v)));
}

// Joins four numbers at a time in an integer register, which leaves the vector units to the products.
INLINE vh h_gather(const uint8_t *p, const int at[LANES], int limit) {
    (void)limit;
    if (at[0] == at[LANES - 1]) return _mm_set1_epi16((short)read_u16(p + at[0]));
    uint64_t joined[2] = {0, 0};
    EACH(i, LANES) joined[i / 4] |= (uint64_t)read_u16(p + at[i]) << 16 * (i % 4);
    return _mm_set_epi64x((long long)joined[1], (long long)joined[0]);
}
