// Turns a run of float weights into blocks of another type.
#pragma once

#include <stddef.h>

#include "blocks.h"

namespace quantizers {

// Weights pass through a buffer that stays in the first-level cache. Every block size divides it.
constexpr int CHUNK = 1024;

struct Source {
    const char* name;
    int bytes;
    void (*widen)(const uint8_t* from, int count, float* weights);
};

struct Target {
    const char* name;
    int block_size, block_bytes;
    float largest;
    void (*narrow)(const float* weights, int count, uint8_t* to);
};

template <class Number>
void widen(const uint8_t* __restrict from, int count, float* __restrict weights) {
    for (ptrdiff_t i = 0; i < count; i++)
        weights[i] = load<Number>(from + i * sizeof(Number)).value();
}

template <class Block>
void narrow(const float* __restrict weights, int count, uint8_t* __restrict to) {
    for (ptrdiff_t i = 0; i < count / Block::size; i++) {
        const Block block(weights + i * Block::size);
        memcpy(to + i * sizeof block, &block, sizeof block);
    }
}

template <class Number>
constexpr Source source(const char* name) { return {name, sizeof(Number), widen<Number>}; }

template <class Block>
constexpr Target target(const char* name) {
    return {name, Block::size, sizeof(Block), Block::largest, narrow<Block>};
}

constexpr Source SOURCES[] = {
    source<Single>("F32"), source<Half>("F16"), source<BrainFloat>("BF16"),
};
constexpr Target TARGETS[] = {
    target<Plain<Single>>("F32"), target<Plain<Half>>("F16"), target<Plain<BrainFloat>>("BF16"),
    target<Q8_0>("Q8_0"),         target<Q4_0>("Q4_0"),       target<Q5_0>("Q5_0"),
    target<Q5_1>("Q5_1"),         target<IQ4_NL>("IQ4_NL"),   target<Q4_K>("Q4_K"),
    target<Q5_K>("Q5_K"),         target<Q6_K>("Q6_K"),
};
constexpr int SOURCE_COUNT = sizeof SOURCES / sizeof *SOURCES;
constexpr int TARGET_COUNT = sizeof TARGETS / sizeof *TARGETS;

// Magnitudes order like their bits, with infinity and NaN above every number.
inline bool all_within(const float* weights, int count, float largest) {
    uint32_t margins = 0;
    for (int i = 0; i < count; i++)
        margins |= bits_of(largest) - (bits_of(weights[i]) & 0x7fffffff);
    return margins >> 31 == 0;
}

// Encodes whole blocks. Gives up, returning false, at a weight that the target cannot hold.
inline bool encode(const Source& source, const uint8_t* from, size_t count, const Target& target,
                   uint8_t* to) {
    float weights[CHUNK];
    for (size_t done = 0; done < count; done += CHUNK) {
        const int length = int(lesser<size_t>(CHUNK, count - done));
        source.widen(from + done * source.bytes, length, weights);
        if (!all_within(weights, length, target.largest)) return false;
        target.narrow(weights, length, to + done / target.block_size * target.block_bytes);
    }
    return true;
}

}  // namespace quantizers
