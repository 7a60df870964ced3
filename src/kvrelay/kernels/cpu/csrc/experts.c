// Experts as one grouped product: a step's (row, choice) pairs are sorted by expert, so that each
// chosen expert's weights are streamed once, and the others' never.
//
// A product does not depend on the rows beside it, and a row's results are summed in the order of
// its choices, so the sorting changes no bit.
#include "matmul.h"
#include "simd.h"
#include "threads.h"

#define ELSEWHERE -1

// Expert e of the `count` from `first` gets the places from starts[e] to starts[e + 1]. `places`
// says where each pair went, and `sources` which row each place holds.
void sort_by_expert(int32_t *places, int32_t *sources, int32_t *starts, const int32_t *chosen,
                    int rows, int top_k, int first, int count) {
    const int pairs = rows * top_k;
    memset(starts, 0, sizeof *starts * (count + 1));
    for (int pair = 0; pair < pairs; pair++) {
        int expert = chosen[pair] - first;
        places[pair] = expert >= 0 && expert < count ? starts[expert + 1]++ : ELSEWHERE;
    }
    for (int expert = 0; expert < count; expert++) starts[expert + 1] += starts[expert];
    for (int pair = 0; pair < pairs; pair++) {
        if (places[pair] == ELSEWHERE) continue;
        places[pair] += starts[chosen[pair] - first];
        sources[places[pair]] = pair / top_k;
    }
}

struct block {
    const struct matrix *matrix;
    int first, rows;
};

struct grouped {
    float *y;
    const float *x;
    const int32_t *sources;
    struct block *blocks;
    const struct matrix **matrix_of;  // each place
    char *prepared;
    size_t row_bytes;
    int inputs, outputs;
};

static void prepare_places(const void *job, int begin, int end) {
    const struct grouped *g = job;
    for (int64_t place = begin; place < end; place++) {
        const float *x = g->x + (g->sources ? g->sources[place] : place) * g->inputs;
        prepare_row(g->matrix_of[place], g->prepared + place * g->row_bytes, x);
    }
}

static void multiply_blocks(const void *job, int begin, int end) {
    const struct grouped *g = job;
    const int groups = CEIL_DIV(g->outputs, GROUP_COLUMNS);
    for (int task = begin; task < end; task++) {
        const struct block b = g->blocks[task / groups];
        const int column = task % groups * GROUP_COLUMNS;
        multiply_block(b.matrix, within(g->y, b.matrix, b.first, column),
                       g->prepared + b.first * g->row_bytes, b.rows, column);
    }
}

// `y` has a row for each place. So has `x`, if `sources` is null.
void grouped_linear(float *y, const float *x, const struct matrix *matrices, const int32_t *starts,
                    const int32_t *sources, int count) {
    const int places = starts[count];
    if (places == 0) return;
    struct grouped g = {y, x, sources, .row_bytes = prepared_bytes(matrices),
                        .inputs = matrices->inputs, .outputs = matrices->outputs};
    const size_t all_rows = CEIL_DIV(places * g.row_bytes, 64) * 64;
    g.prepared = scratch(all_rows + places * (sizeof *g.blocks + sizeof *g.matrix_of));
    g.blocks = (struct block *)(g.prepared + all_rows);
    g.matrix_of = (const struct matrix **)(g.blocks + places);

    int blocks = 0;
    for (int expert = 0; expert < count; expert++) {
        const int stop = starts[expert + 1];
        for (int place = starts[expert]; place < stop; place++)
            g.matrix_of[place] = matrices + expert;
        for (int place = starts[expert]; place < stop; place += BLOCK_ROWS)
            g.blocks[blocks++] =
                (struct block){matrices + expert, place, MIN(BLOCK_ROWS, stop - place)};
    }
    run_tasks(prepare_places, &g, places);
    run_tasks(multiply_blocks, &g, blocks * CEIL_DIV(g.outputs, GROUP_COLUMNS));
}

struct scaling {
    float *x;
    const int32_t *places;
    const float *shares;
    int64_t width;
};

static void scale_pairs(const void *job, int begin, int end) {
    const struct scaling s = *(const struct scaling *)job;
    for (int pair = begin; pair < end; pair++) {
        if (s.places[pair] == ELSEWHERE) continue;
        float *x = s.x + s.places[pair] * s.width;
        for (int i = 0; i < s.width; i += LANES)
            store_some(x + i, load_some(x + i, s.width - i, 0) * s.shares[pair], s.width - i);
    }
}

// `x` has a row for each place, which is multiplied by its pair's share.
void scale_places(float *x, const int32_t *places, const float *shares, int pairs, int width) {
    run_tasks(scale_pairs, &(struct scaling){x, places, shares, width}, pairs);
}

struct mixture {
    float *out;
    const float *results, *shares, *shared, *shared_gate;
    const int32_t *places;
    int width, top_k;
};

static void add_scaled(float *restrict out, const float *x, float factor, int width) {
    for (int i = 0; i < width; i++) out[i] += factor * x[i];
}

static void combine_rows(const void *job, int begin, int end) {
    const struct mixture *m = job;
    const int64_t width = m->width;
    for (int64_t row = begin; row < end; row++) {
        float *out = memset(m->out + row * width, 0, sizeof(float) * width);
        for (int64_t pair = row * m->top_k; pair < (row + 1) * m->top_k; pair++)
            if (m->places[pair] != ELSEWHERE)
                add_scaled(out, m->results + m->places[pair] * width,
                           m->shares ? m->shares[pair] : 1, width);
        if (!m->shared) continue;
        float share = m->shared_gate ? 1 / (1 + exp_lanes(splat(-m->shared_gate[row]))[0]) : 1;
        add_scaled(out, m->shared + row * width, share, width);
    }
}

// `shares`, `shared` and `shared_gate` may be null.
void combine_experts(float *out, const float *results, const int32_t *places, const float *shares,
                     const float *shared, const float *shared_gate, int rows, int width,
                     int top_k) {
    struct mixture job = {out, results, shares, shared, shared_gate, places, width, top_k};
    run_tasks(combine_rows, &job, rows);
}
