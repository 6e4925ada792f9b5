// Every weight format, under its GGUF name. A new one needs an unpacker and a row here.
#pragma once

#include "../kernels/matmul.h"
#include "floats.h"
#include "grids.h"
#include "k_quants.h"
#include "levels.h"
#include "ternary.h"
#include "uniform.h"

template <class Stored, class Format = Stored, class Block = typename Format::Block>
constexpr WeightFormat describe(const char *name) {
    int input_bytes = Format::VALUES / Block::COLUMNS * sizeof(typename Block::Input);
    return {name,        Format::VALUES,   Format::BYTES,     Block::INPUT_QUANTIZER,
            input_bytes, multiply<Format>, decode_row<Stored>};
}

#define ROW(Stored) describe<Stored>(#Stored)

// clang-format off
constexpr WeightFormat WEIGHT_FORMATS[] = {
    ROW(F32),     ROW(F16),    describe<BF16, AsInt16<BF16>>("BF16"),
    ROW(Q4_0),    ROW(Q4_1),   ROW(Q5_0),  ROW(Q5_1),    ROW(Q8_0),
    ROW(Q2_K),    ROW(Q3_K),   ROW(Q4_K),  ROW(Q5_K),    ROW(Q6_K),
    ROW(IQ4_NL),  ROW(IQ4_XS), ROW(MXFP4), ROW(NVFP4),
    ROW(TQ1_0),   ROW(TQ2_0),  ROW(Q1_0),
    ROW(IQ2_XXS), ROW(IQ2_XS), ROW(IQ2_S), ROW(IQ3_XXS), ROW(IQ3_S), ROW(IQ1_S), ROW(IQ1_M),
    describe<F16, AsInt16<F16>>("F16_AS_INT16"),  // no file's type: vision towers ask for it
    {},
};
// clang-format on

#undef ROW
