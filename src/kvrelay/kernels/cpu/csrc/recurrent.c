// Recurrent layers, token by token: see kernels/recurrent.py for the arithmetic.
#include "activations.h"
#include "threads.h"

#define CELL_COLUMNS 16  // as in cache_layout.py
#define CELL_VECTORS (CELL_COLUMNS / LANES)
#define CHAINS 4  // independent sums, so that an addition does not wait for the last
#define LENGTH_EPS 1e-6f

struct move {  // `StateMove` in step_arrays.py
    int32_t source, live, kept_rows, snapshot, snapshot_rows;
};

struct states {  // `States` in recurrent.py
    float *memory;
    int64_t page_items;
    const int32_t *cells, *pages;
    const struct move *moves;
    const int32_t *row_starts;
    int sequences, cell_count;
};

INLINE float *cell_of(const struct states *s, int state, int cell) {
    if (state < 0) return NULL;
    return s->memory + s->pages[state + s->cells[2 * cell]] * s->page_items + s->cells[2 * cell + 1];
}

struct convolution {
    float *out;
    const float *x, *weights, *bias;
    const struct states *states;
    int width, channels, taps, gated;
};

// One vector of channels, from `at` within `cell`, through all of a sequence's rows.
static void convolve_lanes(const struct convolution *c, int sequence, int cell, int at) {
    const struct states *s = c->states;
    const struct move move = s->moves[sequence];
    const int cell_width = c->channels / s->cell_count, count = cell_width - at, past = c->taps - 1;
    const int channel = cell * cell_width + at, rows = s->row_starts[sequence + 1] - s->row_starts[sequence];
    const float *source = cell_of(s, move.source, cell);
    float *live = cell_of(s, move.live, cell), *snapshot = cell_of(s, move.snapshot, cell);
    vec inputs[c->taps], weights[c->taps];
    for (int tap = 0; tap < c->taps; tap++)
        weights[tap] = load_some(c->weights + tap * c->channels + channel, count, 0);
    for (int tap = 0; tap < past; tap++)
        inputs[tap] = source ? load_some(source + tap * cell_width + at, count, 0) : splat(0);
    const vec bias = c->bias ? load_some(c->bias + channel, count, 0) : splat(0);

    for (int done = 0;; done++) {
        for (int tap = 0; live && done == move.kept_rows && tap < past; tap++)
            store_some(live + tap * cell_width + at, inputs[tap], count);
        for (int tap = 0; snapshot && done == move.snapshot_rows && tap < past; tap++)
            store_some(snapshot + tap * cell_width + at, inputs[tap], count);
        if (done == rows) return;

        const int64_t row = s->row_starts[sequence] + done;
        const float *x = c->x + row * c->width + channel;
        inputs[past] = load_some(x, count, 0);
        if (c->gated) inputs[past] *= load_some(x + 2 * c->channels, count, 0);
        vec sum = bias;
        for (int tap = 0; tap < c->taps; tap++) sum = fmadd(inputs[tap], weights[tap], sum);
        sum = c->gated ? sum * load_some(x + c->channels, count, 0) : activated(sum, SILU);
        store_some(c->out + row * c->channels + channel, sum, count);
        for (int tap = 0; tap < past; tap++) inputs[tap] = inputs[tap + 1];
    }
}

static void convolve_cells(const void *job, int begin, int end) {
    const struct convolution *c = job;
    const int cells = c->states->cell_count;
    for (int task = begin; task < end; task++)
        for (int at = 0; at < c->channels / cells; at += LANES)
            convolve_lanes(c, task / cells, task % cells, at);
}

void convolve(float *out, const float *x, const float *weights, const float *bias,
              const struct states *states, int width, int channels, int taps, int gated) {
    struct convolution job = {out, x, weights, bias, states, width, channels, taps, gated};
    run_tasks(convolve_cells, &job, states->sequences * states->cell_count);
}

struct scan {
    float *out;
    const float *qkv, *x, *rates, *step_bias, *skip;
    const struct states *states;
    int width, heads, key_heads, key_dim, value_dim;
    float min_step, max_step;
};

// What one row does to all cells of one head.
struct factors {
    float decay, recalled, written, read;
};

INLINE float exponential(float x) { return exp_lanes(splat(x))[0]; }

INLINE float inverse_length(const float *x, int count) {
    vec squares = splat(0);
    for (int i = 0; i < count; i += LANES) {
        vec v = load_some(x + i, count - i, 0);
        squares = fmadd(v, v, squares);
    }
    return 1 / sqrtf(sum_lanes(squares) + LENGTH_EPS);
}

static struct factors factors_of(const struct scan *p, int64_t row, int head, const float *query,
                                 const float *key) {
    const float *steps = p->x + (row + 1) * p->width - p->heads;
    float step = steps[head] + p->step_bias[head];
    step = step > 20 ? step : log1pf(exponential(step));
    step = step < p->min_step ? p->min_step : step > p->max_step ? p->max_step : step;
    float decay = exponential(-p->rates[head] * step);
    if (decay < 1e-20f) decay = 0;  // its products would be subnormal, and slow
    if (p->skip) return (struct factors){decay, 0, step, 1};
    const float beta = 1 / (1 + exponential(-steps[head - p->heads]));
    const float to_unit = inverse_length(key, p->key_dim);
    const float read = inverse_length(query, p->key_dim) / sqrtf(p->key_dim);
    return (struct factors){decay, decay * to_unit, beta * to_unit, read};
}

#define EACH_CHAIN UNROLL for (int chain = 0; chain < CHAINS; chain++)
#define EACH_VECTOR UNROLL for (int v = 0; v < CELL_VECTORS; v++)

// One row: the cell `from` becomes `to`, which may be the same. `values` become the row's results.
INLINE void update_cell(float *to, const float *from, const float *query, const float *key,
                        vec *values, struct factors f, int key_dim, int is_delta) {
    vec sums[CHAINS][CELL_VECTORS] = {0};
    if (is_delta) {
        for (int first = 0; first < key_dim; first += CHAINS) EACH_CHAIN {
            const int i = first + chain;
            if (i < key_dim) EACH_VECTOR sums[chain][v] =
                fmadd(load(from + i * CELL_COLUMNS + v * LANES), splat(key[i]), sums[chain][v]);
        }
        EACH_VECTOR values[v] -= (sums[0][v] + sums[1][v] + (sums[2][v] + sums[3][v])) * f.recalled;
    }
    vec written[CELL_VECTORS];
    EACH_VECTOR written[v] = values[v] * f.written;
    EACH_CHAIN EACH_VECTOR sums[chain][v] = splat(0);
    for (int first = 0; first < key_dim; first += CHAINS) EACH_CHAIN {
        const int i = first + chain;
        if (i >= key_dim) break;
        const vec k = splat(key[i]), q = splat(query[i]);
        EACH_VECTOR {
            const int at = i * CELL_COLUMNS + v * LANES;
            const vec updated = fmadd(k, written[v], load(from + at) * f.decay);
            store(to + at, updated);
            sums[chain][v] = fmadd(updated, q, sums[chain][v]);
        }
    }
    EACH_VECTOR values[v] = (sums[0][v] + sums[1][v] + (sums[2][v] + sums[3][v])) * f.read;
}

// A cell stays in the L1 cache while all of its sequence's rows go through it.
static void scan_head(const struct scan *p, int sequence, int head) {
    const struct states *s = p->states;
    const struct move move = s->moves[sequence];
    const int64_t first_row = s->row_starts[sequence], keys = p->key_heads * p->key_dim;
    const int64_t stride = 2 * keys + p->heads * p->value_dim;
    const int rows = s->row_starts[sequence + 1] - first_row, cells = s->cell_count / p->heads;
    const size_t cell_bytes = sizeof(float) * p->key_dim * CELL_COLUMNS;
    float *spare = scratch(cell_bytes + rows * sizeof(struct factors));
    struct factors *factors = (void *)((char *)spare + cell_bytes);
    const float *rows_in = p->qkv + first_row * stride;
    const float *queries = rows_in + head / (p->heads / p->key_heads) * p->key_dim;
    for (int r = 0; r < rows; r++) {
        const float *query = queries + r * stride;
        factors[r] = factors_of(p, first_row + r, head, query, query + keys);
    }

    for (int part = 0; part < cells; part++) {
        const int cell = head * cells + part, count = p->value_dim - part * CELL_COLUMNS;
        const int column = head * p->value_dim + part * CELL_COLUMNS;
        float *live = cell_of(s, move.live, cell), *snapshot = cell_of(s, move.snapshot, cell);
        const float *state = cell_of(s, move.source, cell);
        if (!state) state = memset(spare, 0, cell_bytes);
        if (live && state != live && !move.kept_rows) memcpy(live, state, cell_bytes);
        for (int r = 0;; r++) {
            if (snapshot && r == move.snapshot_rows) memcpy(snapshot, state, cell_bytes);
            if (r == rows) break;
            const float *query = queries + r * stride, *x = rows_in + r * stride + 2 * keys + column;
            float *next = r < move.kept_rows ? live : spare;
            float *out = p->out + (first_row + r) * p->heads * p->value_dim + column;
            vec given[CELL_VECTORS], values[CELL_VECTORS];
            EACH_VECTOR given[v] = values[v] = load_some(x + v * LANES, count - v * LANES, 0);
            update_cell(next, state, query, query + keys, values, factors[r], p->key_dim, !p->skip);
            EACH_VECTOR {
                if (p->skip) values[v] = fmadd(given[v], splat(p->skip[head]), values[v]);
                store_some(out + v * LANES, values[v], count - v * LANES);
            }
            state = next;
        }
    }
}

static void scan_heads(const void *job, int begin, int end) {
    const struct scan *p = job;
    for (int task = begin; task < end; task++) scan_head(p, task / p->heads, task % p->heads);
}

void scan(float *out, const float *qkv, const float *x, const float *rates, const float *step_bias,
          const float *skip, const struct states *states, int width, int heads, int key_heads,
          int key_dim, int value_dim, float min_step, float max_step) {
    struct scan job = {out,   qkv,   x,         rates,   step_bias, skip,     states,
                       width, heads, key_heads, key_dim, value_dim, min_step, max_step};
    run_tasks(scan_heads, &job, states->sequences * heads);
}
