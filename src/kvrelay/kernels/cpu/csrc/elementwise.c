// Kernels that treat each number on its own.
#include "activations.h"
#include "threads.h"

struct activation {
    float *out;
    const float *in;
    int width, kind, is_gated;
};

static void activate_rows(const void *job, int begin, int end) {
    const struct activation a = *(const struct activation *)job;
    for (int64_t row = begin; row < end; row++) {
        const float *in = a.in + row * a.width * (1 + a.is_gated);
        for (int i = 0; i < a.width; i += LANES) {
            vec x = load_some(in + i, a.width - i, 0);
            if (a.is_gated) x = gated(x, load_some(in + a.width + i, a.width - i, 0), a.kind);
            else x = activated(x, a.kind);
            store_some(a.out + row * a.width + i, x, a.width - i);
        }
    }
}

// A gated row of `in` is twice `width`: its second half multiplies the result.
void activation(float *out, const float *in, int rows, int width, int kind, int is_gated) {
    run_tasks(activate_rows, &(struct activation){out, in, width, kind, is_gated}, rows);
}

struct addition {
    float *x;
    const float *other;
    int64_t width;
};

static void add_rows(const void *job, int begin, int end) {
    const struct addition a = *(const struct addition *)job;
    for (int64_t i = begin * a.width; i < end * a.width; i++) a.x[i] += a.other[i];
}

void add_in_place(float *x, const float *other, int rows, int width) {
    run_tasks(add_rows, &(struct addition){x, other, width}, rows);
}

struct scaling {
    float *x;
    int width;
    float factor, soft_cap, limit;
};

static void scale_rows(const void *job, int begin, int end) {
    const struct scaling s = *(const struct scaling *)job;
    for (int64_t row = begin; row < end; row++)
        for (int i = 0; i < s.width; i += LANES) {
            float *at = s.x + row * s.width + i;
            vec x = load_some(at, s.width - i, 0) * s.factor;
            if (s.soft_cap > 0) x = s.soft_cap * tanh_lanes(x / s.soft_cap);
            if (s.limit > 0)
                x = choose(x > s.limit, splat(s.limit), choose(x < -s.limit, splat(-s.limit), x));
            store_some(at, x, s.width - i);
        }
}

// A `soft_cap` or `limit` of 0 is none.
void rescale(float *x, int rows, int width, float factor, float soft_cap, float limit) {
    run_tasks(scale_rows, &(struct scaling){x, width, factor, soft_cap, limit}, rows);
}

struct row_scaling {
    float *x;
    const float *factors;
    const int32_t *positions;
    int64_t width;
};

static void scale_each_row(const void *job, int begin, int end) {
    const struct row_scaling s = *(const struct row_scaling *)job;
    for (int64_t row = begin; row < end; row++) {
        const float factor = s.factors[s.positions[row]];
        for (int64_t i = row * s.width; i < (row + 1) * s.width; i++) s.x[i] *= factor;
    }
}

void scale_by_position(float *x, const float *factors, const int32_t *positions, int rows,
                       int width) {
    run_tasks(scale_each_row, &(struct row_scaling){x, factors, positions, width}, rows);
}
