// Keeping memory busy while the vector units work.
#pragma once

#include "blocks.h"

constexpr int CACHE_LINE = 64;

INLINE void prefetch(const uint8_t *from, int bytes) {
    UNROLL for (int offset = 0; offset < bytes; offset += CACHE_LINE)
        __builtin_prefetch(from + offset);
}

// Prefetches the next rows while these are read: each line once, in address order, because the
// CPU's own prefetcher reaches full speed only on a single stream.
struct Lookahead {
    static constexpr int HEAD_START = 2048;

    uintptr_t next, due;
    size_t rate;  // bytes for each unit of work

    INLINE Lookahead(const uint8_t *from, size_t rate)
        : next(uintptr_t(from) + HEAD_START), due(next), rate(rate) {}

    INLINE void advance(int work) {
        for (due += work * rate; next < due; next += CACHE_LINE) __builtin_prefetch((void *)next);
    }

    // Wide weights unpack so fast that their prefetches would outrun memory and be dropped,
    // which cost Q8_0 a fifth of its speed on Zen 5. A chain of idle operations spaces them.
    template <class Format>
    INLINE void advance_unpacking(int work) {
        constexpr int SPACING = Format::BYTES >= Format::VALUES && LANES > 8 ? 5 : 0;
        uintptr_t nothing = SPACING ? opaque(uintptr_t(0)) : 0;
        for (due += work * rate; next < due; next += CACHE_LINE) {
            UNROLL for (int cycle = 0; cycle < SPACING; cycle++) next = opaque(next ^ nothing);
            __builtin_prefetch((void *)next);
        }
    }
};
