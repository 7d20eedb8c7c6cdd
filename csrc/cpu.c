#include "cpu.h"

static bool has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

unsigned pq_x86_features(const pq_cpuid *id) {
    const uint32_t fma = 1u << 12, osxsave = 1u << 27, avx = 1u << 28, f16c = 1u << 29;
    const uint32_t avx2 = 1u << 5, avx512_f_dq_bw_vl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    const uint32_t avx512_vnni = 1u << 11, avx_vnni = 1u << 4;
    const uint64_t saves_ymm = 0x06, saves_zmm = 0xe6;

    if (!has_all(id->leaf1_ecx, osxsave | avx) || !has_all(id->xcr0, saves_ymm)) return 0;
    if (!has_all(id->leaf1_ecx, fma | f16c) || !has_all(id->leaf7_ebx, avx2)) return CPU_AVX;
    unsigned features = CPU_AVX | CPU_AVX2;
    if (has_all(id->leaf7_1_eax, avx_vnni)) features |= CPU_AVX_VNNI;
    if (has_all(id->leaf7_ebx, avx512_f_dq_bw_vl) && has_all(id->leaf7_ecx, avx512_vnni) &&
        has_all(id->xcr0, saves_zmm))
        features |= CPU_AVX512;
    return features;
}

#if PQ_X86
#include <xmmintrin.h>
#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
static void cpuid(uint32_t leaf, uint32_t subleaf, uint32_t r[4]) { __cpuidex((int *)r, leaf, subleaf); }
static uint64_t read_xcr0(void) { return _xgetbv(0); }
#else
#include <cpuid.h>
static void cpuid(uint32_t leaf, uint32_t subleaf, uint32_t r[4]) {
    __cpuid_count(leaf, subleaf, r[0], r[1], r[2], r[3]);
}
static uint64_t read_xcr0(void) {
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (uint64_t)high << 32 | low;
}
#endif

unsigned pq_cpu_features(void) {
    uint32_t top[4], leaf1[4], leaf7[4] = {0}, leaf7_1[4] = {0};
    cpuid(0, 0, top);
    cpuid(1, 0, leaf1);
    if (top[0] >= 7) cpuid(7, 0, leaf7);
    if (leaf7[0] >= 1) cpuid(7, 1, leaf7_1);
    const bool osxsave = leaf1[2] >> 27 & 1; // without it, XGETBV traps
    const pq_cpuid id = {leaf1[2], leaf7[1], leaf7[2], leaf7_1[0], osxsave ? read_xcr0() : 0};
    return pq_x86_features(&id);
}

bool pq_cpu_is_amd(void) {
    static uint32_t vendor[4]; // kept, because CPUID takes microseconds in a virtual machine
    if (!vendor[1]) cpuid(0, 0, vendor);
    return memcmp(&vendor[1], "Auth", 4) == 0;
}

#define ODD_MODES 0xe040u // MXCSR: flush to zero, rounding, denormals are zero
static uint64_t get_mode(void) { return _mm_getcsr(); }
static void set_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }

#elif PQ_ARM
#if defined(__APPLE__)
#include <sys/sysctl.h>
static bool system_has(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}
static bool has_dotprod(void) { return system_has("hw.optional.arm.FEAT_DotProd"); }
static bool has_i8mm(void) { return system_has("hw.optional.arm.FEAT_I8MM"); }
#else
#include <sys/auxv.h>
static bool has_dotprod(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
static bool has_i8mm(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }
#endif

unsigned pq_cpu_features(void) {
    return CPU_NEON | (has_dotprod() ? CPU_DOTPROD : 0) | (has_i8mm() ? CPU_I8MM : 0);
}

#define ODD_MODES 0x01c00000u // FPCR: flush to zero, rounding
static uint64_t get_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }

#else
#if PQ_POWER
#include <sys/auxv.h>
unsigned pq_cpu_features(void) {
    const bool vsx = getauxval(AT_HWCAP) >> 7 & 1, power8 = getauxval(AT_HWCAP2) >> 31 & 1;
    return vsx && power8 ? CPU_VSX : 0;
}
#else
unsigned pq_cpu_features(void) { return 0; }
#endif

#include <fenv.h>
#define ODD_MODES (FE_UPWARD | FE_DOWNWARD | FE_TOWARDZERO)
static uint64_t get_mode(void) { return (uint64_t)fegetround(); }
static void set_mode(uint64_t mode) { fesetround((int)mode); }
#endif

#if !PQ_X86
bool pq_cpu_is_amd(void) { return false; }
#endif

uint64_t pq_enter_default_float_mode(void) {
    const uint64_t mode = get_mode();
    if (mode & ODD_MODES) set_mode(mode & ~(uint64_t)ODD_MODES);
    return mode;
}

void pq_restore_float_mode(uint64_t mode) {
    if (mode & ODD_MODES) set_mode(mode);
}
