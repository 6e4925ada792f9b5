// Any little-endian CPU, through the compiler's generic vectors.
#pragma once

constexpr int LANES = 4;
#include "vectors.h"

INLINE Words load_shorts(const uint16_t *from) {
    return __builtin_convertvector(load<Vector<uint16_t>>(from), Words);
}

#include "soft_halves.h"

constexpr int TILE_GROUPS = 2, TILE_TOKENS = 2;
constexpr int TILE_QUERIES = 4, TILE_VECTORS = 2;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Words pick_bytes(Words from, Words indices) {
    Bytes picked = (Bytes)indices;
    UNROLLED_FOR (int i = 0; i < 4 * LANES; i++) picked[i] = ((Bytes)from)[picked[i]];
    return (Words)picked;
}

constexpr int SIGNED_BIAS = 0;

template <int LARGEST>
struct Accumulator {
    static constexpr int CAPACITY = PRODUCTS_IN_INT16<LARGEST> / 2;
    Ints wide;
    Shorts narrow = {};

    INLINE void add(Words codes, const int8_t *input, int step) {
        Shorts weights = (Shorts)codes, inputs = (Shorts)splat(load<uint32_t>(input + 4 * step));
        narrow += even_bytes(weights) * even_bytes(inputs) + (weights >> 8) * (inputs >> 8);
    }
    INLINE Ints total() const {
        return wide + ((Ints)((Words)narrow << 16) >> 16) + ((Ints)narrow >> 16);
    }
    static INLINE Shorts even_bytes(Shorts pairs) {
        return (Shorts)((Vector<uint16_t, 2 * LANES>)pairs << 8) >> 8;
    }
};

#include "dot.h"
