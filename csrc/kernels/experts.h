// Choosing experts and mixing their results. A choice is `chosen` expert numbers, then weights.
#pragma once

#include "selection.h"

// inputs: scores, a scale for each expert or null
// sizes: the number of experts, whether the chosen weights must sum to one
void route(const RowCall *call) {
    int chosen = call->width / 2, experts = call->sizes[0];
    const float *scores = call->inputs[0];
    int32_t *numbers = (int32_t *)call->out;
    float *weights = call->out + chosen;
    bool sound = top_k(scores, experts, chosen, numbers);
    float peak = scores[numbers[0]], total = sound ? 0 : NAN;
    if (call->sizes[1])
        for (int i = 0; i < chosen; i++) total += expf(scores[numbers[i]] - peak);
    else
        for (int i = 0; i < experts; i++) total += expf(scores[i] - peak);
    for (int i = 0; i < chosen; i++) weights[i] = expf(scores[numbers[i]] - peak) / total;
    if (const float *scales = call->inputs[1])
        for (int i = 0; i < chosen; i++) weights[i] *= scales[numbers[i]];
}

// inputs: the experts' results side by side, the choice; sizes: how many were chosen
void mix(const RowCall *call) {
    int chosen = call->sizes[0], width = call->width;
    const float *weights = call->inputs[1] + chosen;
    for_lanes(0, width, [=](Lanes at) {
        Floats sum = {};
        for (int i = 0; i < chosen; i++)
            sum = multiply_add(at.of(call->inputs[0] + i * width), splat(weights[i]), sum);
        at.put(call->out, sum);
    });
}
