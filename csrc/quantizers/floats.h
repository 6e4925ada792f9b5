// Floats for the baseline CPU: 16-bit encodings and vectors of four.
#pragma once

#include <stdint.h>
#include <string.h>

namespace quantizers {

// Files promise no alignment, so everything is read and written through memcpy.
template <class T>
inline T load(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

inline uint32_t bits_of(float value) { return load<uint32_t>(&value); }
inline float float_of(uint32_t bits) { return load<float>(&bits); }

template <class T>
inline T lesser(T a, T b) { return a < b ? a : b; }
template <class T>
inline T greater(T a, T b) { return a > b ? a : b; }

// The conversions have no branches, so that loops over them vectorize, and make no subnormal
// float, so that the thread's denormal mode cannot change them. Narrowing rounds to even and
// expects a value that fits.
struct Half {
    static constexpr float largest = 65504.0f;
    static constexpr uint32_t rebias = (127 - 15) << 23;
    uint16_t bits;

    static Half of(float value) {
        const uint32_t magnitude = bits_of(value) & 0x7fffffff;
        const uint32_t normal = (magnitude - rebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
        // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
        const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
        const uint32_t is_small = -uint32_t(float_of(magnitude) < 0x1p-14f);
        const uint32_t sign = bits_of(value) >> 16 & 0x8000;
        return {uint16_t(sign | (subnormal & is_small) | (normal & ~is_small))};
    }

    float value() const {
        const int32_t magnitude = (bits & 0x7fff) << 13;
        const float as_normal = float_of(magnitude + rebias);
        const float finite = lesser(as_normal, 2 * as_normal - 0x1p-14f);
        const uint32_t infinite = -uint32_t(magnitude >= 0x7c00 << 13) & 0x7f800000;
        return float_of(bits_of(finite) | infinite | uint32_t(bits & 0x8000) << 16);
    }
};

struct BrainFloat {
    static constexpr float largest = 0x1.fep127f;
    uint16_t bits;

    static BrainFloat of(float value) {
        return {uint16_t((bits_of(value) + 0x7fff + (bits_of(value) >> 16 & 1)) >> 16)};
    }
    float value() const { return float_of(uint32_t(bits) << 16); }
};

struct Single {
    static constexpr float largest = 0x1.fffffep127f;
    float number;

    static Single of(float value) { return {value}; }
    float value() const { return number; }
};

constexpr int LANES = 4;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

inline Floats splat(float value) { return Floats{value, value, value, value}; }
inline Ints truncated(Floats v) { return __builtin_convertvector(v, Ints); }
inline Floats magnitude(Floats v) { return Floats(Ints(v) & 0x7fffffff); }
inline float sum(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
inline float least(Floats v) { return lesser(lesser(v[0], v[2]), lesser(v[1], v[3])); }
inline float most(Floats v) { return greater(greater(v[0], v[2]), greater(v[1], v[3])); }

}  // namespace quantizers
