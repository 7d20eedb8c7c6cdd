// What this CPU and its operating system can run.
#pragma once
#include "compiler.h"
#include "pyquant.h"

enum {
    CPU_AVX = 1 << 0,
    CPU_AVX2 = 1 << 1, // with FMA and F16C
    CPU_AVX_VNNI = 1 << 2,
    CPU_AVX512 = 1 << 3, // F, BW, DQ, VL and VNNI
    CPU_NEON = 1 << 4,
    CPU_DOTPROD = 1 << 5,
    CPU_I8MM = 1 << 6,
    CPU_VSX = 1 << 7, // as in POWER8
};

unsigned pq_cpu_features(void);
unsigned pq_x86_features(const pq_cpuid *cpuid);

// For the numbers of a pq_tuning that depend on it.
bool pq_cpu_is_amd(void);

// Another library may have left flush-to-zero or an odd rounding mode on this thread. Kernels whose bytes
// are promised run between these two.
uint64_t pq_enter_default_float_mode(void);
void pq_restore_float_mode(uint64_t mode);
