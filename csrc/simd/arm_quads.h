// sdot: signed bytes times signed bytes, summed in fours to int32.
#pragma once

template <int LARGEST>
struct Accumulator {
    static constexpr int CAPACITY = 8;
    Ints wide;

    INLINE void add(Words codes, const int8_t *input, int step) {
        int8x16_t weights = (int8x16_t)codes, inputs = vld1q_s8(input + step / 4 * 16);
        switch (step % 4) {  // the lane must be a literal
            case 0: wide = vdotq_laneq_s32(wide, weights, inputs, 0); break;
            case 1: wide = vdotq_laneq_s32(wide, weights, inputs, 1); break;
            case 2: wide = vdotq_laneq_s32(wide, weights, inputs, 2); break;
            case 3: wide = vdotq_laneq_s32(wide, weights, inputs, 3); break;
        }
    }
    INLINE Ints total() const { return wide; }
};

#include "dot.h"
