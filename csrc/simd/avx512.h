// x86-64 with AVX-512 and VNNI: Cascade Lake, Ice Lake and Zen 4 onward.
#pragma once

constexpr int LANES = 16;
#include "vectors.h"

// Twelve integer sums, twelve float sums and their operands fill the 32 registers.
constexpr int TILE_GROUPS = 2, TILE_TOKENS = 6;
constexpr int TILE_QUERIES = 6, TILE_VECTORS = 4;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats from_halves(Words words) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)words));
}

INLINE Floats load_halves(const uint16_t *from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

INLINE void store_halves(uint16_t *to, Floats values) {
    store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints load_bytes(const int8_t *from) {
    return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from));
}

INLINE void store_bytes(int8_t *to, Ints values) {
    store(to, _mm512_cvtepi32_epi8((__m512i)values));
}

INLINE Words pick_bytes(Words from, Words indices) {
    return (Words)_mm512_shuffle_epi8((__m512i)from, (__m512i)indices);
}

INLINE Words gather(const uint32_t *table, Words indices) {
    return (Words)_mm512_i32gather_epi32((__m512i)indices, table, 4);
}

template <class Address>
INLINE Words load_quarters(Address address) {
    __m512i all = _mm512_castsi128_si512(load<__m128i>(address(0)));
    all = _mm512_inserti32x4(all, load<__m128i>(address(1)), 1);
    all = _mm512_inserti32x4(all, load<__m128i>(address(2)), 2);
    return (Words)_mm512_inserti32x4(all, load<__m128i>(address(3)), 3);
}

INLINE Ints add_quads(Ints sums, Words a, Words b) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

#include "x86_quads.h"
