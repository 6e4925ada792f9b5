// Indices into a codebook of short vectors, which pyengine/native/weights.py lays out: sixteen
// level bytes (64 plus each magnitude from 0, 64 minus it from 8), then a word for each entry.
// Value j of an entry is a nibble of byte j % 4, the low one first: the rank of its magnitude.
#pragma once

#include "bits.h"

INLINE Words grid_entry(const Rows &rows, Words index) { return gather(rows.grid + 4, index); }

// Moves seven sign bits to the top bits of the first seven values' nibbles.
INLINE Words seven_signs(Words bits) { return (bits & 127) * 0x01020408 & 0x08888888; }
INLINE Words eight_signs(Words bits) { return seven_signs(bits) | bits >> 7 << 31; }

// The eighth sign is whichever makes the number of negative values even.
INLINE Words even_signs(Words bits) {
    Words signs = seven_signs(bits);
    return signs | (signs * 0x11111111 & 0x80000000);
}

INLINE void set_eight(Words *codes, Words nibbles, Words levels) {
    codes[0] = pick_bytes(levels, byte_fields(nibbles, 0, 4));
    codes[1] = pick_bytes(levels, byte_fields(nibbles, 4, 4));
}

INLINE Floats odd_number(Words n) { return to_floats(2 * n + 1); }

// scale, then for each 32: indices[4], and a word of four sign groups and a scale nibble
struct IQ2_XXS : Format<256, 66, CodeBlock<127, 64>> {
    UNPACK {
        Words levels = byte_table(rows.grid);
        Floats scale = rows.half(0) * 0.125f;
        auto words = rows.at<16>(2);
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            Words indices = words[2 * sub], signs = words[2 * sub + 1];
            block.scale() = scale * odd_number(signs >> 28);
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                Words entry = grid_entry(rows, field(indices, 8 * i, 8));
                set_eight(block.codes + 2 * i, entry | even_signs(signs >> 7 * i), levels);
            }
            emit(block);
        }
    }
};

// scale, 32 shorts of a nine-bit index and seven signs, scale nibbles[8]
struct IQ2_XS : Format<256, 74, CodeBlock<127, 64, 2>> {
    UNPACK {
        Words levels = byte_table(rows.grid);
        Floats scale = rows.half(0) * 0.125f;
        auto shorts = rows.at<16>(2);
        auto tail = rows.at(58);
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            UNROLLED_FOR (int part = 0; part < 2; part++)
                block.scale(part) = scale * odd_number(field(tail, 64 + 8 * sub + 4 * part, 4));
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                Words both = shorts[2 * sub + i / 2] >> i % 2 * 16;
                set_eight(block.codes + 2 * i, grid_entry(rows, both & 511) | even_signs(both >> 9),
                          levels);
            }
            emit(block);
        }
    }
};

// scale, indices[32], signs[32], the indices' high bit pairs[8], scale nibbles[8]
struct IQ2_S : Format<256, 82, CodeBlock<127, 64, 2>> {
    UNPACK {
        Words levels = byte_table(rows.grid);
        Floats scale = rows.half(0) * 0.125f;
        auto words = rows.at<20>(2);
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            UNROLLED_FOR (int part = 0; part < 2; part++)
                block.scale(part) = scale * odd_number(field(words, 8 * (72 + sub) + 4 * part, 4));
            Words high = field(words, 8 * (64 + sub), 8);
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                Words entry =
                    grid_entry(rows, field(words[sub], 8 * i, 8) | field(high, 2 * i, 2) << 8);
                set_eight(block.codes + 2 * i, entry | eight_signs(words[8 + sub] >> 8 * i),
                          levels);
            }
            emit(block);
        }
    }
};

// scale, indices[64] of four values each, 8 words of four sign groups and a scale nibble
struct IQ3_XXS : Format<256, 98, CodeBlock<127, 64>> {
    UNPACK {
        Words levels = byte_table(rows.grid);
        Floats scale = rows.half(0) * 0.25f;
        auto words = rows.at<24>(2);
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            Words signs = words[16 + sub];
            block.scale() = scale * odd_number(signs >> 28);
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                Words indices = words[2 * sub + i / 2] >> i % 2 * 16;
                Words entries =
                    grid_entry(rows, indices & 255) | grid_entry(rows, field(indices, 8, 8)) << 4;
                set_eight(block.codes + 2 * i, entries | even_signs(signs >> 7 * i), levels);
            }
            emit(block);
        }
    }
};

// scale, indices[64] of four values each, their ninth bits[8], signs[32], scale nibbles[4]
struct IQ3_S : Format<256, 110, CodeBlock<127, 64>> {
    UNPACK {
        Words levels = byte_table(rows.grid);
        Floats scale = rows.half(0);
        auto words = rows.at<20>(2);
        auto tail = rows.at<8>(78);
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            block.scale() = scale * odd_number(tail[7] >> 4 * sub & 15);
            Words ninths = field(words, 8 * (64 + sub), 8), signs = sub ? tail[sub - 1] : words[18];
            auto entry = [&](int j) __attribute__((always_inline)) {
                Words low = field(words[2 * sub + j / 4], j % 4 * 8, 8);
                return grid_entry(rows, low | (ninths << (8 - j) & 256));
            };
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                Words entries = entry(2 * i) | entry(2 * i + 1) << 4;
                set_eight(block.codes + 2 * i, entries | eight_signs(signs >> 8 * i), levels);
            }
            emit(block);
        }
    }
};

// IQ1's values are -1, 0 or 1, plus or minus an eighth: in eighths, 8 * rank + 2 or + 0, less 9.
INLINE void set_eighths(Words *codes, Words entry, Words lowered) {
    Words shift = lowered != 0 ? Words{} : splat(each_byte(2));
    codes[0] = byte_fields(entry, 0, 2, 3) | shift;
    codes[1] = byte_fields(entry, 4, 2, 3) | shift;
}

// scale, indices[32], 8 shorts of four high index triples, a three-bit scale and a shift's sign
struct IQ1_S : Format<256, 50, CodeBlock<31, 9>> {
    UNPACK {
        Floats scale = rows.half(0) * 0.125f;
        auto words = rows.at<12>(2);
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            Words high = words[8 + sub / 2] >> sub % 2 * 16;
            block.scale() = scale * odd_number(field(high, 12, 3));
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                Words index = field(words[sub], 8 * i, 8) | field(high, 3 * i, 3) << 8;
                set_eighths(block.codes + 2 * i, grid_entry(rows, index), high & 0x8000);
            }
            emit(block);
        }
    }
};

// indices[32], 32 nibbles of three high index bits and a shift's sign, then 4 shorts that each
// hold four three-bit scales and one nibble of the main scale
struct IQ1_M : Format<256, 56, CodeBlock<31, 9, 2>> {
    UNPACK {
        auto words = rows.at<12>(0);
        auto tail = rows.at(40);
        auto nibble = [&](int i) __attribute__((always_inline)) {
            return field(tail, 76 + 16 * i, 4) << 4 * i;
        };
        Floats scale = from_halves(nibble(0) | nibble(1) | nibble(2) | nibble(3)) * 0.125f;
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            Words high = words[8 + sub / 2] >> sub % 2 * 16;
            UNROLLED_FOR (int part = 0; part < 2; part++)
                block.scale(part) =
                    scale * odd_number(field(tail, 64 + sub / 2 * 16 + sub % 2 * 6 + 3 * part, 3));
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                Words index = field(words[sub], 8 * i, 8) | field(high, 4 * i, 3) << 8;
                set_eighths(block.codes + 2 * i, grid_entry(rows, index), high & 8 << 4 * i);
            }
            emit(block);
        }
    }
};
