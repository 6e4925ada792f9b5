// ARM64 with only widening multiplies: Raspberry Pi 3 and 4.
#pragma once

#include "arm_128.h"

// The tile's 16 vectors of codes and 8 float sums stay in registers.
constexpr int TILE_GROUPS = 2, TILE_TOKENS = 4;

// Sums of products in int16, two rows to a vector. These are assembly because, given intrinsics,
// GCC loads or copies the low half of each operand a second time.
INLINE void set_products(int16x8_t (&sums)[2], Words a, Words b) {
    __asm__("smull %0.8h, %2.8b, %3.8b\n\tsmull2 %1.8h, %2.16b, %3.16b"
            : "=&w"(sums[0]), "=w"(sums[1])
            : "w"(a), "w"(b));
}
INLINE void add_products(int16x8_t (&sums)[2], Words a, Words b) {
    __asm__("smlal %0.8h, %2.8b, %3.8b\n\tsmlal2 %1.8h, %2.16b, %3.16b"
            : "+&w"(sums[0]), "+w"(sums[1])
            : "w"(a), "w"(b));
}

// As in dot.h, but token by token, since a sum here takes two registers.
template <int LARGEST, int STEPS, int GROUPS, int TOKENS>
INLINE void dot(Ints (&sums)[GROUPS][TOKENS], const Words *const (&codes)[GROUPS],
                const int8_t *const (&inputs)[TOKENS]) {
    constexpr int RUN = 32767 / (2 * 127 * (LARGEST == SIGNED ? 128 : LARGEST));
    UNROLLED_FOR (int t = 0; t < TOKENS; t++) {
        int16x8_t narrow[GROUPS][2];
        UNROLLED_FOR (int step = 0; step < STEPS; step++) {
            Words four = splat(load<uint32_t>(inputs[t] + 4 * step));
            UNROLLED_FOR (int g = 0; g < GROUPS; g++) {
                if (step % RUN == 0) set_products(narrow[g], codes[g][step], four);
                else add_products(narrow[g], codes[g][step], four);
                if ((step + 1) % RUN == 0 || step + 1 == STEPS)
                    sums[g][t] = vpadalq_s16(sums[g][t], vpaddq_s16(narrow[g][0], narrow[g][1]));
            }
        }
    }
}
