// Rotary positions, and the write of each row's keys and values into the pool.
#include "kv.h"
#include "threads.h"

struct rotation {
    float *queries;
    const float *qkv, *rotary;
    const struct kv_layer *kv;
    const int32_t *positions, *slots;
    int heads, width;  // the first `width` of a head's dimensions rotate
};

static void rotate(float *restrict out, const float *head, const float *angles, int width,
                   int dim) {
    const int pairs = width / 2;
    const float *cosines = angles, *sines = angles + pairs;
    for (int i = 0; i < pairs; i++) {
        out[i] = head[i] * cosines[i] - head[pairs + i] * sines[i];
        out[pairs + i] = head[pairs + i] * cosines[i] + head[i] * sines[i];
    }
    for (int i = width; i < dim; i++) out[i] = head[i];
}

static void rotate_rows(const void *job, int begin, int end) {
    const struct rotation *r = job;
    const struct kv_layer *kv = r->kv;
    const int dim = kv->dim, page_size = kv->page_size, width = r->width;
    float key[dim];
    kv_item narrowed[dim];
    for (int64_t row = begin; row < end; row++) {
        const float *angles = r->rotary + (int64_t)r->positions[row] * width;
        const float *queries = r->qkv + row * (r->heads + 2 * kv->kv_heads) * dim;
        const float *keys = queries + r->heads * dim, *values = keys + kv->kv_heads * dim;
        for (int head = 0; head < r->heads; head++)
            rotate(r->queries + (row * r->heads + head) * dim, queries + head * dim, angles, width,
                   dim);
        if (r->slots[row] < 0) continue;

        int page = r->slots[row] / page_size, token = r->slots[row] % page_size;
        for (int head = 0; head < kv->kv_heads; head++) {
            kv_item *key_to = keys_of(kv, page, head) + token;
            kv_item *value_to = values_of(kv, page, head) + token * dim;
            rotate(key, keys + head * dim, angles, width, dim);
            if (fits(key, dim) && fits(values + head * dim, dim)) {
                narrow(value_to, values + head * dim, dim);
            } else {
                // Every row that sees this token becomes NaN, which fails its request. A NaN value
                // would also reach the rows before it, through their weights of zero, and their
                // pages may be shared.
                key[0] = NAN;
                memset(value_to, 0, dim * sizeof *value_to);
            }
            narrow(narrowed, key, dim);
            for (int i = 0; i < dim; i++) key_to[i * page_size] = narrowed[i];
        }
    }
}

void rotate_and_store(float *queries, const float *qkv, const float *rotary,
                      const struct kv_layer *kv, const int32_t *positions, const int32_t *slots,
                      int rows, int heads, int width) {
    struct rotation job = {queries, qkv, rotary, kv, positions, slots, heads, width};
    run_tasks(rotate_rows, &job, rows);
}
