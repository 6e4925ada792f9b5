// x86-64 with AVX-VNNI but no AVX-512: Alder Lake and the N100 onward.
#pragma once

#include "x86_256.h"

constexpr int TILE_GROUPS = 2, TILE_TOKENS = 6;

#define HAS_ADD_PAIRS
INLINE Words low_halves(Words low, Words high) {
    return (Words)_mm256_blend_epi16((__m256i)low, (__m256i)(high << 16), 0xaa);
}

INLINE Ints add_pairs(Ints sums, Words a, Words b) {
    return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}

INLINE Ints add_quads(Ints sums, Words a, Words b) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}

#include "x86_quads.h"
