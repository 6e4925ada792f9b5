// Loops that do nothing but read or multiply, to measure what one core can do at best.
#pragma once

#include "matmul.h"

// Reads the bytes as several sequential streams at once. The CPU prefetches a single one best.
int32_t read_streams(const uint8_t *data, size_t bytes, int streams) {
    size_t run = bytes / streams / CACHE_LINE * CACHE_LINE;
    Ints seen = {};
    for (size_t at = 0; at < run; at += CACHE_LINE)
        for (int stream = 0; stream < streams; stream++) {
            if (streams > 1) __builtin_prefetch(data + stream * run + at + 1024);
            seen ^= load<Ints>(data + stream * run + at);
        }
    return largest_of<int32_t>(seen);
}

// Makes the compiler assume that memory has been read and changed.
INLINE void escape(const void *memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

// Both return the number of multiply-adds that they made.
double multiply_bytes(int rounds) {
    Words codes[TILE_GROUPS][8] = {};
    int8_t inputs[TILE_TOKENS][BLOCK_COLUMNS] = {};
    const Words *rows[TILE_GROUPS];
    const int8_t *tokens[TILE_TOKENS];
    UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++) rows[g] = codes[g];
    UNROLLED_FOR (int t = 0; t < TILE_TOKENS; t++) tokens[t] = inputs[t];
    Ints sums[TILE_GROUPS][TILE_TOKENS] = {}, total = {};
    for (int round = 0; round < rounds; round++) {
        escape(codes);
        escape(inputs);
        dot<15, 8>(sums, rows, tokens);
    }
    UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++)
        UNROLLED_FOR (int t = 0; t < TILE_TOKENS; t++) total ^= sums[g][t];
    escape(&total);
    return double(rounds) * STRIP_ROWS * TILE_TOKENS * BLOCK_COLUMNS;
}

double multiply_floats(int rounds) {
    constexpr int CHAINS = 12;
    Floats factor = splat(0.5f), sums[CHAINS], total = {};
    escape(&factor);
    UNROLLED_FOR (int i = 0; i < CHAINS; i++) sums[i] = factor + float(i);
    for (int round = 0; round < rounds; round++)
        UNROLLED_FOR (Floats &sum : sums) sum = multiply_add(sum, factor, factor);
    UNROLLED_FOR (Floats sum : sums) total += sum;
    escape(&total);
    return double(rounds) * CHAINS * LANES;
}
