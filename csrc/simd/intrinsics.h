// The compiler's intrinsics, which must be included outside any namespace.
#pragma once

#if defined(__x86_64__)
#ifndef __clang__  // GCC 12 warns about its own AVX-512 header
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
