// Which targets the CPU and its operating system can run. Built for the baseline CPU; setup.py
// defines HAS_<target> for each target that the compiler could build.
#include "../kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

namespace {
struct Leaf {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    Leaf(unsigned leaf, unsigned subleaf) {
        __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
    }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

bool system_saves(unsigned registers) {
    if (!has_all(Leaf(1, 0).ecx, bit_OSXSAVE)) return false;
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, registers);
}

bool runs_ssse3() { return has_all(Leaf(1, 0).ecx, bit_SSSE3); }

bool runs_avx2() {
    return system_saves(0x06) && has_all(Leaf(1, 0).ecx, bit_AVX | bit_FMA | bit_F16C) &&
           has_all(Leaf(7, 0).ebx, bit_AVX2);
}

bool runs_avxvnni() {
    return runs_avx2() && Leaf(7, 0).eax >= 1 && has_all(Leaf(7, 1).eax, 1 << 4);
}

bool runs_avx512() {
    Leaf features(7, 0);
    return runs_avx2() && system_saves(0xe6) && has_all(features.ecx, bit_AVX512VNNI) &&
           has_all(features.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}
}  // namespace

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

namespace {
bool has_feature(const char *name) {
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present;
}

bool runs_dotprod() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
bool runs_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
}  // namespace

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

namespace {
bool runs_dotprod() { return getauxval(AT_HWCAP) >> 20 & 1; }
bool runs_i8mm() { return runs_dotprod() && getauxval(AT_HWCAP2) >> 13 & 1; }
}  // namespace

#elif defined(__aarch64__)
namespace {
bool runs_dotprod() { return false; }
bool runs_i8mm() { return false; }
}  // namespace
#endif

#define OFFER(target, runnable)            \
    extern const Kernels target##_kernels; \
    if (runnable) *next++ = &target##_kernels;

const Kernels *const *runnable_targets() {
    static const Kernels *targets[8];
    const Kernels **next = targets;
#ifdef HAS_avx512
    OFFER(avx512, runs_avx512())
#endif
#ifdef HAS_avxvnni
    OFFER(avxvnni, runs_avxvnni())
#endif
#ifdef HAS_avx2
    OFFER(avx2, runs_avx2())
#endif
#ifdef HAS_ssse3
    OFFER(ssse3, runs_ssse3())
#endif
#ifdef HAS_i8mm
    OFFER(i8mm, runs_i8mm())
#endif
#ifdef HAS_dotprod
    OFFER(dotprod, runs_dotprod())
#endif
#ifdef HAS_neon
    OFFER(neon, true)
#endif
    OFFER(portable, true)
    return targets;
}
