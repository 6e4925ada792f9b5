// Half-precision and byte conversions for targets that have no instructions for them.
// No intermediate is a denormal float, since those are flushed to zero.
#pragma once

INLINE Floats from_halves(Words words) {
    Words magnitude = (words & 0x7fff) << 13, sign = (words & 0x8000) << 16;
    Words rebiased = magnitude + (112u << 23);
    Words tiny = (Words)((Floats)(rebiased + (1u << 23)) - 0x1p-14f);
    Words value = (Ints)magnitude < (1 << 23) ? tiny : rebiased;
    return (Floats)(sign | ((Ints)magnitude >= (31 << 23) ? value | 0x7f800000 : value));
}

INLINE Floats load_halves(const uint16_t *from) { return from_halves(load_shorts(from)); }

INLINE void store_halves(uint16_t *to, Floats values) {
    Ints magnitude = (Ints)values & 0x7fffffff;
    Ints rounded = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    Ints tiny = (Ints)((Floats)magnitude + 0.5f) - (126 << 23);  // the addition rounds it
    Ints half = magnitude < (113 << 23) ? tiny : smaller(rounded, splat(0x7c00));
    half = magnitude > 0x7f800000 ? splat(0x7e00) : half;
    store(to, __builtin_convertvector(half | ((Ints)values >> 16 & 0x8000), Vector<uint16_t>));
}

INLINE Ints load_bytes(const int8_t *from) {
    return __builtin_convertvector(load<Vector<int8_t>>(from), Ints);
}

INLINE void store_bytes(int8_t *to, Ints values) {
    store(to, __builtin_convertvector(values, Vector<int8_t>));
}
