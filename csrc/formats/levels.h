// Nibbles that name one of sixteen unevenly spaced levels.
#pragma once

#include "bits.h"
#include "iq4_levels.h"

INLINE void to_levels(Words (&codes)[8], Words levels) {
    UNROLLED_FOR (int i = 0; i < 8; i++) codes[i] = pick_bytes(levels, codes[i]);
}

// scale, nibbles[16]
struct IQ4_NL : Format<32, 18, SignedBlock> {
    static constexpr bool BYTEWISE = true;

    UNPACK {
        Block block;
        block.scale() = rows.half(0);
        split_nibbles(block.codes, rows.at(2, ALONG_ROWS));
        to_levels(block.codes, from_signed(byte_table(IQ4_LEVELS<int8_t>)));
        emit(block);
    }
};

// scale, the scales' high bit pairs[2] and low nibbles[4], nibbles[128]
struct IQ4_XS : Format<256, 136, SignedBlock> {
    static constexpr bool BYTEWISE = true;

    UNPACK {
        auto head = rows.at(0);
        Floats scale = from_halves(head[0]);
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            Words six_bits = (head[1] >> 4 * sub & 15) | (head[0] >> (12 + 2 * sub) & 48);
            block.scale() = scale * to_floats((Ints)six_bits - 32);
            split_nibbles(block.codes, rows.at(8 + 16 * sub, ALONG_ROWS));
            to_levels(block.codes, from_signed(byte_table(IQ4_LEVELS<int8_t>)));
            emit(block);
        }
    }
};

// The four-bit floats, doubled to make them whole, plus 16 to make them unsigned.
constexpr uint8_t FP4_LEVELS[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

// exponent, nibbles[16]
struct MXFP4 : Format<32, 17, CodeBlock<31, 16>> {
    static constexpr bool BYTEWISE = true;

    UNPACK {
        Block block;
        Ints exponent = (Ints)field(rows.at(0)[0], 0, 8);
        block.scale() = (Floats)(larger(exponent - 1, Ints{}) << 23);  // denormals are flushed
        split_nibbles(block.codes, rows.at(1, ALONG_ROWS));
        to_levels(block.codes, byte_table(FP4_LEVELS));
        emit(block);
    }
};

// eight-bit float scales[4], nibbles[32] in which each 8 bytes hold 16 codes
struct NVFP4 : Format<64, 36, CodeBlock<31, 16, 2>> {
    UNPACK {
        Words scales = rows.at(0)[0];
        UNROLLED_FOR (int sub = 0; sub < 2; sub++) {
            Block block;
            UNROLLED_FOR (int part = 0; part < 2; part++) {
                // As the middle of a half, these bits read 256 times too small. 0x7f means zero.
                Words byte = field(scales, 16 * sub + 8 * part, 8);
                block.scale(part) =
                    from_halves((byte == 0x7f ? Words{} : byte & 0x7f) << 7) * 128.0f;
            }
            auto nibbles = rows.at(4 + 16 * sub);
            UNROLLED_FOR (int i = 0; i < 8; i++)
                block.codes[i] = byte_fields(nibbles[i / 4 * 2 + i % 2], i / 2 % 2 * 4, 4);
            to_levels(block.codes, byte_table(FP4_LEVELS));
            emit(block);
        }
    }
};
