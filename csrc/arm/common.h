// The primitives of every Arm ISA, but for its sums. vector/primitives.h says what each must do.
#pragma once

// gcc's early scheduler hoists a whole tile's loads, and then spills the sums to make room for them. Older
// versions forget the command line's options here, so the one that decides our bytes is repeated.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-schedule-insns", "fp-contract=off")
#endif

#include "vector/primitives.h"

#include <arm_neon.h>

typedef float32x4_t vf;
typedef uint32x4_t vi;
typedef uint16x4_t vh;

#include "vector/portable/operators.h"

// Arm multiplies signed bytes by signed bytes.
enum { WIDE_ZERO_POINT = 0, SIGNED_CODES = 1 };

INLINE vf f_sqrt(vf v) { return vsqrtq_f32(v); }
INLINE vf f_round(vf v) { return vrndnq_f32(v); }
INLINE vf f_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf f_clamp(vf v, vf low, vf high) { return vminnmq_f32(vmaxnmq_f32(v, low), high); }
INLINE unsigned m_bits(vm m) { return vaddvq_u32(m & (vi){1, 2, 4, 8}); }

INLINE vf f_load_doubles(const uint8_t *p) {
    return vcvt_high_f32_f64(vcvt_f32_f64((float64x2_t)i_load(p)), (float64x2_t)i_load(p + 16));
}
INLINE void f_store_doubles(uint8_t *p, vf v) {
    i_store(p, (vi)vcvt_f64_f32(vget_low_f32(v)));
    i_store(p + 16, (vi)vcvt_high_f64_f32(v));
}

INLINE vi i_truncate(vf v) { return (vi)vcvtq_s32_f32(v); }
INLINE vi i_round(vf v) { return (vi)vcvtnq_s32_f32(v); }
INLINE vi i_min(vi a, vi b) { return (vi)vminq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE vi i_max(vi a, vi b) { return (vi)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE vi i_load_signed_bytes(const uint8_t *p) {
    return (vi)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)(float32x2_t){read_f32(p), 0})));
}

INLINE vi w_dot(vi a, vi b) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (vi)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

INLINE vi b_min(vi a, vi b) { return (vi)vminq_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE vi b_shuffle(vi table, vi index) { return (vi)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index); }
INLINE vi b_or_where(vi v, vi bytes, vi bit, vi value) {
    return vbslq_u32(value, (vi)vtstq_u8((uint8x16_t)bytes, (uint8x16_t)bit), v);
}

INLINE int16x8_t narrow_pair(vi a, vi b) { return vqmovn_high_s32(vqmovn_s32((int32x4_t)a), (int32x4_t)b); }
INLINE vi b_narrow(vi a, vi b, vi c, vi d) {
    return (vi)vqmovun_high_s16(vqmovun_s16(narrow_pair(a, b)), narrow_pair(c, d));
}

INLINE vi b_narrow_signed(vi a, vi b, vi c, vi d) {
    return (vi)vqmovn_high_s16(vqmovn_s16(narrow_pair(a, b)), narrow_pair(c, d));
}

INLINE vh h_load(const uint8_t *p) { return (vh)vld1_u8(p); }
INLINE void h_store(uint8_t *p, vh v) { vst1_u8(p, (uint8x8_t)v); }
INLINE vi h_widen(vh v) { return vmovl_u16(v); }
INLINE vh h_narrow(vi v) { return vmovn_u32(v); }
INLINE vf h_to_float(vh v) { return vcvt_f32_f16((float16x4_t)v); }
INLINE vh h_from_float(vf v) { return (vh)vcvt_f16_f32(v); }

// Joins the numbers in an integer register: loading into a lane would use the vector pipes, which bound a
// dot.
INLINE vh h_gather(const uint8_t *p, const int at[LANES], int limit) {
    (void)limit;
    if (at[0] == at[LANES - 1]) return vdup_n_u16(read_u16(p + at[0]));
    return vcreate_u16(read_four_u16(p, at));
}

INLINE vi low_halves(vi a, vi b) { return (vi)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b); }
INLINE vi high_halves(vi a, vi b) { return (vi)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b); }

INLINE void l128_transpose(vi v[4]) {
    const vi ab02 = vtrn1q_u32(v[0], v[1]), ab13 = vtrn2q_u32(v[0], v[1]);
    const vi cd02 = vtrn1q_u32(v[2], v[3]), cd13 = vtrn2q_u32(v[2], v[3]);
    v[0] = low_halves(ab02, cd02);
    v[1] = low_halves(ab13, cd13);
    v[2] = high_halves(ab02, cd02);
    v[3] = high_halves(ab13, cd13);
}

INLINE vi l128_add_pairs(vi a, vi b, int largest) {
    (void)largest;
    return vpaddq_u32(a, b);
}
