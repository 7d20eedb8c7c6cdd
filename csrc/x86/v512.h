// The primitives on 512-bit registers. vector/primitives.h says what each must do.
#pragma once
#include "vector/primitives.h"

#include <immintrin.h>

#define LANES 16
#define HAS_ROTATE 1
#define HAS_FLOAT_LOOK_UP 1
#define HAS_MASK_REGISTERS 1
#define MM(name) _mm512_##name
#define SI(name) _mm512_##name##_si512
typedef __m512 vf;
typedef __m512i vi;
typedef __m256i vh;
typedef __mmask16 vm;

INLINE vf f_from_bits(vi v) { return _mm512_castsi512_ps(v); }
INLINE vi i_of(const int v[LANES]) {
    return _mm512_set_epi32(v[15], v[14], v[13], v[12], v[11], v[10], v[9], v[8], v[7], v[6], v[5], v[4],
                            v[3], v[2], v[1], v[0]);
}

#include "common.h"

INLINE vf f_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf f_round(vf v) { return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
INLINE vf f_look_up(vf table, vi index) { return _mm512_permutexvar_ps(index, table); }
INLINE float f_sum(vf v) { return _mm512_reduce_add_ps(v); }

INLINE vm m_and(vm a, vm b) { return a & b; }
INLINE vm m_or(vm a, vm b) { return a | b; }
INLINE unsigned m_bits(vm m) { return m; }
INLINE vm f_less(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
INLINE vm f_at_most(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
INLINE vm f_equal(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
INLINE vf f_select(vm m, vf yes, vf no) { return _mm512_mask_blend_ps(m, no, yes); }
INLINE vf f_add_where(vm m, vf a, vf b) { return _mm512_mask_add_ps(a, m, a, b); }

INLINE vf f_load_doubles(const uint8_t *p) {
    const __m256 low = _mm512_cvtpd_ps(_mm512_loadu_pd(p)), high = _mm512_cvtpd_ps(_mm512_loadu_pd(p + 64));
    return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}
INLINE void f_store_doubles(uint8_t *p, vf v) {
    _mm512_storeu_pd(p, _mm512_cvtps_pd(_mm512_castps512_ps256(v)));
    _mm512_storeu_pd(p + 64, _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1)));
}

INLINE __m128i load_128(const uint8_t *p) { return _mm_loadu_si128((const __m128i *)p); }
INLINE vi i_load_signed_bytes(const uint8_t *p) { return _mm512_cvtepi8_epi32(load_128(p)); }
INLINE vi i_right_by(vi v, int n) { return _mm512_srlv_epi32(v, i_set(n)); }
INLINE vi i_right_each(vi v, const int n[LANES]) { return _mm512_rorv_epi32(v, i_of(n)); }

INLINE vi b_times_sign(vi v, vi of) { return _mm512_mask_sub_epi8(v, _mm512_movepi8_mask(of), i_set(0), v); }
INLINE vi b_or_where(vi v, vi bytes, vi bit, vi value) {
    return _mm512_mask_add_epi8(v, _mm512_test_epi8_mask(bytes, bit), v, value);
}

INLINE vh h_load(const uint8_t *p) { return _mm256_loadu_si256((const vh *)p); }
INLINE void h_store(uint8_t *p, vh v) { _mm256_storeu_si256((vh *)p, v); }
INLINE vi h_widen(vh v) { return _mm512_cvtepu16_epi32(v); }
INLINE vh h_narrow(vi v) { return _mm512_cvtepi32_epi16(v); }
INLINE vf h_to_float(vh v) { return _mm512_cvtph_ps(v); }
INLINE vh h_from_float(vf v) { return _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

// Where a 64-byte load that takes in `at` can start, in steps of `unit`, without passing `limit`.
INLINE int window_for(int at, int unit, int limit) {
    return at + 64 <= limit ? at : at - (at + 64 - limit + unit - 1) / unit * unit;
}

// Picks `count` 16-bit numbers that lie within 128 bytes, and repeats them across the result.
INLINE vh pick_words(const uint8_t *p, const int *at, int count, int limit) {
    const int first = window_for(at[0], 2, limit), last = at[count - 1];
    const int second = last < first + 64 ? first : window_for(first + 64, 2, limit);
    int order[LANES] = {0};
    EACH(i, LANES) {
        const int byte = at[i % count];
        order[i / 2] |= (byte < first + 64 ? byte - first : 64 + byte - second) / 2 << i % 2 * 16;
    }
    return _mm512_castsi512_si256(
        second == first ? _mm512_permutexvar_epi16(i_of(order), i_load(p + first))
                        : _mm512_permutex2var_epi16(i_load(p + first), i_of(order), i_load(p + second)));
}

// Numbers that lie close together are picked from wide loads: all 16 at once, or 8 or 4 at a time.
INLINE vh h_gather(const uint8_t *p, const int at[LANES], int limit) {
    const int count = at[15] - at[0] < 128 ? 16 : at[7] - at[0] < 128 ? 8 : 4;
    bool picks = limit >= 64 && at[0] != at[7] && at[3] - at[0] < 128;
    EACH(i, LANES) picks &= at[i] % 2 == 0 && (i == 0 || at[i] >= at[i - 1]);
    if (!picks)
        return _mm256_inserti128_si256(_mm256_castsi128_si256(gather_eight(p, at)), gather_eight(p, at + 8),
                                       1);
    vh parts[4];
    EACH(i, LANES / count) parts[i] = pick_words(p, at + i * count, count, limit);
    if (count == 4)
        EACH(i, 2) parts[i] = _mm256_blend_epi32(parts[2 * i], parts[2 * i + 1], 0xcc);
    return count == 16 ? parts[0] : _mm256_blend_epi32(parts[0], parts[1], 0xf0);
}

INLINE vi load_4x128(const uint8_t *a, const uint8_t *b, const uint8_t *c, const uint8_t *d) {
    vi v = _mm512_inserti32x4(_mm512_castsi128_si512(load_128(a)), load_128(b), 1);
    v = _mm512_inserti32x4(v, load_128(c), 2);
    return _mm512_inserti32x4(v, load_128(d), 3);
}

INLINE bool in_window(int at, int start) {
    return at >= start && at + 16 <= start + 64 && (at - start) % 4 == 0;
}

// As few loads as the places allow: one broadcast, one or two wide loads and a permute, or four narrow loads.
INLINE vi l128_gather(const uint8_t *p, const int at[LANES_128], int limit) {
    if (at[0] == at[1] && at[0] == at[2] && at[0] == at[3])
        return _mm512_broadcast_i32x4(load_128(p + at[0]));
    if (at[1] == at[0] + 16 && at[2] == at[0] && at[3] == at[1])
        return _mm512_broadcast_i64x4(h_load(p + at[0]));
    const int first = window_for(at[0], 4, limit);
    int second = first, order[LANES];
    bool fits = limit >= 68, straight = true;
    EACH(q, LANES_128) {
        if (!in_window(at[q], first) && second == first) second = window_for(at[q], 4, limit);
        const bool early = in_window(at[q], first);
        fits &= early || in_window(at[q], second);
        straight &= at[q] == first + 16 * q;
        EACH(i, 4) order[4 * q + i] = (early ? (at[q] - first) / 4 : 16 + (at[q] - second) / 4) + i;
    }
    if (!fits) return load_4x128(p + at[0], p + at[1], p + at[2], p + at[3]);
    if (straight) return i_load(p + first);
    if (second == first) return _mm512_permutexvar_epi32(i_of(order), i_load(p + first));
    return _mm512_permutex2var_epi32(i_load(p + first), i_of(order), i_load(p + second));
}

INLINE vi load_2x256(const uint8_t *a, const uint8_t *b) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(h_load(a)), h_load(b), 1);
}

INLINE void l128_load_pairs(const uint8_t *p, const int at[LANES_128], vi v[2]) {
    EACH(i, 2) v[i] = load_2x256(p + at[2 * i], p + at[2 * i + 1]);
}
INLINE void l128_unzip(vi v[2]) {
    const vi evens = _mm512_shuffle_i32x4(v[0], v[1], 0x88);
    v[1] = _mm512_shuffle_i32x4(v[0], v[1], 0xdd);
    v[0] = evens;
}

INLINE vi l128_load(const uint8_t *p, size_t stride) {
    return load_4x128(p, p + stride, p + 2 * stride, p + 3 * stride);
}
INLINE void l128_store(uint8_t *p, size_t stride, vi v) {
    _mm_storeu_si128((__m128i *)p, _mm512_castsi512_si128(v));
    _mm_storeu_si128((__m128i *)(p + stride), _mm512_extracti32x4_epi32(v, 1));
    _mm_storeu_si128((__m128i *)(p + 2 * stride), _mm512_extracti32x4_epi32(v, 2));
    _mm_storeu_si128((__m128i *)(p + 3 * stride), _mm512_extracti32x4_epi32(v, 3));
}

// a0 a1 a2 a3, b0 .., c0 .., d0 ..  ->  a0 b0 c0 d0, a1 .., a2 .., a3 .., where each name is a 128-bit lane
INLINE void l128_swap(vi v[LANES_128]) {
    const vi ab02 = _mm512_shuffle_i32x4(v[0], v[1], 0x88), ab13 = _mm512_shuffle_i32x4(v[0], v[1], 0xdd);
    const vi cd02 = _mm512_shuffle_i32x4(v[2], v[3], 0x88), cd13 = _mm512_shuffle_i32x4(v[2], v[3], 0xdd);
    v[0] = _mm512_shuffle_i32x4(ab02, cd02, 0x88);
    v[1] = _mm512_shuffle_i32x4(ab13, cd13, 0x88);
    v[2] = _mm512_shuffle_i32x4(ab02, cd02, 0xdd);
    v[3] = _mm512_shuffle_i32x4(ab13, cd13, 0xdd);
}

INLINE vi l128_interleave(vi v) {
    int order[LANES];
    EACH(i, LANES) order[i] = i % 4 * 4 + i / 4;
    return _mm512_permutexvar_epi32(i_of(order), v);
}
