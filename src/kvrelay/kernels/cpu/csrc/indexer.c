// The indexer of sparse attention: it scores every earlier token for a row, and keeps the best.
// As in latent_attention.c, a row's heads are the lanes of a vector.
#include "kv.h"
#include "threads.h"

#define STRIP 8     // tokens scored together
#define SPAN 256    // tokens in one task
#define FEW_ROWS 8  // up to here, threads share each row's spans instead of the rows

struct rotation {
    float *queries;
    const float *keys, *rotary;
    const struct kv_layer *cache;
    const int32_t *positions, *slots;
    int heads, width;
};

static void turn(float *x, const float *angles, int pairs) {
    for (int i = 0; i < pairs; i++) {
        const float first = x[i], second = x[pairs + i];
        x[i] = first * angles[i] - second * angles[pairs + i];
        x[pairs + i] = second * angles[i] + first * angles[pairs + i];
    }
}

static void rotate_rows(const void *job, int begin, int end) {
    const struct rotation *r = job;
    const int dim = r->cache->dim, size = r->cache->page_size;
    float key[dim];
    for (int64_t row = begin; row < end; row++) {
        const float *angles = r->rotary + (int64_t)r->positions[row] * r->width;
        for (int head = 0; head < r->heads; head++)
            turn(r->queries + (row * r->heads + head) * dim, angles, r->width / 2);
        const int slot = r->slots[row];
        if (slot < 0) continue;
        turn(memcpy(key, r->keys + row * dim, sizeof key), angles, r->width / 2);
        for (int i = 0; i < dim; i++)
            keys_of(r->cache, slot / size, 0)[slot % size * dim + i] = to_kv(key[i]);
    }
}

void store_index_keys(float *queries, const float *keys, const float *rotary,
                      const struct kv_layer *cache, const int32_t *positions, const int32_t *slots,
                      int rows, int heads, int width) {
    struct rotation job = {queries, keys, rotary, cache, positions, slots, heads, width};
    run_tasks(rotate_rows, &job, rows);
}

struct selection {
    int32_t *out;
    const float *queries, *weights;
    const struct kv_layer *cache;
    const int32_t *row_starts, *kv_lengths, *page_starts, *pages;
    int heads, top_k, first_key;
};

// Its `ranks` and `length` count from `first_key`.
struct row {
    const struct selection *s;
    const int32_t *pages;
    const vec *items;  // for each block of heads: their queries by dimension, then their weights
    uint32_t *ranks;
    int length;
};

// Unsigned numbers that are ordered as the floats are.
INLINE uint32_t rank_of(float score) {
    union { float score; uint32_t bits; } x = {score + 0.0f};  // -0 ties with 0
    return x.bits >> 31 ? ~x.bits : x.bits | 0x80000000u;
}

static void score_strip(const struct row *r, int start) {
    const struct kv_layer *cache = r->s->cache;
    const int dim = cache->dim, size = cache->page_size, count = MIN(STRIP, r->length - start);
    float keys[STRIP][dim];
    for (int t = 0; t < STRIP; t++) {
        const int token = r->s->first_key + start + MIN(t, count - 1);
        const kv_item *key = keys_of(cache, r->pages[token / size], 0) + token % size * dim;
        widen_kv(keys[t], key, key, dim);
    }
    vec scores[STRIP] = {0};
    for (int block = 0; block < CEIL_DIV(r->s->heads, LANES); block++) {
        const vec *items = r->items + block * (dim + 1);
        vec sums[STRIP] = {0};
        for (int i = 0; i < dim; i++)
            UNROLL for (int t = 0; t < STRIP; t++) sums[t] = fmadd(splat(keys[t][i]), items[i], sums[t]);
        UNROLL for (int t = 0; t < STRIP; t++)
            scores[t] = fmadd(greater(sums[t], splat(0)), items[dim], scores[t]);
    }
    for (int t = 0; t < count; t++) r->ranks[start + t] = rank_of(sum_lanes(scores[t]));
}

static void score_spans(const void *job, int begin, int end) {
    const struct row *r = job;
    for (int token = begin * SPAN; token < MIN(end * SPAN, r->length); token += STRIP)
        score_strip(r, token);
}

static int count_from(const uint32_t *ranks, int length, uint32_t least) {
    int count = 0;
    for (int i = 0; i < length; i++) count += ranks[i] >= least;
    return count;
}

static void select_row(const struct selection *s, int sequence, int64_t row) {
    const int dim = s->cache->dim, size = s->cache->page_size;
    const int stop = s->kv_lengths[sequence] - (s->row_starts[sequence + 1] - 1 - row);
    const int length = MAX(0, stop - s->first_key);
    const size_t item_bytes = CEIL_DIV(s->heads, LANES) * (dim + 1) * sizeof(vec);
    vec *items = scratch(item_bytes + length * sizeof(uint32_t));
    struct row r = {s, s->pages + s->page_starts[sequence], items, (void *)((char *)items + item_bytes), length};

    uint32_t cut = 0;  // the rank of the last token that is kept, found bit by bit
    int ties = length;
    if (length <= s->top_k) {
        memset(r.ranks, 0, length * sizeof(uint32_t));
    } else {
        memset(items, 0, item_bytes);
        for (int head = 0; head < s->heads; head++) {
            vec *own = items + head / LANES * (dim + 1);
            const float *query = s->queries + (row * s->heads + head) * dim;
            for (int i = 0; i < dim; i++) own[i][head % LANES] = query[i];
            own[dim][head % LANES] = s->weights[row * s->heads + head];
        }
        run_tasks(score_spans, &r, CEIL_DIV(length, SPAN));  // alone, if the threads have other rows
        for (uint32_t bit = 1u << 31; bit; bit >>= 1)
            if (count_from(r.ranks, length, cut | bit) >= s->top_k) cut |= bit;
        ties = s->top_k - (cut == UINT32_MAX ? 0 : count_from(r.ranks, length, cut + 1));
    }
    int32_t *out = s->out + row * s->top_k, kept = 0;
    for (int i = 0, token = s->first_key; i < length; i++, token++)
        if (r.ranks[i] > cut || (r.ranks[i] == cut && ties-- > 0))
            out[kept++] = r.pages[token / size] * size + token % size;
    while (kept < s->top_k) out[kept++] = -1;
}

static void select_rows(const void *job, int begin, int end) {
    const struct selection *s = job;
    for (int row = begin, sequence = 0; row < end; row++) {
        while (row >= s->row_starts[sequence + 1]) sequence++;
        select_row(s, sequence, row);
    }
}

void select_tokens(int32_t *out, const float *queries, const float *weights,
                   const struct kv_layer *cache, const int32_t *row_starts,
                   const int32_t *kv_lengths, const int32_t *page_starts, const int32_t *pages,
                   int rows, int heads, int top_k, int first_key) {
    struct selection job = {out,        queries,     weights, cache, row_starts,
                            kv_lengths, page_starts, pages,   heads, top_k, first_key};
    if (rows <= FEW_ROWS) select_rows(&job, 0, rows);
    else run_tasks(select_rows, &job, rows);
}
