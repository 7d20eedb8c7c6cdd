// Loops that Python is too slow to drive: repeated dots, and the machine's limits. Compiled for this CPU.
#include <stddef.h>
#include <stdint.h>

typedef double our_dot(int isa, const void *a, const void *b);
typedef void ggml_dot(int n, float *sum, size_t, const void *a, size_t, const void *b, size_t, int rows);

double repeat_our_dot(our_dot *dot, int isa, const void *a, const void *b, size_t calls) {
    double sum = 0;
    while (calls--) sum = dot(isa, a, b);
    return sum;
}

double repeat_ggml_dot(ggml_dot *dot, int n, const void *a, const void *b, size_t calls) {
    float sum = 0;
    while (calls--) dot(n, &sum, 0, a, 0, b, 0, 1);
    return sum;
}

// The widest vector, and the best way to multiply and add its bytes.
#if defined(__AVX512VNNI__)
#include <immintrin.h>
typedef __m512i vector;
#define MULTIPLY_ADD(sum, a, b) _mm512_dpbusd_epi32(sum, a, b)
#elif defined(__AVXVNNI__)
#include <immintrin.h>
typedef __m256i vector;
#define MULTIPLY_ADD(sum, a, b) _mm256_dpbusd_avx_epi32(sum, a, b)
#elif defined(__AVX2__)
#include <immintrin.h>
typedef __m256i vector;
#define MULTIPLY_ADD(sum, a, b) _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b))
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#include <arm_neon.h>
typedef int32x4_t vector;
#define MULTIPLY_ADD(sum, a, b) vmmlaq_s32(sum, (int8x16_t)a, (int8x16_t)b)
#define PRODUCTS 32
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
typedef int32x4_t vector;
#define MULTIPLY_ADD(sum, a, b) vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b)
#else
#error "the int8 peak needs AVX2, or Arm's dot product"
#endif
#ifndef PRODUCTS
#define PRODUCTS sizeof(vector)
#endif

// Makes the compiler compute `v`, and forget what it holds.
#ifdef __x86_64__
#define OPAQUE(v) __asm__ volatile("" : "+v"(v))
#else
#define OPAQUE(v) __asm__ volatile("" : "+w"(v))
#endif

static inline __attribute__((always_inline)) void read_in(const vector *data, size_t bytes, size_t streams) {
    size_t lines = bytes / 64 / streams, per_line = 64 / sizeof(vector);
    if (lines % 2 == 0) lines--; // so that the streams fall in different cache sets
    for (size_t line = 0; line < lines; line++) {
        vector seen = {0};
        for (size_t stream = 0; stream < streams; stream++)
            for (size_t i = 0; i < per_line; i++) seen |= data[(stream * lines + line) * per_line + i];
        OPAQUE(seen);
    }
}

// `data` starts on a cache line.
void read_1(const vector *data, size_t bytes) { read_in(data, bytes, 1); }
void read_4(const vector *data, size_t bytes) { read_in(data, bytes, 4); }
void read_8(const vector *data, size_t bytes) { read_in(data, bytes, 8); }

// Does `operations` int8 multiplies and adds, in enough chains to hide their latency.
#define CHAINS(X) X(s0) X(s1) X(s2) X(s3) X(s4) X(s5) X(s6) X(s7) X(s8) X(s9) X(s10) X(s11)
#define START(sum) vector sum = {0};
#define STEP(sum)                                                                                            \
    OPAQUE(a);                                                                                               \
    sum = MULTIPLY_ADD(sum, a, b);                                                                           \
    OPAQUE(sum);

void multiply_int8(size_t operations) {
    vector a = {1}, b = {1};
    OPAQUE(b);
    CHAINS(START)
    for (size_t steps = operations / (12 * 2 * PRODUCTS); steps; steps--) {
        CHAINS(STEP)
    }
}
