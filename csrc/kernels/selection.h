// Looking through a row of logits without sorting it.
#pragma once

#include "elements.h"

bool all_finite(const float *values, size_t count) {
    Ints peak = {};
    for (size_t done = 0, run; done < count; done += run) {
        run = smaller(count - done, size_t(1) << 30);
        for_lanes(0, run,
                  [&](Lanes at) { peak = larger(peak, (Ints)magnitude(at.of(values + done))); });
    }
    return largest_of<int32_t>(peak) < 0x7f800000;
}

// A binary heap of indices, with the worst at its root. Of equal values the later is worse.
struct Candidates {
    const float *values;
    int32_t *indices;

    INLINE bool worse(int32_t a, int32_t b) const {
        return values[a] < values[b] || (values[a] == values[b] && a > b);
    }
    void sink(int32_t index, int place, int size) {
        for (int child; place < size / 2; place = child) {
            child = 2 * place + 1;
            child += child + 1 < size && worse(indices[child + 1], indices[child]);
            if (!worse(indices[child], index)) break;
            indices[place] = indices[child];
        }
        indices[place] = index;
    }
};

// The indices of the k largest, largest first, for 0 < k <= count. False if a value is NaN or
// +inf; the indices are then in range but mean nothing.
bool top_k(const float *values, int count, int k, int32_t *indices) {
    constexpr int RUN = 64;
    Candidates heap = {values, indices};
    bool sound = true;
    for (int i = k - 1; i >= 0; i--) {
        sound &= values[i] < INFINITY;
        heap.sink(i, i, k);
    }
    float threshold = values[indices[0]];
    for (int first = k; first < count; first += RUN) {
        if (count - first >= RUN) {  // most runs hold nothing of interest
            Ints ordinary = splat(-1);
            UNROLLED_FOR (int i = 0; i < RUN; i += LANES)
                ordinary &= load<Floats>(values + first + i) <= threshold;
            if (largest_of<int32_t>(ordinary) < 0) continue;
        }
        for (int i = first, end = first + smaller(RUN, count - first); i < end; i++) {
            if (values[i] <= threshold) continue;
            sound &= values[i] < INFINITY;
            heap.sink(i, 0, k);
            threshold = values[indices[0]];
        }
    }
    for (int size = k - 1; size > 0; size--) {
        int32_t worst = indices[0];
        heap.sink(indices[size], 0, size);
        indices[size] = worst;
    }
    return sound;
}
