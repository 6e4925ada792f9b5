// The bit fields that unpackers share. A Words holds four bytes of each row.
#pragma once

#include "../kernels/blocks.h"

#define UNPACK                             \
    template <bool ALONG_ROWS, class Emit> \
    static INLINE void unpack(const Rows &rows, Emit emit)

constexpr uint32_t each_byte(uint32_t value) { return value * 0x01010101u; }

// `count` bits from bit `from` of the whole word.
INLINE Words field(Words words, int from, int count) {
    return from + count == 32 ? words >> from : words >> from & ((1u << count) - 1);
}

// The same, counting bits through several words. The field must not straddle two.
template <int COUNT>
INLINE Words field(const Columns<COUNT> &columns, int from, int count) {
    return field(columns[from / 32], from % 32, count);
}

// In each byte, `count` bits from bit `from`, moved to bit `to`.
INLINE Words byte_fields(Words words, int from, int count, int to = 0) {
    if (to == 0 && from + count == 8) return (Words)((Bytes)words >> from);  // one step on ARM
    Words moved = from >= to ? words >> (from - to) : words << (to - from);
    return moved & each_byte(((1u << count) - 1) << to);
}

// In each byte, the low or high nibble of `nibbles`, under `count` bits from bit `from` of `high`.
INLINE Words extend_nibbles(Words nibbles, int side, Words high, int from, int count) {
#ifdef HAS_INSERT_NIBBLES
    return insert_nibbles(byte_fields(high, from, count, 4), nibbles, side);
#else
    return byte_fields(nibbles, 4 * side, 4) | byte_fields(high, from, count, 4);
#endif
}

INLINE Floats signed_byte(Words words, int index) {
    return to_floats((Ints)(words << (24 - 8 * index)) >> 24);
}

INLINE Floats high_half(Words words) { return from_halves(words >> 16); }

// Byte i is `flag`, which is at most 16, if bit 4 * nibble + i of `bits` is set; else zero.
INLINE Words flags(Words bits, int nibble, uint8_t flag) {
    Words own_byte = (Words)(lane_numbers() % 4 * each_byte(4)) + each_byte(nibble / 2);
    Words copies = pick_bytes(bits, own_byte) << (nibble % 2 ? 0 : 4);
    return (Words)smaller((Bytes)(copies & 0x80402010), Bytes{} + flag);
}

// Sixteen bytes, repeated for pick_bytes.
INLINE Words byte_table(const void *entries) {
    Words table = {};
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
        table[lane] = load<uint32_t>((const uint8_t *)entries + lane % 4 * 4);
    return table;
}

// Sixteen bytes hold 32 codes: the first half in their low nibbles, the second in their high.
INLINE void split_nibbles(Words (&codes)[8], const Columns<4> &packed) {
    UNROLLED_FOR (int i = 0; i < 8; i++) codes[i] = byte_fields(packed[i % 4], i / 4 * 4, 4);
}
