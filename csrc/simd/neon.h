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
    constexpr int RUN = PRODUCTS_IN_INT16<LARGEST> / 2;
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

// Sixteen products, in eight lanes.
INLINE int16x8_t paired_products(Words a, Words b) {
    int16x8_t sums;
    __asm__("smull %0.8h, %1.8b, %2.8b\n\tsmlal2 %0.8h, %1.16b, %2.16b"
            : "=&w"(sums)
            : "w"(a), "w"(b));
    return sums;
}

// The sums stay in int16 for as long as they fit.
template <int LARGEST, int HALVES>
INLINE Ints dot_along_rows(Ints sums, const Words *codes, const int8_t *input) {
    constexpr int ROOM = PRODUCTS_IN_INT16<LARGEST> / (2 * HALVES);
    int16x8_t narrow[4];
    Ints wide[4];
    UNROLLED_FOR (int row = 0; row < 4; row++) {
        narrow[row] = paired_products(codes[row], load<Words>(input));
        wide[row] = vpaddlq_s16(narrow[row]);
        if constexpr (HALVES == 2) {
            int16x8_t later = paired_products(codes[4 + row], load<Words>(input + 16));
            narrow[row] += later;
            wide[row] = vpadalq_s16(wide[row], later);
        }
    }
    if constexpr (ROOM < 2) return sums + sum_each(wide);
    int16x8_t first = vpaddq_s16(narrow[0], narrow[1]), last = vpaddq_s16(narrow[2], narrow[3]);
    if constexpr (ROOM < 4) return sums + vpaddq_s32(vpaddlq_s16(first), vpaddlq_s16(last));
    return vpadalq_s16(sums, vpaddq_s16(first, last));
}
