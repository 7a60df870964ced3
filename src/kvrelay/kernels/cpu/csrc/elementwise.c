// Kernels that treat each number on its own.
#include "activations.h"
#include "threads.h"

struct activation {
    float *out;
    const float *in, *values;
    int width, in_stride, values_stride, kind;
};

static void activate_rows(const void *job, int begin, int end) {
    const struct activation a = *(const struct activation *)job;
    for (int64_t row = begin; row < end; row++)
        for (int i = 0; i < a.width; i += LANES) {
            const int count = a.width - i;
            vec x = load_some(a.in + row * a.in_stride + i, count, 0);
            if (!a.values) x = activated(x, a.kind);
            else x = gated(x, load_some(a.values + row * a.values_stride + i, count, 0), a.kind);
            store_some(a.out + row * a.width + i, x, count);
        }
}

// `values`, which may be null, multiply the result.
void activation(float *out, const float *in, const float *values, int rows, int width,
                int in_stride, int values_stride, int kind) {
    struct activation job = {out, in, values, width, in_stride, values_stride, kind};
    run_tasks(activate_rows, &job, rows);
}

struct concatenation {
    float *out;
    const float *left, *right;
    int left_width, right_width, left_stride, right_stride;
};

static void concat_rows(const void *job, int begin, int end) {
    const struct concatenation c = *(const struct concatenation *)job;
    for (int64_t row = begin; row < end; row++) {
        float *out = c.out + row * (c.left_width + c.right_width);
        memcpy(out, c.left + row * c.left_stride, c.left_width * sizeof(float));
        memcpy(out + c.left_width, c.right + row * c.right_stride, c.right_width * sizeof(float));
    }
}

void concat(float *out, const float *left, const float *right, int rows, int left_width,
            int right_width, int left_stride, int right_stride) {
    struct concatenation job = {out, left, right, left_width, right_width, left_stride,
                                right_stride};
    run_tasks(concat_rows, &job, rows);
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

struct column_scaling {
    float *x;
    const float *factors;
    int width;
};

static void scale_each_column(const void *job, int begin, int end) {
    const struct column_scaling s = *(const struct column_scaling *)job;
    for (int64_t row = begin; row < end; row++)
        for (int i = 0; i < s.width; i += LANES) {
            float *at = s.x + row * s.width + i;
            const int count = s.width - i;
            store_some(at, load_some(at, count, 0) * load_some(s.factors + i, count, 0), count);
        }
}

void scale_columns(float *x, const float *factors, int rows, int width) {
    run_tasks(scale_each_column, &(struct column_scaling){x, factors, width}, rows);
}
