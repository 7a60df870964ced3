// y += x down' up, with each row's own adapter. One task is one part of one row, so no sum depends
// on the rest of the step.
#include "simd.h"
#include "threads.h"

#define CHAINS 4  // independent sums, to hide the latency of a multiply-add

struct part {
    int32_t rank, start, first, width;
};

struct low_rank {
    float *y;
    const float *x, *values;
    const struct part *table;
    const int32_t *adapters, *tokens;  // with `tokens` in place of `x`, a row picks a column of down
    int inputs, outputs, parts, items;
};

// `count` is a constant where these two are inlined.
INLINE void shrink(float *inner, const float *x, const float *down, int inputs, int count) {
    vec sums[CHAINS] = {0};
    int i = 0;
    for (; i + LANES <= inputs; i += LANES)
        UNROLL for (int r = 0; r < count; r++)
            sums[r] = fmadd(load(x + i), load(down + r * inputs + i), sums[r]);
    UNROLL for (int r = 0; r < count; r++) {
        inner[r] = sum_lanes(sums[r]);
        for (int rest = i; rest < inputs; rest++) inner[r] += x[rest] * down[r * inputs + rest];
    }
}

INLINE void expand(float *y, const float *inner, const float *up, struct part part, int count) {
    vec sums[CHAINS] = {0};
    for (int r = 0; r < part.rank; r++, up += part.width)
        UNROLL for (int v = 0; v < count; v++)
            sums[v] = fmadd(splat(inner[r]), load(up + v * LANES), sums[v]);
    UNROLL for (int v = 0; v < count; v++) store(y + v * LANES, load(y + v * LANES) + sums[v]);
}

static void add_parts(const void *job, int begin, int end) {
    const struct low_rank *l = job;
    const int inputs = l->inputs;
    for (int task = begin; task < end; task++) {
        const int64_t row = task / l->parts, adapter = l->adapters[row];
        if (adapter < 0) continue;
        const struct part part = l->table[adapter * l->parts + task % l->parts];
        if (part.rank == 0) continue;
        const float *down = l->values + adapter * l->items + part.start;
        const float *up = down + part.rank * inputs;
        float *inner = scratch(sizeof(float) * part.rank);
        float *y = l->y + row * l->outputs + part.first;

        int r = 0, i = 0;
        for (; l->tokens && r < part.rank; r++) inner[r] = down[r * inputs + l->tokens[row]];
        for (; r + CHAINS <= part.rank; r += CHAINS)
            shrink(inner + r, l->x + row * inputs, down + r * inputs, inputs, CHAINS);
        for (; r < part.rank; r++)
            shrink(inner + r, l->x + row * inputs, down + r * inputs, inputs, 1);

        for (; i + CHAINS * LANES <= part.width; i += CHAINS * LANES)
            expand(y + i, inner, up + i, part, CHAINS);
        for (; i + LANES <= part.width; i += LANES) expand(y + i, inner, up + i, part, 1);
        for (; i < part.width; i++)
            for (r = 0; r < part.rank; r++) y[i] += inner[r] * up[r * part.width + i];
    }
}

void add_low_rank(float *y, const float *x, const float *values, const struct part *table,
                  const int32_t *adapters, int rows, int inputs, int outputs, int parts,
                  int items) {
    struct low_rank job = {y, x, values, table, adapters, NULL, inputs, outputs, parts, items};
    run_tasks(add_parts, &job, rows * parts);
}

void add_low_rank_lookup(float *y, const int32_t *tokens, const float *values,
                         const struct part *table, const int32_t *adapters, int rows, int inputs,
                         int outputs, int items) {
    struct low_rank job = {y, NULL, values, table, adapters, tokens, inputs, outputs, 1, items};
    run_tasks(add_parts, &job, rows);
}
