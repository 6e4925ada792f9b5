// GGUF's blocks. Each struct has the layout of the file, and is constructed from `size` weights.
#pragma once

#include "search.h"

namespace quantizers {

// Spreads `Count` runs of `Run` codes over `Run` bytes: each run fills the next `Bits` bits of
// every byte, with the bits of its codes from `Shift` up.
template <int Bits, int Shift, int Run>
inline void interleave(const uint8_t* codes, uint8_t* bytes) {
    uint8_t packed[Run] = {};
    for (int run = 0; run < 8 / Bits; run++)
        for (int i = 0; i < Run; i++)
            packed[i] |= (codes[run * Run + i] >> Shift & ((1 << Bits) - 1)) << (run * Bits);
    memcpy(bytes, packed, Run);
}

// Gathers the fifth bit of 32 codes, in order. The product moves eight such bits to its top byte.
inline void gather_fifth_bits(const uint8_t* codes, uint8_t* bytes) {
    for (int i = 0; i < 4; i++) {
        const uint64_t eight = load<uint64_t>(codes + 8 * i) >> 4 & 0x0101010101010101;
        bytes[i] = eight * 0x0102040810204080 >> 56;
    }
}

// The formats of 32 weights, but for IQ4_NL, are chosen for speed and take the spanning fit.
template <class Grid>
inline Fit round_to_nearest(const float* weights, uint8_t* codes) {
    const Group<Grid, 32> group(weights);
    const Fit fit = group.spanning();
    group.write_codes(fit, codes);
    return fit;
}

struct SmallBlock {
    static constexpr int size = 32;
    static constexpr float largest = Half::largest;
};

struct LargeBlock {
    static constexpr int size = 256;
    static constexpr float largest = Half::largest;
};

struct Q8_0 : SmallBlock {
    Half scale;
    uint8_t levels[32];

    explicit Q8_0(const float* weights) {
        scale = Half::of(round_to_nearest<EvenGrid<-127, 127>>(weights, levels).scale);
        for (uint8_t& code : levels) code -= 127;
    }
};

struct Q4_0 : SmallBlock {
    Half scale;
    uint8_t nibbles[16];

    explicit Q4_0(const float* weights) {
        uint8_t codes[size];
        scale = Half::of(round_to_nearest<EvenGrid<-8, 7>>(weights, codes).scale);
        interleave<4, 0, 16>(codes, nibbles);
    }
};

struct Q5_0 : SmallBlock {
    Half scale;
    uint8_t fifth_bits[4], nibbles[16];

    explicit Q5_0(const float* weights) {
        uint8_t codes[size];
        scale = Half::of(round_to_nearest<EvenGrid<-16, 15>>(weights, codes).scale);
        gather_fifth_bits(codes, fifth_bits);
        interleave<4, 0, 16>(codes, nibbles);
    }
};

struct Q5_1 : SmallBlock {
    Half scale, offset;
    uint8_t fifth_bits[4], nibbles[16];

    explicit Q5_1(const float* weights) {
        uint8_t codes[size];
        const Fit fit = round_to_nearest<EvenGrid<0, 31>>(weights, codes);
        scale = Half::of(fit.scale), offset = Half::of(fit.offset);
        gather_fifth_bits(codes, fifth_bits);
        interleave<4, 0, 16>(codes, nibbles);
    }
};

struct IQ4_NL : SmallBlock {
    Half scale;
    uint8_t nibbles[16];

    explicit IQ4_NL(const float* weights) {
        const Search<BellGrid, size> search(weights);
        uint8_t codes[size];
        scale = Half::of(search.best().scale);
        search.write_codes({scale.value(), 0}, codes);
        interleave<4, 0, 16>(codes, nibbles);
    }
};

// How Q4_K and Q5_K begin: two units, then eight scales and eight offsets of six bits.
struct SixBitScales {
    Half scale_unit, offset_unit;
    uint8_t packed[12];

    template <class Fitted>
    static SixBitScales of(const Fitted& block) {
        SixBitScales head = {block.scale_unit, block.offset_unit, {}};
        for (int g = 0; g < 4; g++) {
            const int late_scale = block.scales[g + 4], late_offset = block.offsets[g + 4];
            head.packed[g] = block.scales[g] | late_scale >> 4 << 6;
            head.packed[g + 4] = block.offsets[g] | late_offset >> 4 << 6;
            head.packed[g + 8] = (late_scale & 15) | (late_offset & 15) << 4;
        }
        return head;
    }
};

struct Q4_K : LargeBlock {
    SixBitScales head;
    uint8_t nibbles[4][32];

    explicit Q4_K(const float* weights) {
        const SuperBlock<EvenGrid<0, 15>, 32, 0, 63> block(weights);
        head = SixBitScales::of(block);
        for (int i = 0; i < 4; i++) interleave<4, 0, 32>(block.codes + 64 * i, nibbles[i]);
    }
};

struct Q5_K : LargeBlock {
    SixBitScales head;
    uint8_t fifth_bits[32], nibbles[4][32];

    explicit Q5_K(const float* weights) {
        const SuperBlock<EvenGrid<0, 31>, 32, 0, 63> block(weights);
        head = SixBitScales::of(block);
        interleave<1, 4, 32>(block.codes, fifth_bits);
        for (int i = 0; i < 4; i++) interleave<4, 0, 32>(block.codes + 64 * i, nibbles[i]);
    }
};

struct Q6_K : LargeBlock {
    uint8_t nibbles[2][64], top_bits[2][32];
    int8_t scales[16];
    Half scale_unit;

    explicit Q6_K(const float* weights) {
        const SuperBlock<EvenGrid<-32, 31>, 16, -128, 127> block(weights);
        for (int i = 0; i < 2; i++) {
            interleave<4, 0, 64>(block.codes + 128 * i, nibbles[i]);
            interleave<2, 4, 32>(block.codes + 128 * i, top_bits[i]);
        }
        for (int g = 0; g < 16; g++) scales[g] = int8_t(block.scales[g]);
        scale_unit = block.scale_unit;
    }
};

// A float type, seen as blocks of one weight.
template <class Number>
struct Plain {
    static constexpr int size = 1;
    static constexpr float largest = Number::largest;
    Number number;

    explicit Plain(const float* weight) : number(Number::of(*weight)) {}
};

}  // namespace quantizers
