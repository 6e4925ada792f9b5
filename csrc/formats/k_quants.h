// Blocks of 256, whose sub-blocks have small integer scales under one half-precision scale.
#pragma once

#include "bits.h"

// scale and minimum nibbles[16], bit pairs[64], scale, minimum
struct Q2_K : Format<256, 84, CodeBlock<3, 0, 2, true>> {
    UNPACK {
        auto terms = rows.at(0);
        Floats scale = rows.half(80), minimum = rows.half(82);
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            auto pairs = rows.at<8>(16 + 32 * half);
            UNROLLED_FOR (int quarter = 0; quarter < 4; quarter++) {
                Block block;
                UNROLLED_FOR (int part = 0; part < 2; part++) {
                    int bit = 8 * (8 * half + 2 * quarter + part);
                    block.scale(part) = scale * to_floats(field(terms, bit, 4));
                    block.offset(part) = minimum * to_floats(field(terms, bit + 4, 4));
                }
                UNROLLED_FOR (int i = 0; i < 8; i++)
                    block.codes[i] = byte_fields(pairs[i], 2 * quarter, 2);
                emit(block);
            }
        }
    }
};

// third bits[32], bit pairs[64], six-bit scales[12], scale
struct Q3_K : Format<256, 110, CodeBlock<7, 4, 2>> {
    UNPACK {
        auto thirds = rows.at<8>(0);
        auto packed = rows.at(92);
        Floats scale = rows.half(108);
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            auto pairs = rows.at<8>(32 + 32 * half);
            UNROLLED_FOR (int quarter = 0; quarter < 4; quarter++) {
                Block block;
                int sub = 4 * half + quarter;
                Words scales = byte_fields(packed[1 + quarter / 2], 4 * half, 4) |
                               byte_fields(packed[3], sub / 2 * 2, 2, 4);
                scales = (Words)((Bytes)scales - 32);
                UNROLLED_FOR (int part = 0; part < 2; part++)
                    block.scale(part) = scale * signed_byte(scales, sub % 2 * 2 + part);
                UNROLLED_FOR (int i = 0; i < 8; i++)
                    block.codes[i] =
                        byte_fields(pairs[i], 2 * quarter, 2) | byte_fields(thirds[i], sub, 1, 2);
                emit(block);
            }
        }
    }
};

// scale, minimum, six-bit scales and minimums[12], fifth bits[32] in Q5_K only, nibbles[128]
template <int BITS>
struct NibbleK : Format<256, 16 + 32 * BITS, CodeBlock<(1 << BITS) - 1, 0, 1, true>> {
    static constexpr bool BYTEWISE = true;

    UNPACK {
        auto head = rows.at(0);
        Floats scale = from_halves(head[0]), minimum = high_half(head[0]);
        auto six_bits = [&](int which, int sub) __attribute__((always_inline)) {
            Words early = head[1 + which];
            Words late = byte_fields(head[3], 4 * which, 4) | byte_fields(early, 6, 2, 4);
            return to_floats(field(sub < 4 ? early : late, sub % 4 * 8, 6));
        };
        auto fifths = rows.at<8>(16, ALONG_ROWS);
        UNROLLED_FOR (int pair = 0; pair < 4; pair++) {
            auto nibbles = rows.at<8>(NibbleK::BYTES - 128 + 32 * pair, ALONG_ROWS);
            UNROLLED_FOR (int side = 0; side < 2; side++) {
                typename NibbleK::Block block;
                int sub = 2 * pair + side;
                block.scale() = scale * six_bits(0, sub);
                block.offset() = minimum * six_bits(1, sub);
                UNROLLED_FOR (int i = 0; i < 8; i++)
                    block.codes[i] = BITS == 4
                                         ? byte_fields(nibbles[i], 4 * side, 4)
                                         : extend_nibbles(nibbles[i], side, fifths[i], sub, 1);
                emit(block);
            }
        }
    }
};
using Q4_K = NibbleK<4>;
using Q5_K = NibbleK<5>;

// nibbles[128], high bit pairs[64], signed scales[16], scale
struct Q6_K : Format<256, 210, CodeBlock<63, 32, 2>> {
    static constexpr bool BYTEWISE = true;

    UNPACK {
        auto scales = rows.at(192);
        Floats scale = rows.half(208);
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            auto nibbles = rows.at<16>(64 * half, ALONG_ROWS);
            auto pairs = rows.at<8>(128 + 32 * half, ALONG_ROWS);
            UNROLLED_FOR (int quarter = 0; quarter < 4; quarter++) {
                Block block;
                UNROLLED_FOR (int part = 0; part < 2; part++)
                    block.scale(part) =
                        scale * signed_byte(scales[2 * half + quarter / 2], quarter % 2 * 2 + part);
                UNROLLED_FOR (int i = 0; i < 8; i++)
                    block.codes[i] = extend_nibbles(nibbles[quarter % 2 * 8 + i], quarter / 2,
                                                    pairs[i], 2 * quarter, 2);
                emit(block);
            }
        }
    }
};
