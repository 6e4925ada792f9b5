#pragma once

#include "elements.h"

// inputs: frequencies, the axis of each; factors: the magnitude. Angles are floats, as in training.
void rotation(const RowCall *call) {
    int pairs = call->width / 2;
    for (int i = 0; i < pairs; i++) {
        float angle = call->rope_positions[int(call->inputs[1][i])] * call->inputs[0][i];
        call->out[i] = cosf(angle) * call->factors[0];
        call->out[pairs + i] = sinf(angle) * call->factors[0];
    }
}

// inputs: x, a rotation; sizes: the head size, the number of pairs that turn
// The loop is plain so that the compiler vectorises both pairings.
template <bool ADJACENT>
void rope(const RowCall *call) {
    int head_size = call->sizes[0], pairs = call->sizes[1];
    const float *cosines = call->inputs[1], *sines = cosines + pairs;
    for (int head = 0; head < call->width; head += head_size) {
        const float *__restrict x = call->inputs[0] + head;
        float *__restrict out = call->out + head;
#pragma GCC ivdep
        for (int i = 0; i < pairs; i++) {
            int first = ADJACENT ? 2 * i : i, second = ADJACENT ? first + 1 : first + pairs;
            out[first] = x[first] * cosines[i] + x[second] * -sines[i];
            out[second] = x[second] * cosines[i] + x[first] * sines[i];
        }
        for (int i = 2 * pairs; i < head_size; i++) out[i] = x[i];
    }
}
