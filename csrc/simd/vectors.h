// The vector types, and all that the compiler's own operators can say about them.
//
// A target's header sets LANES, includes this file, and adds:
//   TILE_GROUPS, TILE_TOKENS   a matmul tile: groups of LANES rows, by tokens
//   TILE_QUERIES, TILE_VECTORS an attention tile
//   multiply_add, from_halves, load_halves, store_halves, load_shorts, load_bytes, store_bytes
//   pick_bytes                 within each 16 bytes
//   load_quarters              if LANES > 4: sixteen bytes from each of several addresses
//   load_quarter_pairs         if LANES > 8: those, and the next sixteen
//   SIGNED_BIAS and dot        see dot.h
// It may add these, with the macro that announces them:
//   add_pairs, low_halves      HAS_ADD_PAIRS: int16 products, for BF16
//   look_up                    LARGEST_LOOK_UP: for the IQ codebooks
//   insert_nibbles             HAS_INSERT_NIBBLES: see formats/bits.h
//   dot_along_rows, load_splat HAS_DOT_ALONG_ROWS: one token's `dot`, of codes not transposed
//   add_patch, reload and      PATCH_TOKENS: the tile of kernels/patches.h
//   multiply_add_set
// HAS_SPARE_REGISTERS says that every row's address can have a scalar register of its own.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define UNROLLED_FOR(...) _Pragma("GCC unroll 32") for (__VA_ARGS__)

template <class Element, int COUNT>
struct VectorOf {
    typedef Element Type __attribute__((vector_size(sizeof(Element) * COUNT)));
};
template <class Element, int COUNT = LANES>
using Vector = typename VectorOf<Element, COUNT>::Type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Shorts = Vector<int16_t, 2 * LANES>;
using Bytes = Vector<uint8_t, 4 * LANES>;

// Some words from each of LANES rows: word i of row r is lane r of [i].
template <int COUNT>
struct Columns {
    Words words[COUNT];
    INLINE Words operator[](int index) const { return words[index]; }
};

template <class Value>
INLINE Value load(const void *from) {
    Value value;
    memcpy(&value, from, sizeof value);
    return value;
}

template <class Value>
INLINE void store(void *to, Value value) {
    memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value - Ints{}; }
INLINE Words splat(uint32_t value) { return value - Words{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats to_floats(Words small_values) { return to_floats((Ints)small_values); }

template <class Value>
INLINE Value larger(Value a, Value b) {
    return a > b ? a : b;
}

template <class Value>
INLINE Value smaller(Value a, Value b) {
    return a < b ? a : b;
}

INLINE Ints lane_numbers() {
    Ints numbers = {};
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// Combines the lanes pairwise, in a fixed order.
template <class Element, int COUNT = LANES, class Combine>
INLINE Element reduce(Vector<Element, COUNT> values, Combine combine) {
    if constexpr (COUNT == 4) {
        values = combine(values, Vector<Element, 4>{values[2], values[3], values[0], values[1]});
        return combine(values, Vector<Element, 4>{values[1], values[0], values[3], values[2]})[0];
    } else {
        Vector<Element, COUNT / 2> halves[2];
        memcpy(halves, &values, sizeof values);
        return reduce<Element, COUNT / 2>(combine(halves[0], halves[1]), combine);
    }
}

template <class Element>
INLINE Element sum_of(Vector<Element> values) {
    return reduce<Element>(values, [](auto a, auto b) { return a + b; });
}

template <class Element>
INLINE Element largest_of(Vector<Element> values) {
    return reduce<Element>(values, [](auto a, auto b) { return larger(a, b); });
}

template <int WORDS>
auto unsigned_of() {
    if constexpr (WORDS == 1) return uint32_t();
    else return uint64_t();
}

// Within each 16 bytes: the first or second HALF of `a` and of `b`, RUN words at a time in turn.
template <int RUN, int HALF, int... LANE>
INLINE Words interleave(Words a, Words b) {
    constexpr int COUNT = LANES / RUN, PER_16 = 4 / RUN;
    if constexpr (sizeof...(LANE) < COUNT) {
        constexpr int lane = sizeof...(LANE), place = lane % PER_16;
        constexpr int from = lane - place + HALF * PER_16 / 2 + place / 2 + place % 2 * COUNT;
        return interleave<RUN, HALF, LANE..., from>(a, b);
    } else {
        using Runs = Vector<decltype(unsigned_of<RUN>()), COUNT>;
#ifdef __clang__
        return (Words)__builtin_shufflevector((Runs)a, (Runs)b, LANE...);
#else
        return (Words)__builtin_shuffle((Runs)a, (Runs)b, Runs{LANE...});
#endif
    }
}

// Before, `four[i]` holds sixteen bytes of each of rows i, i + 4 and so on; after, word i of all.
INLINE void transpose(Words *four) {
    Words a = four[0], b = four[1], c = four[2], d = four[3];
    Words ab_low = interleave<1, 0>(a, b), ab_high = interleave<1, 1>(a, b);
    Words cd_low = interleave<1, 0>(c, d), cd_high = interleave<1, 1>(c, d);
    four[0] = interleave<2, 0>(ab_low, cd_low), four[1] = interleave<2, 1>(ab_low, cd_low);
    four[2] = interleave<2, 0>(ab_high, cd_high), four[3] = interleave<2, 1>(ab_high, cd_high);
}

// Codes that are not known to be small and unsigned. See SIGNED_BIAS in dot.h.
constexpr int SIGNED = 255;

// How many products of a code and an activation an int16 can always sum.
template <int LARGEST>
constexpr int PRODUCTS_IN_INT16 = 32767 / (127 * (LARGEST == SIGNED ? 128 : LARGEST));
