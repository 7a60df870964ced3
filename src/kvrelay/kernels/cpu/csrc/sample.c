// Sampling without sorting: each filter is a threshold on the tokens' weights, found by bisection.
// The draw is by Gumbel-max, with the noise of reference/noise.py.
#include <stdbool.h>

#include "simd.h"
#include "threads.h"

struct sampling {
    int32_t *tokens;
    float *logprobs, *log_totals;
    const float *logits, *temperature;
    const int32_t *top_k;
    const float *top_p, *min_p;
    const uint64_t *seed;
    const int32_t *position;
    int vocab;
};

// Write e^((logit - peak) / temperature), padded with zeros to whole vectors, and return the sum.
static float weigh(float *weights, const float *logits, int vocab, float peak, float temperature) {
    vec total = splat(0);
    for (int i = 0; i < vocab; i += LANES) {
        vec v = exp_lanes((load_some(logits + i, vocab - i, -INFINITY) - peak) / temperature);
        store(weights + i, v);
        total += v;
    }
    return sum_lanes(total);
}

// The sum, or the number, of the weights that reach `least`.
INLINE float measure(const float *weights, int vocab, float least, bool by_mass) {
    vec total = splat(0);
    for (int i = 0; i < vocab; i += LANES) {
        vec v = load(weights + i);
        total += choose(v >= least, by_mass ? v : splat(1), splat(0));
    }
    return sum_lanes(total);
}

// The highest threshold from `least` up that keeps `goal`. Positive floats order as their bits do.
INLINE float threshold(const float *weights, int vocab, float least, float goal, bool by_mass) {
    union { float x; int32_t bits; } low = {least}, high = {1}, middle;
    while (low.bits < high.bits) {
        middle.bits = low.bits + (high.bits - low.bits + 1) / 2;
        if (measure(weights, vocab, middle.x, by_mass) >= goal) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.x;
}

INLINE uint64_t mix64(uint64_t word) {
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9u;
    word = (word ^ word >> 27) * 0x94D049BB133111EBu;
    return word ^ word >> 31;
}

INLINE uvec mix32(uvec words) {
    words = (words ^ words >> 16) * 0x85EBCA6Bu;
    words = (words ^ words >> 13) * 0xC2B2AE35u;
    return words ^ words >> 16;
}

INLINE vec uniforms(uint64_t key, uvec tokens) {
    const uvec bits = mix32(mix32(tokens ^ (uint32_t)key) ^ (uint32_t)(key >> 32));
    return lesser((__builtin_convertvector(bits, vec) + 0.5f) * 0x1p-32f, splat(1 - 0x1p-24f));
}

// The first token, of those whose weight reaches `least`, with the largest weight over its noise.
static int race(const float *weights, int vocab, float least, uint64_t key) {
    float best = 1.0f / 32;  // the largest weight is 1, and no noise reaches 17
    int winner = 0;
    for (int i = 0; i < vocab; i += LANES) {
        const vec weight = load(weights + i), uniform = uniforms(key, (uvec)(lane_numbers() + i));
        // The noise is at least its uniform, so only a few tokens need the logarithm.
        const ivec may_lead = (weight >= least) & (weight >= best * uniform);
        if (!any_lane(may_lead)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            const float score = may_lead[lane] ? weight[lane] / -log1pf(-uniform[lane]) : 0;
            if (score > best) best = score, winner = i + lane;
        }
    }
    return winner;
}

static int draw(const struct sampling *s, int row, const float *weights) {
    const int vocab = s->vocab;
    float least = 0;
    if (s->top_k[row] > 0 && s->top_k[row] < vocab)
        least = threshold(weights, vocab, least, s->top_k[row], false);
    if (s->top_p[row] < 1) {
        float goal = s->top_p[row] * measure(weights, vocab, least, true);
        least = threshold(weights, vocab, least, goal, true);
    }
    const uint64_t steps = ((uint64_t)s->position[row] + 1) * 0x9E3779B97F4A7C15u;
    return race(weights, vocab, MAX(least, s->min_p[row]), mix64(mix64(s->seed[row]) + steps));
}

static void sample_rows(const void *job, int begin, int end) {
    const struct sampling *s = job;
    const int vocab = s->vocab;
    float *weights = scratch(sizeof(float) * (vocab + LANES));
    for (int row = begin; row < end; row++) {
        const float *logits = s->logits + (int64_t)row * vocab;
        float peak = largest(logits, vocab);
        float log_total = peak + logf(weigh(weights, logits, vocab, peak, 1));
        int token = 0;
        if (isnan(log_total)) {
            // The NaN logprob tells the caller.
        } else if (s->temperature[row] == 0) {
            while (logits[token] != peak) token++;
        } else {
            weigh(weights, logits, vocab, peak, s->temperature[row]);
            token = draw(s, row, weights);
        }
        s->tokens[row] = token;
        s->logprobs[row] = logits[token] - log_total;
        s->log_totals[row] = log_total;
    }
}

void sample(int32_t *tokens, float *logprobs, float *log_totals, const float *logits,
            const float *temperature, const int32_t *top_k, const float *top_p, const float *min_p,
            const uint64_t *seed, const int32_t *position, int rows, int vocab) {
    struct sampling job = {tokens, logprobs, log_totals, logits,   temperature, top_k,
                           top_p,  min_p,    seed,       position, vocab};
    run_tasks(sample_rows, &job, rows);
}

struct scaling {
    float *out;
    const float *logits, *temperature, *top_p;
    int vocab;
};

static void scale_rows(const void *job, int begin, int end) {
    const struct scaling *s = job;
    const int vocab = s->vocab;
    float *weights = scratch(sizeof(float) * (vocab + LANES));
    for (int64_t row = begin; row < end; row++) {
        const float *logits = s->logits + row * vocab, temperature = s->temperature[row];
        float peak = largest(logits, vocab), least = 0, *out = s->out + row * vocab;
        float total = weigh(weights, logits, vocab, peak, temperature);
        if (s->top_p[row] < 1) least = threshold(weights, vocab, 0, s->top_p[row] * total, true);
        for (int i = 0; i < vocab; i++)
            out[i] = weights[i] < least ? -INFINITY : (logits[i] - peak) / temperature;
    }
}

void nucleus(float *out, const float *logits, const float *temperature, const float *top_p,
             int rows, int vocab) {
    run_tasks(scale_rows, &(struct scaling){out, logits, temperature, top_p, vocab}, rows);
}

// `allowed` has a bit for each token, lowest first, and each row of it starts on a byte.
void mask_logits(float *logits, const uint8_t *allowed, int rows, int vocab) {
    typedef float eight_floats __attribute__((vector_size(32), aligned(4)));
    typedef int32_t eight_ints __attribute__((vector_size(32)));
    const eight_ints places = {1, 2, 4, 8, 16, 32, 64, 128};
    const eight_ints ruled_out = (eight_ints)((eight_floats){0} - INFINITY);
    for (int row = 0; row < rows; row++, logits += vocab, allowed += CEIL_DIV(vocab, 8)) {
        int token = 0;
        for (; token + 8 <= vocab; token += 8) {
            eight_floats *some = (eight_floats *)(logits + token);
            eight_ints banned = (allowed[token / 8] & places) == 0;
            *some = (eight_floats)((banned & ruled_out) | (~banned & (eight_ints)*some));
        }
        for (; token < vocab; token++)
            if (!(allowed[token / 8] >> token % 8 & 1)) logits[token] = -INFINITY;
    }
}
