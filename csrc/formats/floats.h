#pragma once

#include "bits.h"

struct F32 : Format<8, 32, FloatBlock> {
    UNPACK {
        Block block;
        auto values = rows.at<8>(0);
        UNROLLED_FOR (int i = 0; i < 8; i++) block.columns[i] = (Floats)values[i];
        emit(block);
    }
};

struct F16 : Format<8, 16, FloatBlock> {
    UNPACK {
        Block block;
        auto pairs = rows.at(0);
        UNROLLED_FOR (int i = 0; i < 8; i++)
            block.columns[i] = i % 2 ? high_half(pairs[i / 2]) : from_halves(pairs[i / 2]);
        emit(block);
    }
};

struct BF16 : Format<8, 16, FloatBlock> {
    UNPACK {
        Block block;
        auto pairs = rows.at(0);
        UNROLLED_FOR (int i = 0; i < 8; i++)
            block.columns[i] = (Floats)(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
        emit(block);
    }
};
