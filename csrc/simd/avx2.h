// x86-64 with AVX2, FMA and F16C: Haswell and Zen onward.
#pragma once

#include "x86_256.h"

constexpr int TILE_GROUPS = 2, TILE_TOKENS = 4;

INLINE Shorts multiply_pairs(Words a, Words b) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
INLINE Ints widen_pairs(Shorts a) {
    return (Ints)_mm256_madd_epi16((__m256i)a, _mm256_set1_epi16(1));
}
INLINE Words with_sign_of(Words a, Words b) {
    return (Words)_mm256_sign_epi8((__m256i)a, (__m256i)b);
}

#include "x86_pairs.h"
