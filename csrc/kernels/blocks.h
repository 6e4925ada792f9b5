// What an unpacker yields: some columns of LANES rows, with one row in each lane.
//
// `accumulate` is the whole arithmetic of a matmul. A tile of any size runs these operations in
// this order for each row and token, which is why batching cannot change a result.
#pragma once

// weight = scale * (code - ZERO) - offset, with SCALES scales (and offsets) for 32 columns.
template <int LARGEST, int ZERO, int SCALES = 1, bool OFFSETS = false>
struct CodeBlock {
    using Input = QuantizedBlock;
    static constexpr int COLUMNS = BLOCK_COLUMNS;
    static constexpr bool QUANTIZED = true;

    Words codes[8];  // four columns in each
    Floats terms[OFFSETS ? 2 * SCALES : SCALES];

    INLINE Floats &scale(int part = 0) { return terms[part]; }
    INLINE Floats &offset(int part = 0) { return terms[SCALES + part]; }

    INLINE float first_row(int column) const {
        int part = column * SCALES / COLUMNS;
        uint8_t code = codes[column / 4][0] >> column % 4 * 8;
        float weight = terms[part][0] * int8_t(code - ZERO);
        if constexpr (OFFSETS) weight -= terms[SCALES + part][0];
        return weight;
    }

    template <int GROUPS, int TOKENS>
    static INLINE void accumulate(Floats (&sums)[GROUPS][TOKENS], const CodeBlock *blocks,
                                  const Input *const (&inputs)[TOKENS]) {
        constexpr int STEPS = 8 / SCALES;
        Floats products[GROUPS][TOKENS];
        UNROLLED_FOR (int part = 0; part < SCALES; part++) {
            const Words *codes[GROUPS];
            const int8_t *input_codes[TOKENS];
            Ints dots[GROUPS][TOKENS];
            auto negated_sum = [&](int t) {
                return splat(inputs[t]->negated_sums[SCALES == 1 ? 2 : part]);
            };
            UNROLLED_FOR (int g = 0; g < GROUPS; g++) codes[g] = blocks[g].codes + part * STEPS;
            UNROLLED_FOR (int t = 0; t < TOKENS; t++) {
                input_codes[t] = inputs[t]->codes + 4 * part * STEPS;
                UNROLLED_FOR (int g = 0; g < GROUPS; g++) dots[g][t] = negated_sum(t) * ZERO;
            }
            dot<LARGEST, STEPS>(dots, codes, input_codes);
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

struct FloatBlock {
    struct Input {
        float values[FLOAT_COLUMNS];
    };
    static constexpr int COLUMNS = FLOAT_COLUMNS;
    static constexpr bool QUANTIZED = false;

    Floats columns[COLUMNS];

    INLINE float first_row(int column) const { return columns[column][0]; }

    // Each block is summed apart, so that one token is not one long chain of dependent additions.
    template <int GROUPS, int TOKENS>
    static INLINE void accumulate(Floats (&sums)[GROUPS][TOKENS], const FloatBlock *blocks,
                                  const Input *const (&inputs)[TOKENS]) {
        Floats products[GROUPS][TOKENS];
        UNROLLED_FOR (int column = 0; column < COLUMNS; column++)
            UNROLLED_FOR (int t = 0; t < TOKENS; t++)
                UNROLLED_FOR (int g = 0; g < GROUPS; g++) {
                    Floats weights = blocks[g].columns[column], &product = products[g][t];
                    Floats input = splat(inputs[t]->values[column]);
                    product = column ? multiply_add(weights, input, product) : weights * input;
                    if (column == COLUMNS - 1) sums[g][t] += product;
                }
    }
};

// The compiler may assume nothing about the result.
template <class Value>
INLINE Value opaque(Value value) {
    __asm__ volatile("" : "+r"(value));
    return value;
}

// The address of each row is one of a few bases plus one of three strides, which an instruction
// adds for free. Shown all that, the compiler would compute the sums ahead and spill them.
struct RowAddresses {
    const uint8_t *bases[LANES / 4];
    size_t strides[4];

    INLINE RowAddresses(const uint8_t *first, size_t stride, size_t triple)
        : strides{0, stride, 2 * stride, triple} {
        UNROLLED_FOR (int i = 0; i < LANES / 4; i++) bases[i] = opaque(first + 4 * strides[i]);
    }
    INLINE const uint8_t *operator[](int row) const { return bases[row / 4] + strides[row % 4]; }
};

// One stored block of each of LANES rows, as an unpacker reads it.
struct Rows {
    const uint8_t *first;
    size_t stride, triple_stride;
    const uint32_t *grid;

    // COUNT words from byte `offset`. All must lie inside the block, even those left unused.
    template <int COUNT = 4>
    INLINE Columns<COUNT> at(int offset) const {
        Columns<COUNT> columns;
        UNROLLED_FOR (int word = 0; word < COUNT; word += 4) {
            RowAddresses rows(first + offset + 4 * word, stride, triple_stride);
            Columns<4> four = transpose([&](int row) __attribute__((always_inline)) {
                auto quarter = [&](int i) { return rows[row + 4 * i]; };
                if constexpr (LANES == 4) return load<Words>(quarter(0));
                else return load_quarters(quarter);
            });
            UNROLLED_FOR (int i = 0; i < 4; i++) columns.words[word + i] = four[i];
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
                halves = opaque(halves << 16);  // so that the next is one load into its low bits
                memcpy(&halves, rows[4 * four + row], sizeof(uint16_t));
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
    static constexpr bool WIDE = BYTES >= VALUES;  // so it unpacks faster than memory delivers
};
