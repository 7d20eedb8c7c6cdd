// The primitives that gcc's and clang's vector operators can spell, for an ISA with 16-byte vectors. The
// including file defines vf, and vi with unsigned lanes.
#pragma once

#define LANES 4
enum { LANES_128 = 1, VECTOR_BYTES = 16 };

typedef vi vm; // all of a lane's bits, or none
typedef int32_t signed_lanes __attribute__((vector_size(16)));
typedef int16_t word_lanes __attribute__((vector_size(16)));
typedef uint8_t byte_lanes __attribute__((vector_size(16)));

INLINE vi i_set(uint32_t v) { return (vi){v, v, v, v}; }
INLINE vi i_of(const int v[LANES]) { return (vi)(signed_lanes){v[0], v[1], v[2], v[3]}; }
INLINE vi i_add(vi a, vi b) { return a + b; }
INLINE vi i_sub(vi a, vi b) { return a - b; }
INLINE vi i_mul(vi a, vi b) { return a * b; }
INLINE vi i_and(vi a, vi b) { return a & b; }
INLINE vi i_or(vi a, vi b) { return a | b; }
INLINE vi i_xor(vi a, vi b) { return a ^ b; }
INLINE vi i_left(vi v, int n) { return v << n; }
INLINE vi i_right(vi v, int n) { return v >> n; }
INLINE vi i_right_signed(vi v, int n) { return (vi)((signed_lanes)v >> n); }
INLINE vi i_right_by(vi v, int n) { return v >> n; }
INLINE vi i_right_each(vi v, const int n[LANES]) { return v >> i_of(n); }
INLINE vi w_sub(vi a, vi b) { return (vi)((word_lanes)a - (word_lanes)b); }
INLINE vi w_right_signed(vi v, int n) { return (vi)((word_lanes)v >> n); }
INLINE vi b_sub(vi a, vi b) { return (vi)((byte_lanes)a - (byte_lanes)b); }
INLINE vi b_field(vi v, int shift, int bits) {
    const byte_lanes moved = (byte_lanes)v >> shift;
    return (vi)(shift + bits == 8 ? moved : moved & (uint8_t)((1 << bits) - 1));
}

INLINE vi i_load(const void *p) {
    vi v;
    memcpy(&v, p, sizeof v);
    return v;
}
INLINE void i_store(void *p, vi v) { memcpy(p, &v, sizeof v); }

INLINE vi f_bits(vf v) { return (vi)v; }
INLINE vf f_from_bits(vi v) { return (vf)v; }
INLINE vf f_from_int(vi v) { return __builtin_convertvector((signed_lanes)v, vf); }
INLINE vf f_set(float v) { return (vf){v, v, v, v}; }
INLINE vf f_load(const void *p) { return f_from_bits(i_load(p)); }
INLINE void f_store(void *p, vf v) { i_store(p, f_bits(v)); }
INLINE vf f_add(vf a, vf b) { return a + b; }
INLINE vf f_sub(vf a, vf b) { return a - b; }
INLINE vf f_mul(vf a, vf b) { return a * b; }
INLINE vf f_div(vf a, vf b) { return a / b; }
INLINE float f_sum(vf v) { return (v[0] + v[1]) + (v[2] + v[3]); }

INLINE vf l128_alternate(vf a, vf b, int first) {
    return (vf){a[first], a[first + 2], b[first], b[first + 2]};
}

INLINE vm m_and(vm a, vm b) { return a & b; }
INLINE vm m_or(vm a, vm b) { return a | b; }
INLINE vm f_less(vf a, vf b) { return (vm)(a < b); }
INLINE vm f_at_most(vf a, vf b) { return (vm)(a <= b); }
INLINE vm f_equal(vf a, vf b) { return (vm)(a == b); }
INLINE vf f_select(vm m, vf yes, vf no) { return (vf)((m & (vi)yes) | (~m & (vi)no)); }
INLINE vf f_add_where(vm m, vf a, vf b) { return a + (vf)(m & (vi)b); }
INLINE vf f_min(vf a, vf b) { return f_select(f_less(a, b), a, b); }
INLINE vf f_max(vf a, vf b) { return f_select(f_less(b, a), a, b); }

INLINE void prefetch(const void *p) { __builtin_prefetch(p); }

#include "single_128.h"
