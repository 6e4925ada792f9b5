// Weights of -1, 0 or 1, or of -1 or 1, times a scale.
#pragma once

#include "bits.h"

using TernaryBlock = CodeBlock<3, 1>;

// Each byte is a base-3 fraction of 256. Takes its leading digit and moves the rest up.
INLINE Words next_digits(Words &fractions) {
    using Signed = Vector<int8_t, 4 * LANES>;
    Bytes bytes = (Bytes)fractions;
    Signed centered = (Signed)(bytes ^ 128);
    fractions = (Words)(bytes + bytes + bytes);
    return (Words)(-(centered > 85 - 128) - (centered > 170 - 128));
}

// five digits a byte[32], five digits a byte[16], four digits a byte[4], scale
struct TQ1_0 : Format<256, 54, TernaryBlock> {
    UNPACK {
        auto bytes = rows.at<12>(0);
        Words last = rows.at(36)[3];
        Block block;
        block.scale() = rows.half(52);
        UNROLLED_FOR (int sub = 0; sub < 8; sub++) {
            UNROLLED_FOR (int i = 0; i < 8; i++)
                block.codes[i] = next_digits(sub < 5            ? bytes.words[i]
                                             : sub < 7 || i < 4 ? bytes.words[8 + i % 4]
                                                                : last);
            emit(block);
        }
    }
};

// bit pairs[64], scale
struct TQ2_0 : Format<256, 66, TernaryBlock> {
    UNPACK {
        Block block;
        block.scale() = rows.half(64);
        for (int half = 0; half < 2; half++) {
            auto pairs = rows.at<8>(32 * half);
            UNROLLED_FOR (int quarter = 0; quarter < 4; quarter++) {
                UNROLLED_FOR (int i = 0; i < 8; i++)
                    block.codes[i] = byte_fields(pairs[i], 2 * quarter, 2);
                emit(block);
            }
        }
    }
};

// scale, bits[16] that are set for 1 and clear for -1
struct Q1_0 : Format<128, 18, TernaryBlock> {
    UNPACK {
        Block block;
        block.scale() = rows.half(0);
        auto bits = rows.at(2);
        UNROLLED_FOR (int sub = 0; sub < 4; sub++) {
            UNROLLED_FOR (int i = 0; i < 8; i++) block.codes[i] = flags(bits[sub], i, 2);
            emit(block);
        }
    }
};
