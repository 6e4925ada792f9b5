// The integer tile of targets that multiply signed bytes by signed bytes. Their multiplies are so
// quick that all else counts, so the panel holds whatever can be worked out once for all tokens.
//
// A patch is a vector of sums: of one token by four rows, or of two tokens by two rows. A set is
// the PATCH_TOKENS tokens that share patches. Results equal CodeBlock::accumulate's, bit for bit.
#pragma once

#include "prefetch.h"

static_assert(LANES == 4 && TILE_TOKENS <= LANES);
constexpr int PATCH_STEPS = 8 / PATCH_TOKENS;  // the multiplies that take a patch through a block

// Turns a set's vectors of four rows into its patches, or back.
INLINE void exchange_halves(Floats (&set)[PATCH_TOKENS]) {
    if constexpr (PATCH_TOKENS == 2) {
        Words first = (Words)set[0];
        Words last = (Words)set[PATCH_TOKENS - 1];
        set[0] = (Floats)interleave<2, 0>(first, last);
        set[PATCH_TOKENS - 1] = (Floats)interleave<2, 1>(first, last);
    }
}

// A CodeBlock, as patches take it.
template <int SCALES, bool OFFSETS>
struct PatchBlock {
    using Input = QuantizedBlock;
    static constexpr int TERMS = OFFSETS ? 2 * SCALES : SCALES;

    // Integer sums start at the bits of ROUNDER, so as floats they read ROUNDER + sum and need no
    // conversion. `excess` is -ROUNDER times the first scale. That product is exact because no
    // scale has over 22 significant bits; only a scale over 1e31 overflows it, and gives NaN.
    struct PatchRows {
        Words codes[PATCH_STEPS];  // less their zero
        Floats terms[TERMS];
        Floats excess;
    } patches[PATCH_TOKENS];
};

template <int LARGEST, int ZERO, int SCALES, bool OFFSETS>
struct PatchLayout {
    using Type = PatchBlock<SCALES, OFFSETS>;
    static constexpr bool PREFERS_ALONG_ROWS = PATCH_TOKENS == 2;

    template <bool ALONG_ROWS>
    static INLINE void put(Type &to, const CodeBlock<LARGEST, ZERO, SCALES, OFFSETS> &block) {
        UNROLLED_FOR (int patch = 0; patch < PATCH_TOKENS; patch++) {
            auto &rows = to.patches[patch];
            UNROLLED_FOR (int step = 0; step < PATCH_STEPS; step++) {
                Bytes codes = (Bytes)codes_of_step<ALONG_ROWS>(block.codes, patch, step);
                rows.codes[step] = (Words)(codes - uint8_t(ZERO));
            }
            UNROLLED_FOR (int i = 0; i < Type::TERMS; i++) {
                Floats copies[PATCH_TOKENS];
                UNROLLED_FOR (Floats &copy : copies) copy = block.terms[i];
                exchange_halves(copies);
                rows.terms[i] = copies[patch];
            }
            rows.excess = rows.terms[0] * -ROUNDER;
        }
    }

    // Four columns of four rows, or eight columns of two.
    template <bool ALONG_ROWS>
    static INLINE Words codes_of_step(const Words *codes, int patch, int step) {
        if (PATCH_TOKENS == 1) return codes[step];
        const Words *two = codes + (ALONG_ROWS ? step / 2 * 4 + 2 * patch : 2 * step);
        if (ALONG_ROWS)
            return step % 2 ? interleave<2, 1>(two[0], two[1]) : interleave<2, 0>(two[0], two[1]);
        return patch ? interleave<1, 1>(two[0], two[1]) : interleave<1, 0>(two[0], two[1]);
    }
};

template <int LARGEST, int ZERO, int SCALES, bool OFFSETS>
struct TileOf<CodeBlock<LARGEST, ZERO, SCALES, OFFSETS>> {
    using Layout = PatchLayout<LARGEST, ZERO, SCALES, OFFSETS>;
};

// One block of a tile's tokens. The last token fills the places of any that are missing.
template <int TOKENS>
struct PatchInputs {
    static constexpr int SETS = (TOKENS + PATCH_TOKENS - 1) / PATCH_TOKENS;

    Words codes[SETS][2 * PATCH_TOKENS];
    Floats scales, negated_sums[3];  // with a token in each lane

    static INLINE int token(int set, int member) {
        return smaller(set * PATCH_TOKENS + member, TOKENS - 1);
    }

    INLINE PatchInputs(const QuantizedBlock *const (&inputs)[TOKENS], int index) {
        Words tails[LANES];  // the scale and the three sums
        UNROLLED_FOR (int t = 0; t < LANES; t++)
            tails[t] = load<Words>(&inputs[token(0, t)][index].scale);
        transpose(tails);
        scales = (Floats)tails[0];
        UNROLLED_FOR (int i = 0; i < 3; i++) negated_sums[i] = to_floats((Ints)tails[1 + i]);

        UNROLLED_FOR (int set = 0; set < SETS; set++)
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                Floats sixteens[PATCH_TOKENS];
                UNROLLED_FOR (int i = 0; i < PATCH_TOKENS; i++)
                    sixteens[i] = load<Floats>(inputs[token(set, i)][index].codes + 16 * half);
                exchange_halves(sixteens);
                UNROLLED_FOR (int i = 0; i < PATCH_TOKENS; i++)
                    codes[set][half * PATCH_TOKENS + i] = (Words)sixteens[i];
            }
    }
};

template <int SCALES, bool OFFSETS, int TOKENS, int SETS>
INLINE void accumulate_patches(Floats (&sums)[SETS][PATCH_TOKENS], int patch,
                               const PatchBlock<SCALES, OFFSETS> &block,
                               const PatchInputs<TOKENS> &inputs) {
    constexpr int STEPS = PATCH_STEPS / SCALES;
    static const Floats START = {ROUNDER, ROUNDER, ROUNDER, ROUNDER};
    const auto &rows = block.patches[patch];
    Floats products[SETS];
    UNROLLED_FOR (int part = 0; part < SCALES; part++) {
        Ints dots[SETS];
        UNROLLED_FOR (Ints &dot : dots) dot = (Ints)reload(START);
        UNROLLED_FOR (int step = part * STEPS; step < (part + 1) * STEPS; step++)
            UNROLLED_FOR (int set = 0; set < SETS; set++)
                add_patch(dots[set], rows.codes[step], inputs.codes[set], step);
        UNROLLED_FOR (int set = 0; set < SETS; set++) {
            Floats &product = products[set];
            Floats raised = (Floats)dots[set];
            if (part == 0) product = multiply_add(raised, rows.terms[0], reload(rows.excess));
            else product = multiply_add(raised - ROUNDER, rows.terms[part], product);
            if constexpr (OFFSETS) {
                Floats negated_sums = inputs.negated_sums[sum_index(SCALES, part)];
                multiply_add_set(product, rows.terms[SCALES + part], negated_sums, set);
            }
            if (part == SCALES - 1) multiply_add_set(sums[set][patch], product, inputs.scales, set);
        }
    }
}

template <int TOKENS, int SCALES, bool OFFSETS>
INLINE void multiply_tile(const PatchBlock<SCALES, OFFSETS> *panel, int blocks,
                          const QuantizedBlock *const (&inputs)[TOKENS], StripSums *sums,
                          Lookahead &ahead) {
    using Inputs = PatchInputs<TOKENS>;
    Floats tile[TILE_GROUPS][Inputs::SETS][PATCH_TOKENS];
    UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++)
        UNROLLED_FOR (int set = 0; set < Inputs::SETS; set++) {
            UNROLLED_FOR (int i = 0; i < PATCH_TOKENS; i++)
                tile[g][set][i] = sums[Inputs::token(set, i)][g];
            exchange_halves(tile[g][set]);
        }
    for (int index = 0; index < blocks; index++, panel += TILE_GROUPS) {
        ahead.advance(TILE_GROUPS * TOKENS);
        Inputs current(inputs, index);
        UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++)
            UNROLLED_FOR (int patch = 0; patch < PATCH_TOKENS; patch++)
                accumulate_patches(tile[g], patch, panel[g], current);
    }
    UNROLLED_FOR (int g = 0; g < TILE_GROUPS; g++)
        UNROLLED_FOR (int set = 0; set < Inputs::SETS; set++) {
            exchange_halves(tile[g][set]);
            UNROLLED_FOR (int i = 0; i < PATCH_TOKENS; i++)
                sums[Inputs::token(set, i)][g] = tile[g][set][i];
        }
}
