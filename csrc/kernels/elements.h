// Loops over rows of floats, and the functions that they apply.
#pragma once

// The first lanes of a vector. Tails run the same vector code as the rest of a row.
struct Lanes {
    int first, count;

    INLINE Floats of(const float *row) const {
        if (count == LANES) return load<Floats>(row + first);
        Floats values = {};
        memcpy(&values, row + first, count * sizeof(float));
        return values;
    }
    INLINE void put(float *row, Floats values) const {
        if (count == LANES) store(row + first, values);
        else memcpy(row + first, &values, count * sizeof(float));
    }
};

template <class Body>
INLINE void for_lanes(int first, int end, Body body) {
    for (; first + LANES <= end; first += LANES) body(Lanes{first, LANES});
    if (first < end) body(Lanes{first, end - first});
}

// Adding this rounds a small float to the nearest integer, which the sum's low bits then hold.
constexpr float ROUNDER = 0x1.8p23f;
INLINE Ints nearest(Floats values) {
    return (Ints)((Words)(values + ROUNDER) - (Words)splat(ROUNDER));
}

INLINE Floats magnitude(Floats values) { return (Floats)((Words)values & 0x7fffffff); }

// Within two units in the last place; exactly zero below -88. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    x = smaller(splat(88.3f), larger(splat(-88.0f), x));
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER + 127));
    Floats twos = shifted - (ROUNDER + 127);
    Floats rest = multiply_add(twos, splat(-0.693359375f), x);
    rest = multiply_add(twos, splat(2.12194440e-4f), rest);
    constexpr float TAYLOR[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    Floats series = splat(1 / 720.0f);
    UNROLLED_FOR (float term : TAYLOR) series = multiply_add(series, rest, splat(term));
    return series * (Floats)((Words)shifted << 23);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE Floats silu(Floats x) { return x / (1.0f + exponential(-x)); }
INLINE Floats hyperbolic_tangent(Floats x) { return 1.0f - 2.0f / (1.0f + exponential(x + x)); }

INLINE Floats relu_squared(Floats x) { return larger(Floats{}, x) * x; }

INLINE Floats gelu_tanh(Floats x) {
    Floats inner = x * multiply_add(x * x, splat(-0.0713548163f), splat(-1.59576912f));
    return x / (1.0f + exponential(inner));
}

// The normal distribution's tail by Abramowitz and Stegun's 26.2.17, to within 7.5e-8.
INLINE Floats gelu(Floats x) {
    Floats t = 1.0f / multiply_add(magnitude(x), splat(0.2316419f), splat(1.0f));
    constexpr float TERMS[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0};
    Floats series = splat(1.330274429f);
    UNROLLED_FOR (float term : TERMS) series = multiply_add(series, t, splat(term));
    Floats tail = series * 0.39894228f * exponential(x * x * -0.5f);
    return x * (x < 0 ? tail : 1.0f - tail);
}

// Only a few values for each token pass through here.
INLINE Floats softplus(Floats x) {
    Floats small = exponential(-magnitude(x));
    for (int lane = 0; lane < LANES; lane++) small[lane] = log1pf(small[lane]);
    return larger(Floats{}, x) + small;
}

template <Floats function(Floats)>
void apply(const RowCall *call) {
    float *out = call->out;
    const float *x = call->inputs[0];
    for_lanes(0, call->width, [=](Lanes at) { at.put(out, function(at.of(x))); });
}

void add(const RowCall *call) {
    float *out = call->out;
    const float *a = call->inputs[0], *b = call->inputs[1];
    for_lanes(0, call->width, [=](Lanes at) { at.put(out, at.of(a) + at.of(b)); });
}

// inputs: the products with both terms of `quantize_twice`, side by side; a bias or null
void add_terms(const RowCall *call) {
    float *out = call->out;
    const float *first = call->inputs[0], *bias = call->inputs[1];
    const float *second = call->precise ? first + call->width : nullptr;
    for_lanes(0, call->width, [=](Lanes at) {
        Floats sum = second ? at.of(first) + at.of(second) : at.of(first);
        at.put(out, bias ? sum + at.of(bias) : sum);
    });
}

void multiply_elements(const RowCall *call) {
    float *out = call->out;
    const float *a = call->inputs[0], *b = call->inputs[1];
    for_lanes(0, call->width, [=](Lanes at) { at.put(out, at.of(a) * at.of(b)); });
}

// factors: the multiplier
void scale(const RowCall *call) {
    float *out = call->out, factor = call->factors[0];
    const float *x = call->inputs[0];
    for_lanes(0, call->width, [=](Lanes at) { at.put(out, at.of(x) * factor); });
}

// inputs: x, its one multiplier
void scale_by(const RowCall *call) {
    RowCall scaling = *call;
    scaling.factors[0] = call->inputs[1][0];
    scale(&scaling);
}

// inputs: x, the row that is given in its place or null
void substitute(const RowCall *call) {
    const float *source = call->inputs[1] ? call->inputs[1] : call->inputs[0];
    memcpy(call->out, source, call->width * sizeof(float));
}

// sizes: the first column and the number of columns to take, of each run of this length
void take(const RowCall *call) {
    auto [start, count, every, unused] = call->sizes;
    for (int run = 0; run < call->width / count; run++)
        memcpy(call->out + run * count, call->inputs[0] + run * every + start,
               count * sizeof(float));
}

// sizes: the length of each run, and its length once zeros follow it
void pad(const RowCall *call) {
    int length = call->sizes[0], padded = call->sizes[1];
    memset(call->out, 0, call->width * sizeof(float));
    for (int run = 0; run < call->width / padded; run++)
        memcpy(call->out + run * padded, call->inputs[0] + run * length, length * sizeof(float));
}
