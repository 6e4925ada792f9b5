// sdot: signed bytes times signed bytes, summed in fours to int32.
#pragma once

// An instruction that adds to `sums` the products of `a` and one lane of `b`. It is assembly
// because, given intrinsics, GCC copies the sums or the lane from register to register.
#define BY_LANE(instruction, sums, a, b, lane)                                   \
    switch (lane) {                                                              \
        case 0: __asm__(instruction "[0]" : "+w"(sums) : "w"(a), "w"(b)); break; \
        case 1: __asm__(instruction "[1]" : "+w"(sums) : "w"(a), "w"(b)); break; \
        case 2: __asm__(instruction "[2]" : "+w"(sums) : "w"(a), "w"(b)); break; \
        case 3: __asm__(instruction "[3]" : "+w"(sums) : "w"(a), "w"(b)); break; \
    }

// Four columns of four rows, times those columns of a token.
INLINE void add_quads(Ints &sums, Words codes, Words sixteen_inputs, int step) {
    BY_LANE("sdot %0.4s, %1.16b, %2.4b", sums, codes, sixteen_inputs, step % 4);
}

template <int LARGEST>
struct Accumulator {
    static constexpr int CAPACITY = 8;
    Ints wide;

    INLINE void add(Words codes, const int8_t *input, int step) {
        add_quads(wide, codes, load<Words>(input + step / 4 * 16), step);
    }
    INLINE Ints total() const { return wide; }
};

#include "dot.h"

// HALVES times sixteen columns: codes[4 * half + row] holds sixteen of one row.
template <int LARGEST, int HALVES>
INLINE Ints dot_along_rows(Ints sums, const Words *codes, const int8_t *input) {
    static const Ints ZEROS = {};
    Ints rows[4];
    UNROLLED_FOR (int row = 0; row < 4; row++) {
        rows[row] = reload(ZEROS);
        UNROLLED_FOR (int half = 0; half < HALVES; half++) {
            int8x16_t weights = (int8x16_t)codes[4 * half + row];
            rows[row] = vdotq_s32(rows[row], weights, vld1q_s8(input + 16 * half));
        }
    }
    return sums + sum_each(rows);
}
