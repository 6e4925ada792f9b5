// Layers that carry state from token to token. A call advances one part by one token.
#pragma once

#include "elements.h"

// inputs: x, taps [length][channels]; sizes: length; state: the last length - 1 inputs
void convolve(const RowCall *call) {
    int width = call->width, last = call->sizes[0] - 1;
    int share = ((width + call->parts - 1) / call->parts + LANES - 1) / LANES * LANES;
    const float *taps = call->inputs[1];
    float *history = (float *)call->state;
    for_lanes(call->part * share, smaller((call->part + 1) * share, width), [=](Lanes at) {
        Floats newer = at.of(call->inputs[0]), sum = newer * at.of(taps + last * width);
        for (int tap = last - 1; tap >= 0; tap--) {
            Floats older = at.of(history + tap * width);
            sum = multiply_add(older, at.of(taps + tap * width), sum);
            at.put(history + tap * width, newer);
            newer = older;
        }
        at.put(call->out, sum);
    });
}

// Advances VECTORS vectors of a head's columns, which do not depend on its other columns.
template <int VECTORS>
INLINE void delta_columns(const RowCall *call, int first, int count) {
    auto [key_size, value_size, key_heads, ratio] = call->sizes;
    int head = call->part, key_offset = head / ratio % key_heads * key_size;
    const float *query = call->inputs[0] + key_offset, *key = call->inputs[1] + key_offset;
    const float *value = call->inputs[2] + head * value_size + first;
    float decay = call->inputs[3][head], rate = call->inputs[4][head];
    int columns = VECTORS * count;  // stored as a matrix of their own, to be read in order
    float *state = (float *)call->state + (size_t(head) * value_size + first) * key_size;

    Floats change[VECTORS] = {}, result[VECTORS] = {};
    for (int i = 0; i < key_size; i++)
        UNROLLED_FOR (int v = 0; v < VECTORS; v++)
            change[v] = multiply_add(Lanes{v * LANES, count}.of(state + i * columns), splat(key[i]),
                                     change[v]);
    UNROLLED_FOR (int v = 0; v < VECTORS; v++)
        change[v] = (Lanes{v * LANES, count}.of(value) - change[v] * decay) * rate;
    for (int i = 0; i < key_size; i++) {
        Floats keys = splat(key[i]), queries = splat(query[i]);
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
            Lanes at = {v * LANES, count};
            Floats updated = multiply_add(change[v], keys, at.of(state + i * columns) * decay);
            at.put(state + i * columns, updated);
            result[v] = multiply_add(updated, queries, result[v]);
        }
    }
    UNROLLED_FOR (int v = 0; v < VECTORS; v++)
        Lanes{v * LANES, count}.put(call->out + head * value_size + first, result[v]);
}

// inputs: queries, keys, values, decay, rate; a part is a value head
// sizes: key size, value size, key heads, neighbouring value heads that share a key head
void delta_rule(const RowCall *call) {
    int first = 0, value_size = call->sizes[1];
    for (; first + 4 * LANES <= value_size; first += 4 * LANES)
        delta_columns<4>(call, first, LANES);
    for (; first < value_size; first += LANES)
        delta_columns<1>(call, first, smaller(LANES, value_size - first));
}
