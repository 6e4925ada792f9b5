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

INLINE Words load_shorts(const uint16_t *from) {
    return (Words)_mm512_cvtepu16_epi32(load<__m256i>(from));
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

template <class Address>
INLINE Words load_quarters(Address address) {
    __m512i all = _mm512_castsi128_si512(load<__m128i>(address(0)));
    all = _mm512_inserti32x4(all, load<__m128i>(address(1)), 1);
    all = _mm512_inserti32x4(all, load<__m128i>(address(2)), 2);
    return (Words)_mm512_inserti32x4(all, load<__m128i>(address(3)), 3);
}

// Half the loads of two load_quarters, which counts where rows compete for a cache set.
template <class Address>
INLINE void load_quarter_pairs(Address address, Words &first, Words &second) {
    auto halves = [&](int i) {
        __m512i low = _mm512_castsi256_si512(load<__m256i>(address(i)));
        return _mm512_inserti64x4(low, load<__m256i>(address(i + 1)), 1);
    };
    __m512i early = halves(0), late = halves(2);
    first = (Words)_mm512_shuffle_i32x4(early, late, 0x88);
    second = (Words)_mm512_shuffle_i32x4(early, late, 0xdd);
}

// Each half of a word is an index. A tree of permutes outruns the gather instruction.
#define LARGEST_LOOK_UP 512
template <int ENTRIES>
INLINE Words look_up(const uint16_t *table, Words indices) {
    constexpr int HALF = ENTRIES / 2;
    if constexpr (ENTRIES == 64) {
        __m512i low = load<__m512i>(table), high = load<__m512i>(table + HALF);
        return (Words)_mm512_permutex2var_epi16(low, (__m512i)indices, high);
    } else {
        __mmask32 upper = _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16(HALF));
        return (Words)_mm512_mask_blend_epi16(upper, (__m512i)look_up<HALF>(table, indices),
                                              (__m512i)look_up<HALF>(table + HALF, indices));
    }
}

#define HAS_ADD_PAIRS
INLINE Words low_halves(Words low, Words high) {
    Words moves = (Words)lane_numbers() % 4 * 0x04040000 + 0x01000000;
    return (Words)_mm512_mask_shuffle_epi8((__m512i)low, 0xcccccccccccccccc, (__m512i)high,
                                           (__m512i)moves);
}

INLINE Ints add_pairs(Ints sums, Words a, Words b) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

INLINE Ints add_quads(Ints sums, Words a, Words b) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

#include "x86_quads.h"
