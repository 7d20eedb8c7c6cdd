// What differs between compilers, and unaligned access.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#define INLINE static __forceinline
#define NOINLINE static __declspec(noinline)
#define UNROLLED
#define ROLLED
#define OPAQUE(variable, kind)
#define OPAQUE_EACH_TIME(variable, kind)
#else
// The value stays the same, but the compiler forgets where it came from, and so cannot rearrange that.
#define OPAQUE(variable, kind) __asm__("" : "+" kind(variable))
// The same, but two of them on one value are not merged.
#define OPAQUE_EACH_TIME(variable, kind) __asm__ volatile("" : "+" kind(variable))
#define INLINE static inline __attribute__((always_inline, unused))
#define NOINLINE static __attribute__((noinline, unused))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#pragma clang diagnostic ignored "-Wpass-failed" // a count that is only known at run time is fine
#else
#define UNROLLED _Pragma("GCC unroll 64")
#define ROLLED _Pragma("GCC unroll 1")
#endif
#endif

// A loop that is written out in full, so that its index is a constant and its arrays are registers.
#define EACH(i, count) UNROLLED for (int i = 0, i##_count = (count); i < i##_count; i++)

#if defined(__x86_64__) || defined(_M_X64)
#define PQ_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define PQ_ARM 1
#elif defined(__powerpc64__)
#define PQ_POWER 1
#endif

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "pyquant needs a little-endian CPU"
#endif

INLINE int lowest_bit(uint64_t bits) {
#if defined(_MSC_VER) && !defined(__clang__)
    unsigned long index;
    _BitScanForward64(&index, bits);
    return (int)index;
#else
    return __builtin_ctzll(bits);
#endif
}

INLINE size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

INLINE size_t round_up(size_t a, size_t multiple) { return divide_up(a, multiple) * multiple; }

#define DEFINE_UNALIGNED(name, type)                                                                         \
    INLINE type read_##name(const void *p) {                                                                 \
        type v;                                                                                              \
        memcpy(&v, p, sizeof v);                                                                             \
        return v;                                                                                            \
    }                                                                                                        \
    INLINE void write_##name(void *p, type v) { memcpy(p, &v, sizeof v); }
DEFINE_UNALIGNED(u16, uint16_t)
DEFINE_UNALIGNED(u32, uint32_t)
DEFINE_UNALIGNED(u64, uint64_t)
DEFINE_UNALIGNED(f32, float)
DEFINE_UNALIGNED(f64, double)

// The 16-bit numbers at p + at[0] to p + at[3], joined with the first lowest. Neighbours share a load.
INLINE uint64_t read_four_u16(const uint8_t *p, const int at[4]) {
    if (at[1] == at[0] + 2 && at[3] == at[2] + 2)
        return read_u32(p + at[0]) | (uint64_t)read_u32(p + at[2]) << 32;
    uint64_t joined = 0;
    EACH(i, 4) joined |= (uint64_t)read_u16(p + at[i]) << 16 * i;
    return joined;
}
