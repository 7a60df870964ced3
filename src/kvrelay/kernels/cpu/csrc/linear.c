// y = x W' + bias, spread over the threads, in whichever format W has.
#include "matmul.h"
#include "threads.h"

#define PREPARED_ROWS 16  // in one task

int panel_columns(void) { return PANEL; }

int padded_outputs(int outputs) { return CEIL_DIV(outputs, GROUP_COLUMNS) * GROUP_COLUMNS; }

size_t prepared_bytes(const struct matrix *w) {
    if (is_int8(w)) return rounded_bytes(w->inputs);
    return CEIL_DIV(w->inputs, w->format == DENSE ? inputs_per_word() : 1) * sizeof(float);
}

void prepare_row(const struct matrix *w, void *to, const float *x) {
    if (is_int8(w)) round_to_int8(w, to, x);
    else if (w->format == DENSE) round_to_words(to, x, w->inputs);
    else memcpy(to, x, prepared_bytes(w));
}

void multiply_block(const struct matrix *w, float *y, const void *prepared, int rows, int column) {
    if (w->format == DENSE) multiply_dense(w, y, prepared, rows, column);
    else if (is_int8(w)) multiply_int8(w, y, prepared, rows, column);
    else multiply_widened(w, y, prepared, rows, column);
}

void embed(float *out, const struct matrix *w, const int32_t *tokens, int rows) {
    for (int row = 0; row < rows; row++, out += w->inputs) {
        if (w->format == DENSE) unpack_dense(w, out, tokens[row]);
        else if (is_int8(w)) unpack_int8(w, out, tokens[row]);
        else unpack_widened(w, out, tokens[row]);
    }
}

struct product {
    const struct matrix *w;
    float *y;
    const float *x;
    char *prepared;
    int rows;
};

static void prepare(const void *job, int begin, int end) {
    const struct product *p = job;
    for (int64_t row = begin * PREPARED_ROWS; row < MIN(end * PREPARED_ROWS, p->rows); row++)
        prepare_row(p->w, p->prepared + row * prepared_bytes(p->w), p->x + row * p->w->inputs);
}

static void multiply(const void *job, int begin, int end) {
    const struct product *p = job;
    const int groups = CEIL_DIV(p->w->outputs, GROUP_COLUMNS);
    for (int task = begin; task < end; task++) {
        int64_t row = task / groups * BLOCK_ROWS;
        multiply_block(p->w, p->y + row * p->w->outputs, p->prepared + row * prepared_bytes(p->w),
                       MIN(BLOCK_ROWS, p->rows - row), task % groups * GROUP_COLUMNS);
    }
}

void linear(float *y, float *x, const struct matrix *w, int rows) {
    struct product job = {w, y, x, (char *)x, rows};  // floats are read where they are
    if (is_int8(w) || (w->format == DENSE && inputs_per_word() > 1)) {
        job.prepared = scratch(rows * prepared_bytes(w));
        run_tasks(prepare, &job, CEIL_DIV(rows, PREPARED_ROWS));
    }
    run_tasks(multiply, &job, CEIL_DIV(rows, BLOCK_ROWS) * CEIL_DIV(w->outputs, GROUP_COLUMNS));
}
