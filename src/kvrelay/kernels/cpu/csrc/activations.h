// The activation functions, on a vector at a time.
#pragma once

#include "simd.h"

// These mirror layer_specs.py, in the order of its `Activation`.
enum { SILU, GELU, GELU_TANH, RELU, CLAMPED_SWIGLU, RELU2, SIGMOID };
#define SWIGLU_ALPHA 1.702f
#define SWIGLU_LIMIT 7.0f

// The normal distribution's, by Abramowitz and Stegun's 7.1.26: within 1e-7.
INLINE vec cumulative(vec x) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    vec z = choose(x < 0.0f, -x, x) * (float)M_SQRT1_2, t = 1 / (1 + 0.3275911f * z);
    vec series = splat(1.061405429f);
    UNROLL for (int i = 0; i < 4; i++) series = fmadd(series, t, splat(terms[i]));
    vec tail = 0.5f * series * t * exp_lanes(-z * z);
    return choose(x < 0.0f, tail, 1 - tail);
}

INLINE vec activated(vec x, int kind) {
    switch (kind) {
        case SILU: return x / (1 + exp_lanes(-x));
        case GELU: return x * cumulative(x);
        case GELU_TANH: return x / (1 + exp_lanes(-1.5957691216f * (x + 0.044715f * x * x * x)));
        case CLAMPED_SWIGLU:
            x = lesser(splat(SWIGLU_LIMIT), x);
            return x / (1 + exp_lanes(-SWIGLU_ALPHA * x));
        case RELU2: return choose(x < 0.0f, splat(0), x * x);
        case SIGMOID: return 1 / (1 + exp_lanes(-x));
        default: return choose(x < 0.0f, splat(0), x);
    }
}

INLINE vec gated(vec gate, vec up, int kind) {
    if (kind == CLAMPED_SWIGLU)
        up = greater(splat(-SWIGLU_LIMIT), lesser(splat(SWIGLU_LIMIT), up)) + 1;
    return activated(gate, kind) * up;
}
