// Keeping memory busy while the vector units work.
#pragma once

#include "blocks.h"

constexpr int CACHE_LINE = 64, PAGE_BYTES = 4096;

// With 512-bit vectors a loop can outrun memory, and then its prefetches are dropped, which cost
// Q8_0 a fifth of its speed on Zen 5. So each may wait some cycles for the one before: a few to
// match one core's memory, more to match a link that cores share.
constexpr bool PAUSES = LANES > 8;
constexpr int SHORT_PAUSE = 5;
constexpr int LONG_PAUSE = 9;

template <int PAUSE>
INLINE void prefetch_line(uintptr_t &address, int step = CACHE_LINE) {
    if constexpr (PAUSES && PAUSE) {
        uintptr_t one = opaque(uintptr_t(1));  // a multiplication takes three cycles
        UNROLLED_FOR (int i = 0; i < PAUSE / 3; i++) address = opaque(address * one);
        UNROLLED_FOR (int i = 0; i < PAUSE % 3; i++) address = opaque(address ^ one);
    }
    __builtin_prefetch((void *)address);
    address += step;
}

// One line of it: its address is then translated before the stream stalls on it.
INLINE void prefetch_later_page(uintptr_t address) {
    __builtin_prefetch((void *)((address / PAGE_BYTES + 4) * PAGE_BYTES + PAGE_BYTES / 2), 0, 1);
}

// Prefetches the next rows while these are read: each line once, in address order, because the
// CPU's own prefetcher reaches full speed only on a single stream.
struct Lookahead {
    uintptr_t next, due;
    size_t rate;  // bytes for each unit of work

    INLINE Lookahead(const uint8_t *from, size_t rate)
        : next(uintptr_t(from) + PAGE_BYTES), due(next), rate(rate) {}

    template <int PAUSE = 0>
    INLINE void advance(int work) {
        prefetch_later_page(next);
        for (due += work * rate; next < due;) prefetch_line<PAUSE>(next);
    }

    // A narrow core does better to ask for some lines twice than to count them.
    template <int BYTES>
    INLINE void advance_blindly() {
        prefetch_later_page(next);
        UNROLLED_FOR (int ahead = 0; ahead < BYTES; ahead += CACHE_LINE)
            __builtin_prefetch((void *)(next + ahead));
        next += BYTES;
    }
};
