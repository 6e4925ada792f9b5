#pragma once

#include "bits.h"

struct F32 : Format<8, 32, FloatBlock> {
    static constexpr bool OUTRUNS_MEMORY = true;

    UNPACK {
        Block block;
        auto values = rows.at<8>(0);
        UNROLLED_FOR (int i = 0; i < 8; i++) block.columns[i] = (Floats)values[i];
        emit(block);
    }
};

// A 16-bit float type, of which `Type::widen(pairs, side)` reads the low or high half of each word.
template <class Type>
struct Widened : Format<16, 32, FloatBlock> {
    UNPACK {
        auto pairs = rows.at<8>(0);
        UNROLLED_FOR (int first = 0; first < 8; first += 4) {
            Block block;
            UNROLLED_FOR (int i = 0; i < 8; i++)
                block.columns[i] = Type::widen(pairs[first + i / 2], i % 2);
            emit(block);
        }
    }
};

struct F16 : Widened<F16> {
    static INLINE Floats widen(Words pairs, int side) { return from_halves(pairs >> 16 * side); }
};

struct BF16 : Widened<BF16> {
    static INLINE Floats widen(Words pairs, int side) {
        return (Floats)(side ? pairs & 0xffff0000 : pairs << 16);
    }
};

// The unpacker that a matmul uses for a format.
template <class Stored>
struct Multiplied : Stored {};

#ifdef HAS_ADD_PAIRS
// Pairs of int16 multiply twice as fast as floats. Under one power of two for each 32 weights,
// all above 1/128 of the largest fit exactly, and the rest lose at most 2^-15 of the largest.
template <>
struct Multiplied<BF16> : Format<32, 64, ShortBlock> {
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
            auto code = [&](int side) { return (Words)(BF16::widen(pairs[i], side) + rounder); };
            block.codes[i] = low_halves(code(0), code(1));
        }
        emit(block);
    }
};
#endif
