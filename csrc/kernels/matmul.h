// Matrix products straight from the file's layout, written once for every format and target.
#pragma once

#include "blocks.h"
#include "float_sums.h"
#include "prefetch.h"
#ifdef PATCH_TOKENS
#include "patches.h"
#endif

constexpr int STRIP_ROWS = TILE_GROUPS * LANES;
// A panel leaves room in the first-level cache for the rest. Wide blocks get the most, or their
// tiles would be too short to pay for their start.
constexpr int PANEL_BYTES = 32 * 1024;

size_t multiply_scratch_bytes(int tokens) { return PANEL_BYTES + tokens * sizeof(StripSums); }

// One token: each unpacked block goes straight to the multiplies. Memory sets the pace.
template <class Format>
Floats multiply_directly(Rows rows, const Product &product, const uint8_t *next) {
    using Block = typename Format::Block;
    constexpr int BLOCKS = Format::VALUES / Block::COLUMNS;
    constexpr int BLOCK_BYTES = (LANES * Format::BYTES + BLOCKS - 1) / BLOCKS;
    constexpr bool ALONG_ROWS = DOTS_ALONG_ROWS && Format::BYTEWISE;
    Lookahead ahead(next, BLOCK_BYTES);
    auto *input = (const typename Block::Input *)product.inputs[0];
    bool slow_prefetch = PAUSES && product.slow_prefetch;
    Floats sum[1][1] = {};
    auto accumulate = [&](const Block &block) __attribute__((always_inline)) {
        if constexpr (DOTS_ALONG_ROWS) ahead.advance_blindly<BLOCK_BYTES>();
        else if (slow_prefetch) ahead.advance<LONG_PAUSE>(1);
        else ahead.advance<Format::OUTRUNS_MEMORY * SHORT_PAUSE>(1);
        Block::template accumulate<ALONG_ROWS>(sum, &block, {input++});
    };
    for (int left = product.columns / Format::VALUES; left; left--, rows.first += Format::BYTES)
        Format::template unpack<ALONG_ROWS>(rows, accumulate);
    return sum[0][0];
}

// The work of unpacking a block, where that of multiplying it by a token is 1.
constexpr int UNPACKING_WORK = 4;

template <class Format, class Layout>
__attribute__((noinline)) void unpack_panel(Rows rows, int columns, typename Layout::Type *panel,
                                            Lookahead &lookahead) {
    constexpr bool ALONG_ROWS = Layout::PREFERS_ALONG_ROWS && Format::BYTEWISE;
    Lookahead ahead = lookahead;
    auto put = [&](const auto &block) __attribute__((always_inline)) {
        ahead.advance<Format::OUTRUNS_MEMORY * SHORT_PAUSE>(UNPACKING_WORK);
        Layout::template put<ALONG_ROWS>(*panel, block);
        panel += TILE_GROUPS;
    };
    for (int left = columns / Format::VALUES; left; left--, rows.first += Format::BYTES)
        Format::template unpack<ALONG_ROWS>(rows, put);
    lookahead = ahead;
}

template <int TOKENS, class Block>
INLINE void multiply_tile(const Block *panel, int blocks,
                          const typename Block::Input *const (&inputs)[TOKENS], StripSums *sums,
                          Lookahead &ahead) {
    Floats tile[TILE_GROUPS][TOKENS];
    UNROLLED_FOR (int t = 0; t < TOKENS; t++)
        UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++) tile[g][t] = sums[t][g];
    for (int index = 0; index < blocks; index++) {
        const typename Block::Input *current[TOKENS];
        UNROLLED_FOR (int t = 0; t < TOKENS; t++) current[t] = inputs[t] + index;
        ahead.advance(TILE_GROUPS * TOKENS);
        Block::accumulate(tile, panel + index * TILE_GROUPS, current);
    }
    UNROLLED_FOR (int t = 0; t < TOKENS; t++)
        UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++) sums[t][g] = tile[g][t];
}

template <class Block, int TOKENS = IS_FLOAT<Block> ? FLOAT_TILE_TOKENS : TILE_TOKENS>
void multiply_panel(const Block *panel, int first, int blocks, const void *const *inputs,
                    StripSums *sums, int tokens, Lookahead &lookahead) {
    using Input = typename Block::Input;
    Lookahead ahead = lookahead;
    for (; tokens >= TOKENS; tokens -= TOKENS, inputs += TOKENS, sums += TOKENS) {
        const Input *starts[TOKENS];
        UNROLLED_FOR (int t = 0; t < TOKENS; t++) starts[t] = (const Input *)inputs[t] + first;
        multiply_tile(panel, blocks, starts, sums, ahead);
    }
    lookahead = ahead;
    if constexpr (TOKENS > 1)
        if (tokens)
            multiply_panel<Block, TOKENS - 1>(panel, first, blocks, inputs, sums, tokens,
                                              lookahead);
}

// Several tokens: unpack once to a panel, which a tile that knows no format reuses.
template <class Format>
void multiply_through_panel(const Product &product, const Rows (&groups)[TILE_GROUPS],
                            const uint8_t *upcoming, void *scratch, StripSums *sums) {
    using Block = typename Format::Block;
    using Layout = typename TileOf<Block>::Layout;
    auto *panel = (typename Layout::Type *)scratch;
    constexpr int PANEL_BLOCKS = PANEL_COLUMNS<Format> / Block::COLUMNS * TILE_GROUPS;
    static_assert(PANEL_BLOCKS * sizeof *panel <= PANEL_BYTES);
    size_t work = size_t(product.tokens + UNPACKING_WORK) * (product.columns / Block::COLUMNS);
    Lookahead lookahead(upcoming, (LANES * product.row_bytes + work - 1) / work);
    for (int t = 0; t < product.tokens; t++)
        for (Floats &sum : sums[t]) sum = Floats{};
    for (int column = 0; column < product.columns; column += PANEL_COLUMNS<Format>) {
        int columns = smaller(PANEL_COLUMNS<Format>, product.columns - column);
        for (int g = 0; g < TILE_GROUPS; g++) {
            Rows rows = groups[g];
            rows.first += size_t(column / Format::VALUES) * Format::BYTES;
            unpack_panel<Format, Layout>(rows, columns, panel + g, lookahead);
        }
        multiply_panel(panel, column / Block::COLUMNS, columns / Block::COLUMNS, product.inputs,
                       sums, product.tokens, lookahead);
    }
}

__attribute__((noinline)) void write_sums(const Product &product, const StripSums *sums, int row,
                                          int end, int group_rows) {
    for (int g = 0; g < TILE_GROUPS && row < end; g++, row += group_rows) {
        int fresh = smaller(group_rows, end - row);
        for (int t = 0; t < product.tokens; t++) {
            float *out = product.outputs[t] + row;
            if (fresh == LANES) store(out, sums[t][g]);
            else
                memcpy(out, (const float *)&sums[t][g] + group_rows - fresh, fresh * sizeof(float));
        }
    }
}

// Nothing outside the matrix is read: its last group of rows moves back to end with it, and in
// a matrix of fewer than LANES rows, a group is a single row that fills every lane.
template <class Format>
void multiply(const Product *given, int strip, const uint8_t *upcoming, void *scratch) {
    const Product &product = *given;
    StripSums *sums = (StripSums *)((char *)scratch + PANEL_BYTES);
    int group_rows = product.rows < LANES ? 1 : LANES;
    size_t stride = group_rows == 1 ? 0 : product.row_bytes;
    int end = strip * STRIP_ROWS + smaller(STRIP_ROWS, product.rows - strip * STRIP_ROWS);
    for (int row = strip * STRIP_ROWS; row < end; row += TILE_GROUPS * group_rows) {
        // Another core has read these lines. Taken back only at the store, they would stall us.
        for (int t = 0; t < product.tokens; t++)
            for (int g = 0; g < TILE_GROUPS; g++)
                __builtin_prefetch(product.outputs[t] + smaller(row + g * LANES, end - 1), 1);
        Rows groups[TILE_GROUPS];
        for (int g = 0; g < TILE_GROUPS; g++) {
            size_t first = smaller(row + g * group_rows, product.rows - group_rows);
            groups[g] = {product.weights + first * product.row_bytes, stride, 3 * stride,
                         product.grid};
        }
        if (product.tokens > 1)
            multiply_through_panel<Format>(product, groups, upcoming, scratch, sums);
        else if constexpr (IS_FLOAT<typename Format::Block>)
            for (int g = 0; g < TILE_GROUPS; g++)
                sums[0][g] = multiply_along_rows<Format>(groups[g], product);
        else
            for (int g = 0; g < TILE_GROUPS; g++) {
                const uint8_t *next = g + 1 < TILE_GROUPS ? groups[g + 1].first : upcoming;
                sums[0][g] = multiply_directly<Format>(groups[g], product, next);
            }
        write_sums(product, sums, row, end, group_rows);
    }
}

// Each lane takes one of the row's next blocks. The last few go alone, through all lanes.
template <class Format>
void decode_row(const RowCall *call) {
    using Block = typename Format::Block;
    Block panel[Format::VALUES / Block::COLUMNS * TILE_GROUPS];
    const uint8_t *stored = (const uint8_t *)call->inputs[0];
    float *out = call->out;
    for (int left = (call->width + Format::VALUES - 1) / Format::VALUES; left;) {
        int lanes = left >= LANES ? LANES : 1;
        size_t stride = lanes > 1 ? Format::BYTES : 0;
        Rows blocks = {stored, stride, 3 * stride, (const uint16_t *)call->inputs[1]};
        Lookahead nowhere(stored, 0);
        unpack_panel<Format, PlainLayout<Block>>(blocks, Format::VALUES, panel, nowhere);
        Floats columns[Format::VALUES];
        for (int i = 0; i < Format::VALUES; i++)
            columns[i] = panel[i / Block::COLUMNS * TILE_GROUPS].weights(i % Block::COLUMNS);
        for (int lane = 0; lane < lanes; lane++, left--, stored += Format::BYTES)
            for (int i = 0; i < Format::VALUES; i++) *out++ = columns[i][lane];
    }
}
