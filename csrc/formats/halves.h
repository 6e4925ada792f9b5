#pragma once

#include "bits.h"

// Sixteen values at a time, of which `Type::widen(pairs, i)` gives each.
template <class Type>
struct HalfFormat : Format<16, 32, FloatBlock> {
    UNPACK {
        auto pairs = rows.at<8>(0);
        UNROLLED_FOR (int first = 0; first < 16; first += Block::COLUMNS) {
            Block block;
            UNROLLED_FOR (int i = 0; i < Block::COLUMNS; i++)
                block.columns[i] = Type::widen(pairs.words, first + i);
            emit(block);
        }
    }
};

struct F16 : HalfFormat<F16> {
    static INLINE Floats widen(const Words *pairs, int i) {
        return from_halves(pairs[i / 2] >> i % 2 * 16);
    }
};

struct BF16 : HalfFormat<BF16> {
    static INLINE Floats widen(const Words *pairs, int i) {
        return (Floats)(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    }
};

#ifdef HAS_ADD_PAIRS
// Pairs of int16 multiply twice as fast as floats. Under one power of two for each 32 weights,
// all above 1/128 of the largest fit exactly, and the rest lose at most 2^-15 of the largest.
struct MultipliedBF16 : Format<32, 64, ShortBlock> {
    UNPACK {
        Block block;
        auto pairs = rows.at<16>(0);
        Shorts peaks[16];
        UNROLLED_FOR (int i = 0; i < 16; i++) peaks[i] = (Shorts)pairs[i] & 0x7fff;
        UNROLLED_FOR (int i = 15; i; i--) peaks[(i - 1) / 2] = larger(peaks[(i - 1) / 2], peaks[i]);
        Floats peak = (Floats)larger(peaks[0], (Shorts)((Words)peaks[0] << 16));
        // Adding this rounds a weight to a multiple of the scale, and leaves that in the low bits.
        Floats rounder = leading_power(peak) * (0x1p-14f * ROUNDER);
        block.scale = leading_power(rounder) * 0x1p-23f;
        UNROLLED_FOR (int i = 0; i < 16; i++) {
            auto code = [&](int side) {
                return (Words)(BF16::widen(&pairs.words[i], side) + rounder);
            };
            block.codes[i] = low_halves(code(0), code(1));
        }
        emit(block);
    }
};
#else
using MultipliedBF16 = BF16;
#endif
