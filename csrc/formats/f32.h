// F32 needs no unpacking, so one token reads each row straight through, which is a tenth quicker.
// That sets the order of the sums: within a panel's columns, partial sum i takes every sixteenth
// product from column i on, and the sixteen then join the total in turn.
#pragma once

#include "../kernels/matmul.h"
#include "bits.h"

constexpr int PARTIAL_SUMS = 16;
using F32Block = FloatColumns<PARTIAL_SUMS>;

struct F32 : Format<PARTIAL_SUMS, PARTIAL_SUMS * sizeof(float), F32Block> {
    static constexpr bool OUTRUNS_MEMORY = true;

    UNPACK {
        Block block;
        auto words = rows.at<VALUES>(0);
        UNROLLED_FOR (int i = 0; i < VALUES; i++) block.columns[i] = (Floats)words[i];
        emit(block);
    }
};

// The partial sums lie in the lanes.
template <>
Floats multiply_directly<F32>(Rows rows, const Product &product, const uint8_t *) {
    Lookahead ahead(rows.first, F32::BYTES);
    float sums[LANES] = {};
    for (int row = 0; row < LANES; row++) {
        const uint8_t *weights = rows.first + row * rows.stride;
        auto *input = (const float *)product.inputs[0];
        for (int left = product.columns; left > 0; left -= PANEL_COLUMNS<F32>) {
            Floats partial[PARTIAL_SUMS / LANES] = {};
            for (int steps = smaller(left, PANEL_COLUMNS<F32>) / PARTIAL_SUMS; steps; steps--) {
                ahead.advance(1);
                UNROLLED_FOR (Floats &lanes : partial) {
                    lanes = multiply_add(load<Floats>(weights), load<Floats>(input), lanes);
                    weights += sizeof lanes, input += LANES;
                }
            }
            UNROLLED_FOR (int i = 0; i < PARTIAL_SUMS; i++)
                sums[row] += partial[i / LANES][i % LANES];
        }
    }
    return load<Floats>(sums);
}

// The rows lie in the lanes, and the partial sums follow one another.
template <int TOKENS>
INLINE void multiply_tile(const F32Block *panel, int blocks,
                          const F32Block::Input *const (&inputs)[TOKENS], StripSums *sums,
                          Lookahead &ahead) {
    for (int column = 0; column < PARTIAL_SUMS; column++) {
        ahead.advance((TILE_GROUPS * TOKENS * blocks - 1) / PARTIAL_SUMS + 1);
        StripSums partial[TOKENS] = {};
        for (int index = 0; index < blocks; index++)
            UNROLLED_FOR (int t = 0; t < TOKENS; t++)
                UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++)
                    partial[t][g] =
                        multiply_add(panel[index * TILE_GROUPS + g].columns[column],
                                     splat(inputs[t][index].values[column]), partial[t][g]);
        UNROLLED_FOR (int t = 0; t < TOKENS; t++)
            UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++) sums[t][g] += partial[t][g];
    }
}
