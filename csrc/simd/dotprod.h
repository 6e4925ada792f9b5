// ARM64 with the dot product extension: Raspberry Pi 5, RK3588, Apple M1.
#pragma once

#include "arm_128.h"
#include "arm_quads.h"

constexpr int TILE_GROUPS = 4, TILE_TOKENS = 4;

// sdot multiplies one token by four rows, four columns at a time.
#define PATCH_TOKENS 1

INLINE void add_patch(Ints &sums, Words rows, const Words *token, int step) {
    add_quads(sums, rows, token[step / 4], step);
}

// sums += factors * the lane of `by_token` that belongs to each sum's token
INLINE void multiply_add_set(Floats &sums, Floats factors, Floats by_token, int token) {
    BY_LANE("fmla %0.4s, %1.4s, %2.s", sums, factors, by_token, token);
}
