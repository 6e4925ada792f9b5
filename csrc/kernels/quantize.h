// Activations to integers.
#pragma once

#include "elements.h"

// The activations that every quantized weight format multiplies.
struct QuantizedBlock {
    int8_t codes[BLOCK_COLUMNS];
    float scale;
    int32_t negated_sums[3];  // of all the codes, of the first 16, and of the last 16
};

// Which of those sums belongs to one of a block's equal parts.
constexpr int sum_index(int parts, int part) { return parts == 1 ? 0 : 1 + part; }

// Those that BF16 weights multiply, where they do so as integers.
struct ShortInputs {
    int16_t codes[BLOCK_COLUMNS];
    float scale;
};

constexpr int BLOCK_VECTORS = BLOCK_COLUMNS / LANES;
constexpr int BLOCK_FLOATS = sizeof(QuantizedBlock) / sizeof(float);

// Returns the scale, which is NaN or infinite if any value is: their bits are the largest.
INLINE float round_block(const float *values, Ints (&codes)[BLOCK_VECTORS]) {
    Ints bits = {};
    UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
        bits = larger(bits, (Ints)magnitude(load<Floats>(values + v * LANES)));
    int32_t peak_bits = largest_of<int32_t>(bits);
    float peak = load<float>(&peak_bits), inverse = peak > 1e-30f ? 127 / peak : 0;
    UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
        codes[v] = nearest(load<Floats>(values + v * LANES) * inverse);
    return peak * (1 / 127.0f);
}

INLINE void quantize_block(const float *values, QuantizedBlock &block) {
    Ints codes[BLOCK_VECTORS];
    block.scale = round_block(values, codes);
    Words both = {};  // one reduction sums both halves, 16 bits each
    UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++) {
        store_bytes(block.codes + v * LANES, codes[v]);
        both -= (Words)codes[v] << (v < BLOCK_VECTORS / 2 ? 0 : 16);
    }
    uint32_t sums = sum_of<uint32_t>(both);
    int first = int16_t(sums), last = int32_t(sums - first) >> 16;
    block.negated_sums[0] = first + last;
    block.negated_sums[1] = first;
    block.negated_sums[2] = last;
}

void quantize(const RowCall *call) {
    QuantizedBlock *blocks = (QuantizedBlock *)call->out;
    const float *values = call->inputs[0];
    for (int i = 0, count = call->width / BLOCK_FLOATS; i < count; i++)
        quantize_block(values + i * BLOCK_COLUMNS, blocks[i]);
}

// The blocks of x, then the blocks of what those lost.
void quantize_twice(const RowCall *call) {
    QuantizedBlock *blocks = (QuantizedBlock *)call->out;
    for (int i = 0, count = call->width / BLOCK_FLOATS / 2; i < count; i++) {
        const float *values = call->inputs[0] + i * BLOCK_COLUMNS;
        quantize_block(values, blocks[i]);
        if (!call->precise) continue;
        float lost[BLOCK_COLUMNS];
        for (int j = 0; j < BLOCK_COLUMNS; j++)
            lost[j] = values[j] - blocks[i].codes[j] * blocks[i].scale;
        quantize_block(lost, blocks[count + i]);
    }
}

// The power of two at or below each magnitude, but no denormal. Infinite for infinity and NaN.
INLINE Floats leading_power(Floats values) {
    return (Floats)larger((Ints)values & 0x7f800000, (Ints)splat(0x1p-100f));
}

// Each code is under 2^15, and their magnitudes sum to at most 2^16: so the dot product with any
// int16 weights fits an int32.
void quantize_int16(const RowCall *call) {
    constexpr float ROUNDING_ROOM = 1 + 0x1p-11f;
    ShortInputs *blocks = (ShortInputs *)call->out;
    for (int i = 0, count = call->width * sizeof(float) / sizeof *blocks; i < count; i++) {
        auto values = [&](int v) {
            return load<Floats>(call->inputs[0] + i * BLOCK_COLUMNS + v * LANES);
        };
        Floats peaks = {}, totals = {};
        UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++) {
            peaks = larger(peaks, magnitude(values(v)));
            totals += magnitude(values(v));
        }
        float bound = larger(2 * largest_of<float>(peaks), sum_of<float>(totals));
        float scale = leading_power(splat(bound * ROUNDING_ROOM))[0] * 0x1p-15f;
        blocks[i].scale = scale;
        UNROLLED_FOR (int v = 0; v < BLOCK_VECTORS; v++)
            store(blocks[i].codes + v * LANES,
                  __builtin_convertvector(nearest(values(v) * (1 / scale)), Vector<int16_t>));
    }
}
