// Floats need no unpacking, so one token reads each row straight through, which spares both the
// vector units and memory. That sets the order of the sums: within a panel's columns, partial sum i
// takes every sixteenth product from column i on, and the sixteen then join the total in turn.
#pragma once

#include "prefetch.h"

constexpr int PARTIAL_SUMS = FloatBlock::COLUMNS;
constexpr int FLOAT_TILE_TOKENS = 6;  // twelve sums hide the latency, and fit sixteen registers

template <class Block>
constexpr bool IS_FLOAT = __is_same(Block, FloatBlock);

// The partial sums lie in the lanes.
template <class Format>
Floats multiply_along_rows(Rows rows, const Product &product) {
    constexpr int VECTORS = PARTIAL_SUMS / LANES;
    float sums[LANES] = {};
    for (int row = 0; row < LANES; row++) {
        const uint8_t *weights = rows.first + row * rows.stride;
        auto *input = (const float *)product.inputs[0];
        for (int left = product.columns; left > 0; left -= PANEL_COLUMNS<Format>) {
            Floats partial[VECTORS] = {};
            prefetch_later_page(uintptr_t(weights) + PAGE_BYTES);
            for (int steps = smaller(left, PANEL_COLUMNS<Format>) / PARTIAL_SUMS; steps; steps--) {
                __builtin_prefetch(weights + PAGE_BYTES);
                UNROLLED_FOR (Floats &lanes : partial) {
                    lanes = multiply_add(Format::read(weights), load<Floats>(input), lanes);
                    weights += Format::BYTES / VECTORS, input += LANES;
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
INLINE void multiply_tile(const FloatBlock *panel, int blocks,
                          const FloatBlock::Input *const (&inputs)[TOKENS], StripSums *sums,
                          Lookahead &ahead) {
    constexpr int AT_ONCE = LANES > 8 || TOKENS <= 2 ? 2 : 1;  // as the registers allow
    for (int first = 0; first < PARTIAL_SUMS; first += AT_ONCE) {
        ahead.advance((AT_ONCE * TILE_GROUPS * TOKENS * blocks - 1) / PARTIAL_SUMS + 1);
        StripSums partial[AT_ONCE][TOKENS] = {};
        for (int index = 0; index < blocks; index++)
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
                UNROLLED_FOR (int t = 0; t < TOKENS; t++) {
                    Floats input = splat(inputs[t][index].values[first + i]);
                    UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++) {
                        Floats weights = panel[index * TILE_GROUPS + g].columns[first + i];
                        partial[i][t][g] = multiply_add(weights, input, partial[i][t][g]);
                    }
                }
        UNROLLED_FOR (int t = 0; t < TOKENS; t++)
            UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++)
                UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) sums[t][g] += partial[i][t][g];
    }
}
