// What the ARM64 targets share.
#pragma once

constexpr int LANES = 4;
#include "vectors.h"

// 24 sums, four vectors and a factor fit in the 32 registers.
constexpr int TILE_QUERIES = 6, TILE_VECTORS = 4;
constexpr int SIGNED_BIAS = 0;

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
