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

// A tile of one would wait for each addition in turn, so it makes two sums.
template <int LARGEST, int STEPS>
INLINE void dot(Ints (&sums)[1][1], const Words *const (&codes)[1],
                const int8_t *const (&inputs)[1]) {
    dot<LARGEST, 4, 1, 1>(sums, codes, inputs);
    if constexpr (STEPS == 8) {
        Ints later[1][1] = {};
        dot<LARGEST, 4, 1, 1>(later, {codes[0] + 4}, {inputs[0] + 16});
        sums[0][0] += later[0][0];
    }
}
