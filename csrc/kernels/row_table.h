// The kernels that work on one token at a time, under the names that operations give.
#pragma once

#include "experts.h"
#include "norms.h"
#include "quantize.h"
#include "recurrent.h"
#include "rope.h"

constexpr NamedKernel ROW_KERNELS[] = {
    {"add", add},
    {"add_terms", add_terms},
    {"multiply", multiply_elements},
    {"scale", scale},
    {"scale_by", scale_by},
    {"substitute", substitute},
    {"take", take},
    {"pad", pad},
    {"exp", apply<exponential>},
    {"gelu", apply<gelu>},
    {"gelu_tanh", apply<gelu_tanh>},
    {"relu_squared", apply<relu_squared>},
    {"sigmoid", apply<sigmoid>},
    {"silu", apply<silu>},
    {"softplus", apply<softplus>},
    {"tanh", apply<hyperbolic_tangent>},
    {"center", center},
    {"rms_norm", rms_norm},
    {"rotation", rotation},
    {"rope_adjacent", rope<true>},
    {"rope_halves", rope<false>},
    {"quantize", quantize},
    {"quantize_twice", quantize_twice},
    {"quantize_int16", quantize_int16},
    {"route", route},
    {"mix", mix},
    {"convolve", convolve},
    {"delta_rule", delta_rule},
    {},
};
