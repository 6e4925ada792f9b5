#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // in unrolled loops, its functions would take minutes to compile
#include <simde/x86/avx512.h>

#define _mm256_dpbusd_avx_epi32 _mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 _mm256_dpwssd_epi32

// What Debian's SIMDe lacks.
namespace emulated {
// Applies `convert` to each lane.
template <class Result, class From, class To, class Vector>
__attribute__((noinline)) Result each(Vector vector, To (*convert)(From)) {
    From from[sizeof vector / sizeof(From)];
    To to[sizeof(Result) / sizeof(To)];
    memcpy(from, &vector, sizeof from);
    for (size_t i = 0; i < sizeof from / sizeof *from; i++) to[i] = convert(from[i]);
    Result result;
    memcpy(&result, to, sizeof result);
    return result;
}

template <class From, class To>
To cast(From value) {
    return To(value);
}
inline float widen(uint16_t half) { return _cvtsh_ss(half); }
inline uint16_t narrow(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
}  // namespace emulated

#define _mm512_cvtepi32_epi16(a) emulated::each<__m256i>(a, emulated::cast<int32_t, int16_t>)
#define _mm512_cvtepi32_epi8(a) emulated::each<__m128i>(a, emulated::cast<int32_t, int8_t>)
#define _mm512_cvtepi8_epi32(a) emulated::each<__m512i>(a, emulated::cast<int8_t, int32_t>)
#define _mm512_cvtepu16_epi32(a) emulated::each<__m512i>(a, emulated::cast<uint16_t, int32_t>)
#define _mm512_cvtph_ps(a) emulated::each<__m512>(a, emulated::widen)
#define _mm512_cvtps_ph(a, rounding) emulated::each<__m256i>(a, emulated::narrow)
