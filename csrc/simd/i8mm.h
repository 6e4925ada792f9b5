// ARM64 with the int8 matrix extension: Graviton 3, Apple M2, recent phones.
#pragma once

#include "arm_128.h"
#include "arm_quads.h"

// Sixteen rows share the work of pairing the tokens.
constexpr int TILE_GROUPS = 4, TILE_TOKENS = 4;

// smmla multiplies two tokens by two rows, eight columns at a time.
#define PATCH_TOKENS 2

INLINE void add_patch(Ints &sums, Words rows, const Words *tokens, int step) {
    __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(tokens[step]), "w"(rows));
}

INLINE void multiply_add_set(Floats &sums, Floats factors, Floats by_token, int set) {
    Floats by_lane = set ? vzip2q_f32(by_token, by_token) : vzip1q_f32(by_token, by_token);
    sums = multiply_add(factors, by_lane, sums);
}
