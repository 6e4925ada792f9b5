// Indices into a codebook of short vectors, which pyengine/native/weights.py lays out: sixteen
// level bytes (64 plus each magnitude from 0, 64 minus it from 8), then 16 bits for each entry.
// An entry holds the rank of each value's magnitude, in the order that `Grid` expects.
#pragma once

#include "bits.h"

// All the entries of one stored block, two in each word. `indices(sub, i)` gives word i of the
// PAIRS that each 32 columns have.
template <int ENTRIES, int PAIRS = 2>
struct Entries {
    Words pairs[8][PAIRS];

    template <class Indices>
    INLINE Entries(const Rows &rows, Indices indices) {
        const uint16_t *table = rows.grid + 8;
        for (int sub = 0; sub < 8; sub++)
            UNROLLED_FOR (int i = 0; i < PAIRS; i++) pairs[sub][i] = indices(sub, i);
#ifdef LARGEST_LOOK_UP
        if constexpr (ENTRIES <= LARGEST_LOOK_UP) {
            for (auto &words : pairs)
                UNROLLED_FOR (Words &pair : words) pair = look_up<ENTRIES>(table, pair);
            return;
        }
#endif
        for (auto &words : pairs) {  // `opaque` keeps this on the scalar units, which are idle
            uint16_t *halves = opaque((uint16_t *)words);
            UNROLLED_FOR (int i = 0; i < 2 * LANES * PAIRS; i += 2) {
                uint32_t both = opaque(load<uint32_t>(halves + i));
                halves[i] = table[both & 0xffff], halves[i + 1] = table[both >> 16];
            }
        }
    }

    // The ranks of eight columns: that of column j is a nibble of byte j % 4, the low one first.
    INLINE Words eight(int sub, int i) const {
        if constexpr (PAIRS == 2) {  // one entry, at two bits a rank
            Words entry = field(pairs[sub][i / 2], i % 2 * 16, 16);
            return (entry | entry << 14) & 0x33333333;
        } else {  // two entries, at four
            Words both = pairs[sub][i], swapped = (both ^ both >> 12) & 0xf0f0;
            return both ^ swapped ^ swapped << 12;
        }
    }
};

// Bytes 2 * pair and 2 * pair + 1 of each word, in its two halves.
INLINE Words byte_pair(Words words, int pair) {
    Words own_bytes = (Words)(lane_numbers() % 4 * each_byte(4)) + each_byte(2 * pair) + 0x10000;
    return pick_bytes(words, own_bytes) & 0x00ff00ff;
}

// `count` bits from bit `from`, and as many from `gap` bits later, above the bytes of a byte_pair.
INLINE Words high_pair(Words words, int from, int count, int gap) {
    Words bits = words >> from;
    uint32_t mask = (1u << count) - 1;
    return (bits << 8 & mask << 8) | (bits << (24 - gap) & mask << 24);
}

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
        Entries<256> entries(rows, [&](int sub, int i) { return byte_pair(words[2 * sub], i); });
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            Words signs = words[2 * sub + 1];
            block.scale() = scale * odd_number(signs >> 28);
            UNROLLED_FOR (int i = 0; i < 4; i++)
                set_eight(block.codes + 2 * i, entries.eight(sub, i) | even_signs(signs >> 7 * i),
                          levels);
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
        Entries<512> entries(rows, [&](int sub, int i) { return shorts[2 * sub + i] & 0x1ff01ff; });
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            UNROLLED_FOR (int part = 0; part < 2; part++)
                block.scale(part) = scale * odd_number(field(tail, 64 + 8 * sub + 4 * part, 4));
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                Words signs = even_signs(shorts[2 * sub + i / 2] >> (9 + i % 2 * 16));
                set_eight(block.codes + 2 * i, entries.eight(sub, i) | signs, levels);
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
        Entries<1024> entries(rows, [&](int sub, int i) {
            return byte_pair(words[sub], i) |
                   high_pair(words[16 + sub / 4], sub % 4 * 8 + 4 * i, 2, 2);
        });
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            UNROLLED_FOR (int part = 0; part < 2; part++)
                block.scale(part) = scale * odd_number(field(words, 8 * (72 + sub) + 4 * part, 4));
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                Words signs = eight_signs(words[8 + sub] >> 8 * i);
                set_eight(block.codes + 2 * i, entries.eight(sub, i) | signs, levels);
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
        Entries<256, 4> entries(
            rows, [&](int sub, int i) { return byte_pair(words[2 * sub + i / 2], i % 2); });
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            Words signs = words[16 + sub];
            block.scale() = scale * odd_number(signs >> 28);
            UNROLLED_FOR (int i = 0; i < 4; i++)
                set_eight(block.codes + 2 * i, entries.eight(sub, i) | even_signs(signs >> 7 * i),
                          levels);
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
        Entries<512, 4> entries(rows, [&](int sub, int i) {
            return byte_pair(words[2 * sub + i / 2], i % 2) |
                   high_pair(words[16 + sub / 4], sub % 4 * 8 + 2 * i, 1, 1);
        });
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            block.scale() = scale * odd_number(tail[7] >> 4 * sub & 15);
            Words signs = sub ? tail[sub - 1] : words[18];
            UNROLLED_FOR (int i = 0; i < 4; i++)
                set_eight(block.codes + 2 * i, entries.eight(sub, i) | eight_signs(signs >> 8 * i),
                          levels);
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
        Entries<2048> entries(rows, [&](int sub, int i) {
            return byte_pair(words[sub], i) |
                   high_pair(words[8 + sub / 2], sub % 2 * 16 + 6 * i, 3, 3);
        });
        for (int sub = 0; sub < 8; sub++) {
            Block block;
            Words high = words[8 + sub / 2] >> sub % 2 * 16;
            block.scale() = scale * odd_number(field(high, 12, 3));
            UNROLLED_FOR (int i = 0; i < 4; i++)
                set_eighths(block.codes + 2 * i, entries.eight(sub, i), high & 0x8000);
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
        Entries<2048> entries(rows, [&](int sub, int i) {
            return byte_pair(words[sub], i) |
                   high_pair(words[8 + sub / 2], sub % 2 * 16 + 8 * i, 3, 4);
        });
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
            UNROLLED_FOR (int i = 0; i < 4; i++)
                set_eighths(block.codes + 2 * i, entries.eight(sub, i), high & 8 << 4 * i);
            emit(block);
        }
    }
};
