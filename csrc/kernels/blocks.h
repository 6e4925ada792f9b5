// What an unpacker yields: some columns of LANES rows, with one row in each lane.
//
// `accumulate` defines the arithmetic of integers. A tile of any size rounds these results in this
// order for each row and token, which is why batching cannot change a result.
#pragma once

#include "quantize.h"

using StripSums = Floats[TILE_GROUPS];  // of one token

#ifdef HAS_DOT_ALONG_ROWS
constexpr bool DOTS_ALONG_ROWS = true;
#else
constexpr bool DOTS_ALONG_ROWS = false;
template <int LARGEST, int HALVES>
Ints dot_along_rows(Ints sums, const Words *codes, const int8_t *input);
INLINE Ints load_splat(const int32_t *from) { return splat(*from); }
#endif

// weight = scale * (code - ZERO) - offset, with SCALES scales (and offsets) for 32 columns.
template <int LARGEST, int ZERO, int SCALES = 1, bool OFFSETS = false>
struct CodeBlock {
    using Input = QuantizedBlock;
    static constexpr const char *INPUT_QUANTIZER = "quantize";
    static constexpr int COLUMNS = BLOCK_COLUMNS, PANEL_KB = 20;

    Words codes[8];  // four columns in each
    Floats terms[OFFSETS ? 2 * SCALES : SCALES];

    INLINE Floats &scale(int part = 0) { return terms[part]; }
    INLINE Floats &offset(int part = 0) { return terms[SCALES + part]; }

    INLINE Floats weights(int column) const {
        int part = column * SCALES / COLUMNS;
        Words code = (codes[column / 4] >> column % 4 * 8) - ZERO;
        Floats scaled = terms[part] * to_floats(Ints(code << 24) >> 24);  // as an int8
        if constexpr (OFFSETS) scaled -= terms[SCALES + part];
        return scaled;
    }

    // ALONG_ROWS is for one group and one token, with codes that Rows::at has not transposed.
    template <bool ALONG_ROWS = false, int GROUPS, int TOKENS>
    static INLINE void accumulate(Floats (&sums)[GROUPS][TOKENS], const CodeBlock *blocks,
                                  const Input *const (&inputs)[TOKENS]) {
        constexpr int STEPS = 8 / SCALES;
        Floats products[GROUPS][TOKENS];
        UNROLLED_FOR (int part = 0; part < SCALES; part++) {
            const Words *codes[GROUPS];
            const int8_t *input_codes[TOKENS];
            Ints dots[GROUPS][TOKENS];
            auto negated_sum = [&](int t) {
                return load_splat(inputs[t]->negated_sums + sum_index(SCALES, part));
            };
            UNROLLED_FOR (int g = 0; g < GROUPS; g++) codes[g] = blocks[g].codes + part * STEPS;
            UNROLLED_FOR (int t = 0; t < TOKENS; t++) {
                input_codes[t] = inputs[t]->codes + 4 * part * STEPS;
                UNROLLED_FOR (int g = 0; g < GROUPS; g++) dots[g][t] = negated_sum(t) * ZERO;
            }
            if constexpr (ALONG_ROWS)
                dots[0][0] =
                    dot_along_rows<LARGEST, 2 / SCALES>(dots[0][0], codes[0], input_codes[0]);
            else dot<LARGEST, STEPS>(dots, codes, input_codes);
            UNROLLED_FOR (int t = 0; t < TOKENS; t++)
                UNROLLED_FOR (int g = 0; g < GROUPS; g++) {
                    Floats &product = products[g][t], scale = blocks[g].terms[part];
                    Floats exact = to_floats(dots[g][t]);
                    product = part ? multiply_add(exact, scale, product) : exact * scale;
                    if constexpr (OFFSETS) {
                        Floats offset = blocks[g].terms[SCALES + part];
                        product = multiply_add(to_floats(negated_sum(t)), offset, product);
                    }
                    if (part == SCALES - 1)
                        sums[g][t] = multiply_add(product, splat(inputs[t]->scale), sums[g][t]);
                }
        }
    }
};

// Codes that span a whole int8. `from_signed` gives them the form that the target multiplies.
using SignedBlock = CodeBlock<SIGNED, SIGNED_BIAS>;
INLINE Words from_signed(Words codes) { return codes ^ (SIGNED_BIAS * 0x01010101u); }

#ifdef HAS_ADD_PAIRS
// weight = scale * code, where a code is an int16.
struct ShortBlock {
    using Input = ShortInputs;
    static constexpr const char *INPUT_QUANTIZER = "quantize_int16";
    static constexpr int COLUMNS = BLOCK_COLUMNS, PANEL_KB = 32;

    Words codes[16];  // two columns in each
    Floats scale;

    template <bool ALONG_ROWS = false, int GROUPS, int TOKENS>
    static INLINE void accumulate(Floats (&sums)[GROUPS][TOKENS], const ShortBlock *blocks,
                                  const Input *const (&inputs)[TOKENS]) {
        constexpr int CHAINS = GROUPS * TOKENS == 1 ? 4 : 1;  // or each step awaits the last
        Ints dots[GROUPS][TOKENS][CHAINS] = {};
        UNROLLED_FOR (int step = 0; step < 16; step++)
            UNROLLED_FOR (int t = 0; t < TOKENS; t++) {
                Words pair = splat(load<uint32_t>(inputs[t]->codes + 2 * step));
                UNROLLED_FOR (int g = 0; g < GROUPS; g++) {
                    Ints &dot = dots[g][t][step % CHAINS];
                    dot = add_pairs(dot, blocks[g].codes[step], pair);
                }
            }
        UNROLLED_FOR (int t = 0; t < TOKENS; t++)
            UNROLLED_FOR (int g = 0; g < GROUPS; g++) {
                Ints exact = {};
                UNROLLED_FOR (Ints dot : dots[g][t]) exact += dot;
                sums[g][t] = multiply_add(to_floats(exact) * blocks[g].scale,
                                          splat(inputs[t]->scale), sums[g][t]);
            }
    }
};
#endif

// Its arithmetic is in float_sums.h.
struct FloatBlock {
    static constexpr const char *INPUT_QUANTIZER = "";
    static constexpr int COLUMNS = 16;
    static constexpr int PANEL_KB = TILE_GROUPS * LANES;  // 256 columns; inputs need room too
    struct Input {
        float values[COLUMNS];
    };

    Floats columns[COLUMNS];

    INLINE Floats weights(int column) const { return columns[column]; }
};

// The compiler may assume nothing about the result.
template <class Value>
INLINE Value opaque(Value value) {
    __asm__ volatile("" : "+r"(value));
    return value;
}

#ifdef HAS_SPARE_REGISTERS
constexpr bool SPARE_REGISTERS = true;
#else
constexpr bool SPARE_REGISTERS = false;
#endif

// The address of each row is one of a few bases plus one of three strides, which an instruction
// adds for free. Shown all that, the compiler would compute the sums ahead and spill them.
struct RowAddresses {
    const uint8_t *bases[LANES / 4];
    size_t strides[4];

    INLINE RowAddresses(const uint8_t *first, size_t stride, size_t triple)
        : strides{0, stride, 2 * stride, triple} {
        UNROLLED_FOR (int i = 0; i < LANES / 4; i++) {
            const uint8_t *base = first + 4 * strides[i];
            bases[i] = SPARE_REGISTERS ? base : opaque(base);
        }
    }
    INLINE const uint8_t *operator[](int row) const { return bases[row / 4] + strides[row % 4]; }
};

// One stored block of each of LANES rows, as an unpacker reads it.
struct Rows {
    const uint8_t *first;
    size_t stride, triple_stride;
    const uint16_t *grid;

    // COUNT words from byte `offset`. All must lie inside the block, even those left unused.
    // Along rows, each four vectors are not transposed: they are sixteen bytes of each row in turn.
    template <int COUNT = 4>
    INLINE Columns<COUNT> at(int offset, bool along_rows = false) const {
        Columns<COUNT> columns;
        constexpr int PAIRED = LANES > 8 ? COUNT / 8 * 8 : 0;
        UNROLLED_FOR (int word = 0; word < COUNT; word += 4) {
            Words *four = columns.words + word;
            if (word >= PAIRED || word % 8 == 0) {
                RowAddresses rows(first + offset + 4 * word, stride, triple_stride);
                UNROLLED_FOR (int row = 0; row < 4; row++) {
                    auto quarter = [&](int i) { return rows[row + 4 * i]; };
                    if constexpr (LANES == 4) four[row] = load<Words>(quarter(0));
                    else if (word >= PAIRED) four[row] = load_quarters(quarter);
                    else if constexpr (PAIRED > 0)
                        load_quarter_pairs(quarter, four[row], four[4 + row]);
                }
            }
            if (!along_rows) transpose(four);
        }
        return columns;
    }

    // One half-precision number of each row. The scalar units gather it: the vector ones are busy.
    INLINE Floats half(int offset) const {
        RowAddresses rows(first + offset, stride, triple_stride);
        Vector<uint64_t, LANES / 4> fours = {};
        UNROLLED_FOR (int four = 0; four < LANES / 4; four++) {
            uint64_t halves = load<uint16_t>(rows[4 * four + 3]);
            UNROLLED_FOR (int row = 2; row >= 0; row--) {
                const uint8_t *next = rows[4 * four + row];
                if constexpr (SPARE_REGISTERS) halves = halves << 16 | load<uint16_t>(next);
                else {
                    halves = opaque(halves << 16);  // so that one load fills its low bits
                    memcpy(&halves, next, sizeof(uint16_t));
                }
            }
            fours[four] = halves;
        }
        return load_halves((const uint16_t *)&fours);
    }
};

// An unpacker derives from this and defines `unpack(rows, emit)`, which emits its Blocks in order.
template <int STORED_VALUES, int STORED_BYTES, class Unpacked>
struct Format {
    using Block = Unpacked;
    static constexpr int VALUES = STORED_VALUES, BYTES = STORED_BYTES;
    static constexpr bool OUTRUNS_MEMORY = false;  // it takes almost no unpacking
    // It treats all bytes of codes alike, so it can read them along rows if it is asked to.
    static constexpr bool BYTEWISE = false;
};

// A layout says how a panel holds blocks. This one holds them as they are.
template <class Block>
struct PlainLayout {
    using Type = Block;
    static constexpr bool PREFERS_ALONG_ROWS = false;
    template <bool ALONG_ROWS>
    static INLINE void put(Block &to, const Block &block) {
        to = block;
    }
};

// The layout that the target's tile reads.
template <class Block>
struct TileOf {
    using Layout = PlainLayout<Block>;
};

// As many whole stored blocks as a panel holds.
template <class Format, class Block = typename Format::Block>
constexpr int PANEL_COLUMNS = Block::PANEL_KB * 1024 / (TILE_GROUPS * sizeof(Block)) *
                              Block::COLUMNS / Format::VALUES * Format::VALUES;
