// What the two 256-bit targets share: AVX2, FMA and F16C.
#pragma once

constexpr int LANES = 8;
#include "vectors.h"

constexpr int TILE_QUERIES = 6, TILE_VECTORS = 2;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Floats from_halves(Words words) {
    __m256i low = _mm256_set1_epi64x(0x0d0c090805040100);
    __m256i packed = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)words, low), 0x08);
    return _mm256_cvtph_ps(_mm256_castsi256_si128(packed));
}

INLINE Words load_shorts(const uint16_t *from) {
    return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from));
}

INLINE Floats load_halves(const uint16_t *from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

INLINE void store_halves(uint16_t *to, Floats values) {
    store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints load_bytes(const int8_t *from) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}

INLINE void store_bytes(int8_t *to, Ints values) {
    __m256i wide = (__m256i)values;
    __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    store<int64_t>(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

INLINE Words pick_bytes(Words from, Words indices) {
    return (Words)_mm256_shuffle_epi8((__m256i)from, (__m256i)indices);
}

template <class Address>
INLINE Words load_quarters(Address address) {
    __m256i low = _mm256_castsi128_si256(load<__m128i>(address(0)));
    return (Words)_mm256_inserti128_si256(low, load<__m128i>(address(1)), 1);
}
