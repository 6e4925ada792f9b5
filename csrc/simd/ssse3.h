// x86-64 without AVX: Atom, Celeron and Pentium boxes.
#pragma once

constexpr int LANES = 4;
#include "vectors.h"

INLINE Words load_shorts(const uint16_t *from) {
    return (Words)_mm_unpacklo_epi16(_mm_loadl_epi64((const __m128i *)from), __m128i{});
}

#include "soft_halves.h"

// Instructions overwrite an operand, so with 16 registers any larger tile spills.
constexpr int TILE_GROUPS = 2, TILE_TOKENS = 2;
constexpr int TILE_QUERIES = 4, TILE_VECTORS = 2;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Words pick_bytes(Words from, Words indices) {
    return (Words)_mm_shuffle_epi8((__m128i)from, (__m128i)indices);
}

INLINE Shorts multiply_pairs(Words a, Words b) {
    return (Shorts)_mm_maddubs_epi16((__m128i)a, (__m128i)b);
}
INLINE Ints widen_pairs(Shorts a) { return (Ints)_mm_madd_epi16((__m128i)a, _mm_set1_epi16(1)); }
INLINE Words with_sign_of(Words a, Words b) { return (Words)_mm_sign_epi8((__m128i)a, (__m128i)b); }

#include "x86_pairs.h"
