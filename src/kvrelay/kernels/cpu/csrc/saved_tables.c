// Overwrites the rows whose adapter has its own embeddings or head, as a plain [rows, inputs] matrix.
// Each logit is one sum in a fixed order, so none depends on the rest of the step.
#include "dense.h"
#include "threads.h"

#define TASK_COLUMNS 8  // widened once for all of an adapter's rows, and summed side by side

struct saved_head {
    float *y;
    const float *x;
    const weight *table;
    const int32_t *adapters;
    int adapter, rows, inputs, outputs;
};

static void widen_all(float *restrict to, const weight *restrict from, int count) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++) to[i + lane] = widen(from[i + lane]);
    for (; i < count; i++) to[i] = widen(from[i]);
}

static void multiply_columns(const void *job, int begin, int end) {
    const struct saved_head *h = job;
    const int inputs = h->inputs;
    float *w = scratch(sizeof(float) * TASK_COLUMNS * inputs);
    for (int64_t task = begin; task < end; task++) {
        const int64_t first = task * TASK_COLUMNS, count = MIN(TASK_COLUMNS, h->outputs - first);
        widen_all(w, h->table + first * inputs, count * inputs);
        memset(w + count * inputs, 0, sizeof(float) * (TASK_COLUMNS - count) * inputs);
        for (int64_t row = 0; row < h->rows; row++) {
            if (h->adapters[row] != h->adapter) continue;
            const float *x = h->x + row * inputs;
            vec sums[TASK_COLUMNS] = {0};
            int i = 0;
            for (; i + LANES <= inputs; i += LANES)
                UNROLL for (int c = 0; c < TASK_COLUMNS; c++)
                    sums[c] = fmadd(load(x + i), load(w + c * inputs + i), sums[c]);
            float logits[TASK_COLUMNS];
            UNROLL for (int c = 0; c < TASK_COLUMNS; c++) {
                logits[c] = sum_lanes(sums[c]);
                for (int rest = i; rest < inputs; rest++) logits[c] += x[rest] * w[c * inputs + rest];
            }
            memcpy(h->y + row * h->outputs + first, logits, sizeof(float) * count);
        }
    }
}

void replace_logits(float *y, const float *x, const weight *const *tables, const int32_t *adapters,
                    int rows, int inputs, int outputs, int slots) {
    for (int adapter = 0; adapter < slots; adapter++) {
        if (!tables[adapter]) continue;
        int row = 0;
        while (row < rows && adapters[row] != adapter) row++;
        if (row == rows) continue;
        struct saved_head job = {y, x, tables[adapter], adapters, adapter, rows, inputs, outputs};
        run_tasks(multiply_columns, &job, CEIL_DIV(outputs, TASK_COLUMNS));
    }
}

void replace_embeddings(float *y, const int32_t *tokens, const weight *const *tables,
                        const int32_t *adapters, int rows, int width) {
    for (int64_t row = 0; row < rows; row++)
        if (adapters[row] >= 0 && tables[adapters[row]])
            widen_all(y + row * width, tables[adapters[row]] + (int64_t)tokens[row] * width, width);
}
