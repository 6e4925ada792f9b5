// The few instructions that threads need, on the baseline CPU.
#pragma once
#include <stdint.h>

// Denormals are slow, and every thread must treat them alike, so each step flushes them.
#if defined(__x86_64__)
#include <xmmintrin.h>

static inline void cpu_relax() { _mm_pause(); }
static inline uint64_t float_mode() { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static const uint64_t STEP_FLOAT_MODE = 0x9fc0;

#elif defined(__aarch64__)
static inline void cpu_relax() { __asm__ volatile("yield"); }
static inline uint64_t float_mode() {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static const uint64_t STEP_FLOAT_MODE = 1 << 24;

#else
static inline void cpu_relax() {}
static inline uint64_t float_mode() { return 0; }
static inline void set_float_mode(uint64_t) {}
static const uint64_t STEP_FLOAT_MODE = 0;
#endif
