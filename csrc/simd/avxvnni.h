// x86-64 with AVX-VNNI but no AVX-512: Alder Lake and the N100 onward.
#pragma once

#include "x86_256.h"

constexpr int TILE_GROUPS = 2, TILE_TOKENS = 6;

INLINE Ints add_quads(Ints sums, Words a, Words b) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}

#include "x86_quads.h"
