#pragma once

#include "bits.h"

// A type gives `read`, the next LANES values of one row, and `widen`, value i of unpacked words.
template <class Type, int BYTES_EACH>
struct FloatFormat : Format<16, 16 * BYTES_EACH, FloatBlock> {
    UNPACK {
        FloatBlock block;
        auto words = rows.at<4 * BYTES_EACH>(0);
        UNROLLED_FOR (int i = 0; i < 16; i++) block.columns[i] = Type::widen(words.words, i);
        emit(block);
    }
};

struct F32 : FloatFormat<F32, 4> {
    static constexpr bool OUTRUNS_MEMORY = true;

    static INLINE Floats read(const uint8_t *from) { return load<Floats>(from); }
    static INLINE Floats widen(const Words *values, int i) { return (Floats)values[i]; }
};

struct F16 : FloatFormat<F16, 2> {
    static INLINE Floats read(const uint8_t *from) { return load_halves((const uint16_t *)from); }
    static INLINE Floats widen(const Words *pairs, int i) {
        return from_halves(pairs[i / 2] >> i % 2 * 16);
    }
};

struct BF16 : FloatFormat<BF16, 2> {
    static INLINE Floats read(const uint8_t *from) {
        return (Floats)(load_shorts((const uint16_t *)from) << 16);
    }
    static INLINE Floats widen(const Words *pairs, int i) {
        return (Floats)(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    }
};

#ifdef HAS_ADD_PAIRS
// Pairs of int16 multiply twice as fast as floats. Under one power of two for each 32 weights,
// all above 1/128 of the largest (1/16 in F16) fit exactly, and the rest lose at most 2^-15 of it.
template <class Type>
struct AsInt16 : Format<32, 64, ShortBlock> {
    UNPACK {
        Block block;
        auto pairs = rows.at<16>(0);
        Shorts peaks[16];
        UNROLLED_FOR (int i = 0; i < 16; i++) peaks[i] = (Shorts)pairs[i] & 0x7fff;
        UNROLLED_FOR (int i = 15; i; i--) peaks[(i - 1) / 2] = larger(peaks[(i - 1) / 2], peaks[i]);
        Words both = (Words)larger(peaks[0], (Shorts)((Words)peaks[0] << 16));
        Floats peak = Type::widen(&both, 1);
        // Adding this rounds a weight to a multiple of the scale, and leaves that in the low bits.
        Floats rounder = leading_power(peak) * (0x1p-14f * ROUNDER);
        block.scale = leading_power(rounder) * 0x1p-23f;
        UNROLLED_FOR (int i = 0; i < 16; i++) {
            auto code = [&](int side) {
                return (Words)(Type::widen(&pairs.words[i], side) + rounder);
            };
            block.codes[i] = low_halves(code(0), code(1));
        }
        emit(block);
    }
};
#else
template <class Type>
using AsInt16 = Type;
#endif
