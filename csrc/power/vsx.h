// VSX on little-endian POWER8 and later. vector/primitives.h says what each primitive must do.
#pragma once
#define ISA vsx
#define INT8_ONLY 0
#include <altivec.h>
#undef bool // gcc takes the word for its vector flags

#include "vector/primitives.h"

typedef __vector float vf;
typedef __vector unsigned vi, vh; // 16-bit numbers stay in their lanes: float16 is done in software
typedef __vector signed vs;
typedef __vector unsigned char vb;

#include "vector/portable/operators.h"

INLINE vf f_sqrt(vf v) { return vec_sqrt(v); }
INLINE vf f_round(vf v) { return vec_round(v); }
INLINE vf f_fma(vf a, vf b, vf c) { return vec_madd(a, b, c); }
INLINE vf f_clamp(vf v, vf low, vf high) { return vec_min(vec_max(v, low), high); }
INLINE unsigned m_bits(vm m) { return (unsigned)vec_sums((vs)(m & (vi){1, 2, 4, 8}), (vs){0})[3]; }

INLINE vf f_load_doubles(const uint8_t *p) {
    return vec_float2((__vector double)i_load(p), (__vector double)i_load(p + 16));
}
INLINE void f_store_doubles(uint8_t *p, vf v) {
    i_store(p, (vi)vec_doubleh(v));
    i_store(p + 16, (vi)vec_doublel(v));
}

// Not vec_signed: under qemu 7.2, a NaN in one lane of its xvcvspsxws spoils the others.
INLINE vi i_truncate(vf v) { return (vi)__builtin_altivec_vctsxs(v, 0); }
INLINE vi i_round(vf v) { return i_truncate(f_round(v)); }
INLINE vi i_min(vi a, vi b) { return (vi)vec_min((vs)a, (vs)b); }
INLINE vi i_max(vi a, vi b) { return (vi)vec_max((vs)a, (vs)b); }
INLINE vi i_load_signed_bytes(const uint8_t *p) {
    return (vi)vec_unpackh(vec_unpackh((__vector signed char)i_set(read_u32(p))));
}

INLINE vi w_dot(vi a, vi b) { return (vi)vec_msum((__vector short)a, (__vector short)b, (vs){0}); }

INLINE vi b_min(vi a, vi b) { return (vi)vec_min((vb)a, (vb)b); }
INLINE vi b_shuffle(vi table, vi index) { return vec_perm(table, table, (vb)index); }
INLINE vi b_or_where(vi v, vi bytes, vi bit, vi value) {
    return vec_sel(v, (vi)vec_cmpeq((vb)(bytes & bit), (vb)bit), value);
}
INLINE vi b_narrow(vi a, vi b, vi c, vi d) {
    return (vi)vec_packsu(vec_packs((vs)a, (vs)b), vec_packs((vs)c, (vs)d));
}

INLINE vi b_narrow_signed(vi a, vi b, vi c, vi d) {
    return (vi)vec_packs(vec_packs((vs)a, (vs)b), vec_packs((vs)c, (vs)d));
}

// gcc 12 takes the wrong lane out of a little-endian merge that it can see into, so it is not shown them.
INLINE vi merged(vi v) {
    OPAQUE(v, "wa");
    return v;
}

INLINE vh h_load(const uint8_t *p) {
    const unsigned long long four = read_u64(p);
    return merged((vi)vec_mergeh((__vector unsigned short)vec_splats(four), (__vector unsigned short){0}));
}
INLINE void h_store(uint8_t *p, vh v) { write_u64(p, ((__vector unsigned long long)vec_pack(v, v))[0]); }
INLINE vi h_widen(vh v) { return v; }
INLINE vh h_narrow(vi v) { return v; }
INLINE vh h_gather(const uint8_t *p, const int at[LANES], int limit) {
    (void)limit;
    return (vh){read_u16(p + at[0]), read_u16(p + at[1]), read_u16(p + at[2]), read_u16(p + at[3])};
}

INLINE void l128_transpose(vi v[4]) {
    const vi ac01 = vec_mergeh(v[0], v[2]), ac23 = vec_mergel(v[0], v[2]);
    const vi bd01 = vec_mergeh(v[1], v[3]), bd23 = vec_mergel(v[1], v[3]);
    v[0] = merged(vec_mergeh(ac01, bd01));
    v[1] = merged(vec_mergel(ac01, bd01));
    v[2] = merged(vec_mergeh(ac23, bd23));
    v[3] = merged(vec_mergel(ac23, bd23));
}
INLINE vi l128_add_pairs(vi a, vi b, int largest) {
    (void)largest;
    typedef __vector unsigned long long pairs;
    return vec_pack((pairs)a, (pairs)b) + vec_pack((pairs)a >> 32, (pairs)b >> 32);
}

// vmsummbm multiplies signed by unsigned bytes and sums in 32 bits, so wide codes get 128 added.
enum { WIDE_ZERO_POINT = 128, SIGNED_CODES = 0 };
typedef vi sums, four_words;
INLINE sums sums_start(vi start) { return start; }
INLINE vi sums_total(sums s) { return s; }
INLINE sums sums_add(sums s, vi w, vi x, int step, int max_code) {
    (void)step, (void)max_code;
    return (vi)vec_msum((__vector signed char)x, (vb)w, (vs)s);
}
INLINE four_words load_four_words(const uint8_t *p) { return i_load(p); }
INLINE sums sums_add_word(sums s, vi w, four_words x, int word, int step, int max_code) {
    return sums_add(s, w, i_set(x[word]), step, max_code);
}

#include "vector/portable/scaled_sums.h"
#include "vector/portable/soft_float16.h"

#define PACKED_TILES(X, f) X(packed, 1, 2, f) X(packed, 2, 1, f) X(packed, 1, 1, f)
#define INT8_PANEL_TILES(X, f) X(int8_panel, 2, 4, f) X(int8_panel, 2, 2, f)
#define FLOAT_TILES(X, f) X(float, 2, 8, f) X(float, 2, 2, f) X(float, 2, 1, f)

static const pq_tuning tuning = {
    .int8_panel_from = 4, .int8_panel_from_costly = 4, .k_block = 1024, .superblock_unroll = 64};
