// y = x W' + bias, spread over the threads, in whichever format W has.
#include "matmul.h"
#include "threads.h"

#define PREPARED_ROWS 16  // in one task
// A block's inputs stay in L2 while the weights stream past, which they do once for each block.
#define BLOCK_BYTES (384 << 10)
#define LEAST_BLOCK_ROWS 48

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

struct lookup {
    float *out;
    const struct matrix *w;
    const int32_t *tokens;
};

static void look_up(const void *job, int begin, int end) {
    const struct lookup *l = job;
    for (int64_t row = begin; row < end; row++) {
        float *out = l->out + row * l->w->inputs;
        if (l->w->format == DENSE) unpack_dense(l->w, out, l->tokens[row]);
        else if (is_int8(l->w)) unpack_int8(l->w, out, l->tokens[row]);
        else unpack_widened(l->w, out, l->tokens[row]);
    }
}

void embed(float *out, const struct matrix *w, const int32_t *tokens, int rows) {
    run_tasks(look_up, &(struct lookup){out, w, tokens}, rows);
}

struct product {
    const struct matrix *w;
    float *y;
    const float *x;
    char *prepared;
    int rows, blocks;
};

static void prepare(const void *job, int begin, int end) {
    const struct product *p = job;
    for (int64_t row = begin * PREPARED_ROWS; row < MIN(end * PREPARED_ROWS, p->rows); row++)
        prepare_row(p->w, p->prepared + row * prepared_bytes(p->w), p->x + row * p->w->inputs);
}

static void multiply(const void *job, int begin, int end) {
    const struct product *p = job;
    const int groups = CEIL_DIV(p->w->outputs, GROUP_COLUMNS);
    const int64_t blocks = p->blocks;
    for (int task = begin; task < end; task++) {
        const int64_t block = task / groups, row = p->rows * block / blocks;
        multiply_block(p->w, p->y + row * p->w->outputs, p->prepared + row * prepared_bytes(p->w),
                       p->rows * (block + 1) / blocks - row, task % groups * GROUP_COLUMNS);
    }
}

void linear(float *y, float *x, const struct matrix *w, int rows) {
    const int height = MAX(LEAST_BLOCK_ROWS, MIN(BLOCK_ROWS, BLOCK_BYTES / prepared_bytes(w)));
    const int blocks = CEIL_DIV(rows, height);  // equally high, so that threads get equal work
    struct product job = {w, y, x, (char *)x, rows, blocks};  // floats are read where they are
    if (is_int8(w) || (w->format == DENSE && inputs_per_word() > 1)) {
        job.prepared = scratch(rows * prepared_bytes(w));
        run_tasks(prepare, &job, CEIL_DIV(rows, PREPARED_ROWS));
    }
    run_tasks(multiply, &job, blocks * CEIL_DIV(w->outputs, GROUP_COLUMNS));
}
