// x86 before VNNI: unsigned bytes times signed bytes, summed in pairs to int16, which saturates.
// The target supplies multiply_pairs, widen_pairs and with_sign_of.
#pragma once

constexpr int SIGNED_BIAS = 0;

template <int LARGEST>
struct Accumulator {
    static constexpr int CAPACITY = PRODUCTS_IN_INT16<LARGEST> / 2;
    Ints wide;
    Shorts narrow = {};

    INLINE void add(Words codes, const int8_t *input, int step) {
        Words inputs = splat(load<uint32_t>(input + 4 * step));
        // Biased to unsigned, full bytes would saturate; so their signs move to the inputs.
        narrow += LARGEST == SIGNED
                      ? multiply_pairs(with_sign_of(codes, codes), with_sign_of(inputs, codes))
                      : multiply_pairs(codes, inputs);
        keep_in_register(narrow);
    }
    INLINE Ints total() const {
        Ints sum = wide + widen_pairs(narrow);
        keep_in_register(sum);
        return sum;
    }

    // Left alone, the compiler regroups the additions into trees, which spill.
    template <class Value>
    static INLINE void keep_in_register(Value &value) {
        __asm__("" : "+x"(value));
    }
};

#include "dot.h"
