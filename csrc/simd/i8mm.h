// ARM64 with the int8 matrix extension: Graviton 3, Apple M2, recent phones.
#pragma once

#include "arm_128.h"

// Pairing the operands takes most of what smmla saves; with four tokens it would take all.
constexpr int TILE_GROUPS = 2, TILE_TOKENS = 6;

#include "arm_quads.h"

// Turns two tokens' sums of four rows into two squares of two tokens by two rows, or back.
INLINE void exchange_halves(Ints (&sums)[TILE_GROUPS][TILE_TOKENS]) {
    UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++)
        UNROLLED_FOR (int t = 0; t < TILE_TOKENS; t += 2) {
            Words first = (Words)sums[g][t], second = (Words)sums[g][t + 1];
            sums[g][t] = (Ints)interleave<2, 0>(first, second);
            sums[g][t + 1] = (Ints)interleave<2, 1>(first, second);
        }
}

// A full tile: smmla multiplies two tokens by two rows, eight columns at a time.
template <int LARGEST, int STEPS>
INLINE void dot(Ints (&sums)[TILE_GROUPS][TILE_TOKENS], const Words *const (&codes)[TILE_GROUPS],
                const int8_t *const (&inputs)[TILE_TOKENS]) {
    // Half a block is too short to repay the exchanges, so sdot takes it.
    if (STEPS < 8) return dot<LARGEST, STEPS, TILE_GROUPS, TILE_TOKENS>(sums, codes, inputs);
    exchange_halves(sums);
    UNROLLED_FOR (int step = 0; step < STEPS; step += 2)
        UNROLLED_FOR (int t = 0; t < TILE_TOKENS; t += 2) {
            Words first = load<Words>(inputs[t] + step / 4 * 16);
            Words second = load<Words>(inputs[t + 1] + step / 4 * 16);
            int8x16_t tokens = (int8x16_t)(step % 4 ? interleave<2, 1>(first, second)
                                                    : interleave<2, 0>(first, second));
            UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++) {
                Words left = codes[g][step], right = codes[g][step + 1];
                Ints *square = &sums[g][t];
                square[0] = vmmlaq_s32(square[0], tokens, (int8x16_t)interleave<1, 0>(left, right));
                square[1] = vmmlaq_s32(square[1], tokens, (int8x16_t)interleave<1, 1>(left, right));
            }
        }
    exchange_halves(sums);
}
