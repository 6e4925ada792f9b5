// What the ARM64 targets share.
#pragma once

constexpr int LANES = 4;
#include "vectors.h"

// 24 sums, four vectors and a factor fit in the 32 registers.
constexpr int TILE_QUERIES = 6, TILE_VECTORS = 4;
constexpr int SIGNED_BIAS = 0;

#define HAS_DOT_ALONG_ROWS
#define HAS_SPARE_REGISTERS

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

INLINE Floats from_halves(Words words) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(words)));
}

INLINE Words load_shorts(const uint16_t *from) { return (Words)vmovl_u16(vld1_u16(from)); }

INLINE Floats load_halves(const uint16_t *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE void store_halves(uint16_t *to, Floats values) { store(to, vcvt_f16_f32(values)); }

INLINE Ints load_bytes(const int8_t *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(from))))));
}

INLINE void store_bytes(int8_t *to, Ints values) {
    int16x4_t shorts = vmovn_s32(values);
    store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE Words pick_bytes(Words from, Words indices) {
    return (Words)vqtbl1q_u8((uint8x16_t)from, (uint8x16_t)indices);
}

// A copy from memory. One from a register would take a turn on the vector units.
template <class Value>
INLINE Value reload(const Value &value) {
    return *(const volatile Value *)&value;
}

// Lane i is the sum of all the lanes of rows[i].
INLINE Ints sum_each(const Ints (&rows)[4]) {
    return vpaddq_s32(vpaddq_s32(rows[0], rows[1]), vpaddq_s32(rows[2], rows[3]));
}

// The barrier keeps GCC from doing what follows in scalar registers, and then moving the result.
INLINE Ints load_splat(const int32_t *from) {
    Ints copies = vld1q_dup_s32(from);
    __asm__("" : "+w"(copies));
    return copies;
}

#define HAS_INSERT_NIBBLES
// In each byte, the high nibble of `high` over the low or high nibble of `nibbles`.
INLINE Words insert_nibbles(Words high, Words nibbles, int side) {
    if (side) return (Words)vsriq_n_u8((uint8x16_t)high, (uint8x16_t)nibbles, 4);
    return vbslq_u32(splat(0x0f0f0f0fu), nibbles, high);
}
