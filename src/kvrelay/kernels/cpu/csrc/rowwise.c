// Kernels that treat each row on its own.
#include "simd.h"
#include "threads.h"

struct norm {
    float *out, *residual;
    const float *update, *gain;
    int width;
    float eps;
};

static void normalize(const void *job, int begin, int end) {
    const struct norm *n = job;
    const int width = n->width;
    for (int64_t row = begin; row < end; row++) {
        float *x = n->residual + row * width, *out = n->out + row * width;
        if (n->update)
            for (int i = 0; i < width; i++) x[i] += n->update[row * width + i];
        vec squares = splat(0);
        for (int i = 0; i < width; i += LANES) {
            vec v = load_some(x + i, width - i, 0);
            squares = fmadd(v, v, squares);
        }
        float scale = 1 / sqrtf(sum_lanes(squares) / width + n->eps);
        for (int i = 0; i < width; i++) out[i] = x[i] * scale * n->gain[i];
    }
}

void add_norm(float *out, float *residual, const float *update, const float *gain, int rows,
              int width, float eps) {
    run_tasks(normalize, &(struct norm){out, residual, update, gain, width, eps}, rows);
}

struct gating {
    float *out;
    const float *gate_up;
    int width;
};

static void gate_rows(const void *job, int begin, int end) {
    const struct gating *g = job;
    const int width = g->width;
    for (int64_t row = begin; row < end; row++) {
        const float *gates = g->gate_up + 2 * row * width, *ups = gates + width;
        for (int i = 0; i < width; i += LANES) {
            vec gate = load_some(gates + i, width - i, 0), up = load_some(ups + i, width - i, 0);
            store_some(g->out + row * width + i, gate / (1 + exp_lanes(-gate)) * up, width - i);
        }
    }
}

void gated_activation(float *out, const float *gate_up, int rows, int width) {
    run_tasks(gate_rows, &(struct gating){out, gate_up, width}, rows);
}
