// Evenly spaced levels, with one half-precision scale for each block.
#pragma once

#include "bits.h"

// scale, nibbles[16]
struct Q4_0 : Format<32, 18, CodeBlock<15, 8>> {
    static constexpr bool BYTEWISE = true;

    UNPACK {
        Block block;
        block.scale() = rows.half(0);
        split_nibbles(block.codes, rows.at(2, ALONG_ROWS));
        emit(block);
    }
};

// scale, minimum, nibbles[16]
struct Q4_1 : Format<32, 20, CodeBlock<15, 0, 1, true>> {
    static constexpr bool BYTEWISE = true;

    UNPACK {
        Block block;
        Words head = rows.at(0)[0];
        block.scale() = from_halves(head);
        block.offset() = -high_half(head);
        split_nibbles(block.codes, rows.at(4, ALONG_ROWS));
        emit(block);
    }
};

// scale, fifth bits[4], nibbles[16]
struct Q5_0 : Format<32, 22, CodeBlock<31, 16>> {
    UNPACK {
        Block block;
        auto head = rows.at(0);
        block.scale() = from_halves(head[0]);
        split_nibbles(block.codes, rows.at(6));
        UNROLLED_FOR (int i = 0; i < 8; i++)
            block.codes[i] |= flags(head[(i + 4) / 8], (i + 4) % 8, 16);
        emit(block);
    }
};

// scale, minimum, fifth bits[4], nibbles[16]
struct Q5_1 : Format<32, 24, CodeBlock<31, 0, 1, true>> {
    UNPACK {
        Block block;
        auto head = rows.at(0);
        block.scale() = from_halves(head[0]);
        block.offset() = -high_half(head[0]);
        split_nibbles(block.codes, rows.at(8));
        UNROLLED_FOR (int i = 0; i < 8; i++) block.codes[i] |= flags(head[1], i, 16);
        emit(block);
    }
};

// scale, signed bytes[32]
struct Q8_0 : Format<32, 34, SignedBlock> {
    static constexpr bool BYTEWISE = true;
    static constexpr bool OUTRUNS_MEMORY = true;

    UNPACK {
        Block block;
        block.scale() = rows.half(0);
        auto bytes = rows.at<8>(2, ALONG_ROWS);
        UNROLLED_FOR (int i = 0; i < 8; i++) block.codes[i] = from_signed(bytes[i]);
        emit(block);
    }
};
