#pragma once

#include "elements.h"

// inputs: x, gain; sizes: the gain's length; factors: epsilon
void rms_norm(const RowCall *call) {
    int size = call->sizes[0];
    const float *gain = call->inputs[1];
    for (int first = 0; first < call->width; first += size) {
        const float *x = call->inputs[0] + first;
        float *out = call->out + first;
        Floats squares = {};
        for_lanes(0, size, [&](Lanes at) { squares = multiply_add(at.of(x), at.of(x), squares); });
        float total = sum_of<float>(squares);
        // An overflow would scale the row to a plausible zero.
        float factor = total < INFINITY ? 1 / sqrtf(total / size + call->factors[0]) : NAN;
        for_lanes(0, size, [=](Lanes at) { at.put(out, at.of(x) * factor * at.of(gain)); });
    }
}

void center(const RowCall *call) {
    float *out = call->out;
    const float *x = call->inputs[0];
    Floats sums = {};
    for_lanes(0, call->width, [&](Lanes at) { sums += at.of(x); });
    float mean = sum_of<float>(sums) / call->width;
    for_lanes(0, call->width, [=](Lanes at) { at.put(out, at.of(x) - mean); });
}
