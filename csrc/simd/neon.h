// ARM64 with only widening multiplies: Raspberry Pi 3 and 4.
#pragma once

#include "arm_128.h"

constexpr int TILE_GROUPS = 4, TILE_TOKENS = 2, DIRECT_TOKENS = 3;

template <int LARGEST>
struct Accumulator {
    static constexpr int CAPACITY = 32767 / (127 * (LARGEST == SIGNED ? 128 : LARGEST));
    Ints wide;
    int16x8_t first_rows = {}, last_rows = {};

    INLINE void add(Words codes, const int8_t *input, int step) {
        int8x16_t weights = (int8x16_t)codes;
        int8x16_t inputs = (int8x16_t)splat(load<uint32_t>(input + 4 * step));
        first_rows += vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
        last_rows += vmull_high_s8(weights, inputs);
    }
    INLINE Ints total() const {
        return wide + vpaddq_s32(vpaddlq_s16(first_rows), vpaddlq_s16(last_rows));
    }
};

#include "dot.h"
