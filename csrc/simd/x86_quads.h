// x86 with VNNI: unsigned bytes times signed bytes, summed in fours to int32.
// The target supplies add_quads.
#pragma once

constexpr int SIGNED_BIAS = 128;

template <int LARGEST>
struct Accumulator {
    static constexpr int CAPACITY = 8;
    Ints wide;

    INLINE void add(Words codes, const int8_t *input, int step) {
        wide = add_quads(wide, codes, splat(load<uint32_t>(input + 4 * step)));
    }
    INLINE Ints total() const { return wide; }
};

#include "dot.h"
