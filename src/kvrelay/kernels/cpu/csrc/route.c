// Chooses each row's experts from its router logits.
#include "simd.h"
#include "threads.h"

struct routing {
    int32_t *chosen;
    float *shares;
    const float *logits, *bias, *gains;
    int experts, top_k, sigmoid, normalize, groups, top_groups, group_leaders;
    float scale, soft_cap;
};

// Keys are finite, so that -inf can mark the ones that are taken or ruled out.
#define LOWEST_KEY -1e30f

static int take_best(float *keys, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        if (keys[i] > keys[best]) best = i;
    keys[best] = -INFINITY;
    return best;
}

static void score(const struct routing *r, float *scores, const float *logits) {
    const int count = r->experts;
    for (int i = 0; i < count; i++)
        scores[i] = r->soft_cap > 0 ? r->soft_cap * tanhf(logits[i] / r->soft_cap) : logits[i];
    const float peak = largest(scores, count);
    vec totals = splat(0);
    for (int i = 0; i < count; i += LANES) {
        vec v = load_some(scores + i, count - i, -INFINITY);
        v = r->sigmoid ? 1 / (1 + exp_lanes(-v)) : exp_lanes(v - peak);
        store_some(scores + i, v, count - i);
        totals += v;
    }
    if (r->sigmoid) return;
    const float total = sum_lanes(totals);
    for (int i = 0; i < count; i++) scores[i] /= total;
}

static void keep_best_groups(const struct routing *r, float *keys) {
    const int size = r->experts / r->groups;
    float merits[r->groups];
    for (int group = 0; group < r->groups; group++) {
        float first = -INFINITY, second = -INFINITY;
        for (const float *key = keys + group * size; key < keys + (group + 1) * size; key++) {
            second = MAX(second, MIN(first, *key));
            first = MAX(first, *key);
        }
        merits[group] = r->group_leaders == 2 ? first + second : first;
    }
    for (int kept = 0; kept < r->top_groups; kept++) take_best(merits, r->groups);
    for (int i = 0; i < r->experts; i++)
        if (merits[i / size] != -INFINITY) keys[i] = -INFINITY;
}

static void route_rows(const void *job, int begin, int end) {
    const struct routing *r = job;
    float *scores = scratch(2 * sizeof(float) * r->experts), *keys = scores + r->experts;
    for (int64_t row = begin; row < end; row++) {
        score(r, scores, r->logits + row * r->experts);
        for (int i = 0; i < r->experts; i++) {
            float key = r->bias ? scores[i] + r->bias[i] : scores[i];
            keys[i] = key > LOWEST_KEY ? key : LOWEST_KEY;
        }
        if (r->top_groups < r->groups) keep_best_groups(r, keys);

        int32_t *chosen = r->chosen + row * r->top_k;
        float total = 0;
        for (int k = 0; k < r->top_k; k++) {
            chosen[k] = take_best(keys, r->experts);
            total += scores[chosen[k]];
        }
        total = r->normalize ? total + 1e-20f : 1;
        for (int k = 0; k < r->top_k; k++) {
            const float gain = r->gains ? r->gains[chosen[k]] : 1;
            r->shares[row * r->top_k + k] = scores[chosen[k]] / total * r->scale * gain;
        }
    }
}

// `bias` and `gains` may be null. A `soft_cap` of 0 is none.
void route(int32_t *chosen, float *shares, const float *logits, const float *bias,
           const float *gains, int rows, int experts, int top_k, int sigmoid, int normalize,
           int groups, int top_groups, int group_leaders, float scale, float soft_cap) {
    struct routing job = {chosen,  shares,    logits, bias,       gains,         experts, top_k,
                          sigmoid, normalize, groups, top_groups, group_leaders, scale,   soft_cap};
    run_tasks(route_rows, &job, rows);
}
