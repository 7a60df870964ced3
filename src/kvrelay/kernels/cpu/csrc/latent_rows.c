// What comes before and after latent attention: a matrix for each head, and the write to the pool.
#include "kv.h"
#include "matmul.h"
#include "threads.h"

struct per_head {
    float *y;
    const float *x;
    const struct matrix *matrices;
    int rows, heads, head_width;
};

static void multiply_heads(const void *job, int begin, int end) {
    const struct per_head *p = job;
    const int blocks = CEIL_DIV(p->rows, BLOCK_ROWS), outputs = p->matrices->outputs;
    const size_t row_bytes = prepared_bytes(p->matrices);
    float *results = scratch(BLOCK_ROWS * (sizeof(float) * outputs + row_bytes));
    char *prepared = (char *)(results + BLOCK_ROWS * outputs);
    for (int task = begin; task < end; task++) {
        const int64_t head = task / blocks, first = task % blocks * BLOCK_ROWS;
        const int rows = MIN(BLOCK_ROWS, p->rows - first);
        for (int r = 0; r < rows; r++)
            prepare_row(p->matrices + head, prepared + r * row_bytes,
                        p->x + ((first + r) * p->heads + head) * p->head_width);
        for (int column = 0; column < outputs; column += GROUP_COLUMNS)
            multiply_block(p->matrices + head, within(results, p->matrices, 0, column), prepared,
                           rows, column);
        for (int r = 0; r < rows; r++)
            memcpy(p->y + ((first + r) * p->heads + head) * outputs, results + r * outputs,
                   sizeof(float) * outputs);
    }
}

void per_head_linear(float *y, const float *x, const struct matrix *matrices, int rows, int heads,
                     int head_width) {
    struct per_head job = {y, x, matrices, rows, heads, head_width};
    run_tasks(multiply_heads, &job, heads * CEIL_DIV(rows, BLOCK_ROWS));
}

struct compression {
    float *rotated;
    const float *queries, *compressed, *gain, *rotary;
    const struct kv_layer *kv;
    const int32_t *positions, *slots;
    int heads, head_width, rank, interleaved;
    float eps;
};

static void turn(float *restrict out, const float *x, const float *angles, int pairs,
                 int interleaved) {
    const float *cosines = angles, *sines = angles + pairs;
    for (int i = 0; i < pairs; i++) {
        float first = x[interleaved ? 2 * i : i], second = x[interleaved ? 2 * i + 1 : pairs + i];
        out[i] = first * cosines[i] - second * sines[i];
        out[pairs + i] = second * cosines[i] + first * sines[i];
    }
}

static void store_rows(const void *job, int begin, int end) {
    const struct compression *c = job;
    const int dim = c->kv->dim, rank = c->rank, width = dim - rank, page_size = c->kv->page_size;
    float key[width];
    for (int64_t row = begin; row < end; row++) {
        const float *angles = c->rotary + (int64_t)c->positions[row] * width;
        for (int64_t head = row * c->heads; head < (row + 1) * c->heads; head++)
            turn(c->rotated + head * width, c->queries + (head + 1) * c->head_width - width, angles,
                 width / 2, c->interleaved);
        if (c->slots[row] < 0) continue;

        const float *latent = c->compressed + row * dim;
        vec squares = splat(0);
        for (int i = 0; i < rank; i += LANES) {
            vec v = load_some(latent + i, rank - i, 0);
            squares = fmadd(v, v, squares);
        }
        const float scale = 1 / sqrtf(sum_lanes(squares) / rank + c->eps);
        turn(key, latent + rank, angles, width / 2, c->interleaved);
        const int page = c->slots[row] / page_size, token = c->slots[row] % page_size;
        kv_item *to = keys_of(c->kv, page, 0) + token * dim;
        for (int i = 0; i < rank; i++) to[i] = to_kv(latent[i] * scale * c->gain[i]);
        for (int i = 0; i < width; i++) to[rank + i] = to_kv(key[i]);
    }
}

void store_latents(float *rotated, const float *queries, const float *compressed, const float *gain,
                   const float *rotary, const struct kv_layer *kv, const int32_t *positions,
                   const int32_t *slots, int rows, int heads, int head_width, int rank,
                   int interleaved, float eps) {
    struct compression job = {rotated, queries, compressed, gain, rotary,      kv, positions,
                              slots,   heads,   head_width, rank, interleaved, eps};
    run_tasks(store_rows, &job, rows);
}
