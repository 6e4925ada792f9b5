// Keeping memory busy while the vector units work.
#pragma once

#include "blocks.h"

constexpr int CACHE_LINE = 64;

// With 512-bit vectors a loop can outrun memory, and then its prefetches are dropped, which cost
// Q8_0 a fifth of its speed on Zen 5. SPACED makes each wait a few cycles for the one before.
template <bool SPACED>
INLINE void prefetch_line(uintptr_t &address, int step = CACHE_LINE) {
    if constexpr (SPACED && LANES > 8) {
        uintptr_t nothing = opaque(uintptr_t(0));
        UNROLLED_FOR (int cycle = 0; cycle < 5; cycle++) address = opaque(address ^ nothing);
    }
    __builtin_prefetch((void *)address);
    address += step;
}

// Prefetches the next rows while these are read: each line once, in address order, because the
// CPU's own prefetcher reaches full speed only on a single stream.
struct Lookahead {
    static constexpr int HEAD_START = 2048;

    uintptr_t next, due;
    size_t rate;  // bytes for each unit of work

    INLINE Lookahead(const uint8_t *from, size_t rate)
        : next(uintptr_t(from) + HEAD_START), due(next), rate(rate) {}

    template <bool SPACED = false>
    INLINE void advance(int work) {
        for (due += work * rate; next < due;) prefetch_line<SPACED>(next);
    }
};
