// Paged causal attention, reading the pool in place.
//
// Up to BLOCK queries that share a KV head (a GQA group, neighbouring rows, or both) go through the
// tokens together, a span at a time, so that each span comes from memory once. Every sum runs over
// absolute token positions in order, and a token that a query cannot see adds an exact zero, so a
// query's result does not depend on its block: prefill equals decode.
#include "attention_tiles.h"
#include "threads.h"

#define BLOCK (4 * TILE_QUERIES)
#define SPAN 128  // tokens, which stay in L1 while every tile of a block uses them

struct attention {
    float *out;
    const float *queries;
    const struct kv_layer *kv;
    const int32_t *row_starts, *kv_lengths, *page_starts, *pages;
    const float *slopes, *sinks;
    const int32_t *lookahead;
    int sequences, heads, window, is_chunked, first_key;
    float scale, soft_cap;
};

struct block {
    const int32_t *pages;
    int kv_head, count;
    int64_t offset[BLOCK];          // of each query, in `queries` and `out`
    int first[BLOCK], stop[BLOCK];  // the tokens that each sees; both only grow along the block
};

INLINE void hide(float *scores, ivec hidden) {
    store(scores, choose(hidden, splat(-INFINITY), load(scores)));
}

// Turn scores [first, stop) into weights, zero the rest of [from, to), and return their sum.
// A `sink` is one more score in that sum.
static float soften(float *scores, int from, int to, int first, int stop, float soft_cap,
                    float slope, const float *sink) {
    from -= from % LANES;
    to = CEIL_DIV(to, LANES) * LANES;
    if (soft_cap > 0)
        for (int i = from; i < to; i += LANES)
            store(scores + i, soft_cap * tanh_lanes(load(scores + i) / soft_cap));
    if (slope > 0)
        for (int i = first; i < stop; i++) scores[i] -= slope * (stop - 1 - i);
    for (int i = from; i < first; i += LANES) hide(scores + i, lane_numbers() + i < first);
    for (int i = stop - stop % LANES; i < to; i += LANES)
        hide(scores + i, lane_numbers() + i >= stop);
    float peak = largest(scores + from, to - from);
    if (sink) peak = MAX(peak, *sink);
    vec total = splat(0);
    for (int i = from; i < to; i += LANES) {
        vec weights = exp_lanes(load(scores + i) - peak);
        store(scores + i, weights);
        total += weights;
    }
    return sum_lanes(total) + (sink ? exp_lanes(splat(*sink - peak))[0] : 0);
}

// One half of attention, for every tile of a block: `in` and `out` have a row for each query.
static void sweep(const struct kv_layer *kv, const struct block *b, enum plane plane,
                  struct rows out, struct rows in) {
    const int head = b->kv_head, size = kv->page_size, span = MAX(1, SPAN / size);
    const int first_page = b->first[0] / size, stop_page = CEIL_DIV(b->stop[b->count - 1], size);
    for (int page = first_page; page < stop_page; page += span) {
        const int count = MIN(span, stop_page - page);
        const kv_item *own[SPAN], *upcoming[SPAN];
        for (int i = 0; i < count; i++) {
            const int later = page + i + span;
            // After the last keys come the first values.
            own[i] = upcoming[i] = plane_of(kv, b->pages[page + i], head, plane);
            if (later < stop_page) upcoming[i] = plane_of(kv, b->pages[later], head, plane);
            else if (plane == KEYS) upcoming[i] = values_of(kv, b->pages[first_page + i], head);
        }
        for (int q = 0; q < b->count; q += TILE_QUERIES) {
            const int queries = MIN(TILE_QUERIES, b->count - q), start = page * size;
            const struct span s = {own, q == 0 ? upcoming : own, size, kv->dim,
                                   MAX(b->first[q] - start, 0),
                                   MIN(b->stop[q + queries - 1] - start, count * size)};
            if (s.from >= s.to) continue;
            if (plane == KEYS) score(shifted(out, q, start), shifted(in, q, 0), &s, queries);
            else add_values(shifted(out, q, 0), shifted(in, q, start), &s, queries);
        }
    }
}

static void attend(const struct attention *a, const struct block *b) {
    const int dim = a->kv->dim, count = b->count, dims = CEIL_DIV(dim, LANES) * LANES;
    // An odd number of cache lines, so that the rows do not compete for the same sets of L1.
    const int tokens = (CEIL_DIV(b->stop[count - 1] + a->kv->page_size + 2 * LANES, 16) | 1) * 16;
    const struct rows scores = {scratch(sizeof(float) * count * (tokens + 2 * dims)), tokens};
    const struct rows queries = {row_of(scores, count), dims};
    const struct rows sums = {row_of(queries, count), dims};
    float totals[BLOCK];

    for (int q = 0; q < count; q++)
        for (int i = 0; i < dim; i += LANES) {
            vec query = load_some(a->queries + b->offset[q] + i, dim - i, 0);
            store(row_of(queries, q) + i, query * a->scale);
        }
    sweep(a->kv, b, KEYS, scores, queries);

    for (int q = 0; q < count; q++) {
        const int tile = q - q % TILE_QUERIES, last = MIN(tile + TILE_QUERIES, count) - 1;
        const int head = a->slopes || a->sinks ? b->offset[q] / dim % a->heads : 0;
        const float slope = a->slopes ? a->slopes[head] : 0;
        totals[q] = soften(row_of(scores, q), b->first[tile], b->stop[last], b->first[q],
                           b->stop[q], a->soft_cap, slope, a->sinks ? a->sinks + head : NULL);
    }

    memset(sums.items, 0, sizeof(float) * count * dims);
    sweep(a->kv, b, VALUES, sums, scores);
    for (int q = 0; q < count; q++)
        for (int i = 0; i < dim; i += LANES)
            store_some(a->out + b->offset[q] + i, load(row_of(sums, q) + i) / totals[q], dim - i);
}

INLINE int first_seen(const struct attention *a, int position) {
    if (!a->window) return 0;
    return a->is_chunked ? position - position % a->window : position + 1 - a->window;
}

// There is a task for each KV head of each row. The first of a run of rows does the whole run.
static void attend_rows(const void *job, int begin, int end) {
    const struct attention *a = job;
    const int rows = a->row_starts[a->sequences], dim = a->kv->dim;
    const int group = a->heads / a->kv->kv_heads, run = MAX(1, BLOCK / group);
    for (int task = begin, sequence = 0; task < end; task++) {
        int kv_head = task / rows, row = task % rows;
        if (row == 0) sequence = 0;
        while (row >= a->row_starts[sequence + 1]) sequence++;
        if ((row - a->row_starts[sequence]) % run) continue;

        int end_row = a->row_starts[sequence + 1], length = a->kv_lengths[sequence];
        int queries = MIN(run, end_row - row) * group;
        struct block block = {.pages = a->pages + a->page_starts[sequence], .kv_head = kv_head};
        for (int query = 0; query < queries; query++) {
            int64_t own_row = row + query / group;
            int64_t offset = (own_row * a->heads + kv_head * group + query % group) * dim;
            if (length == 0) {
                memset(a->out + offset, 0, sizeof(float) * dim);
                continue;
            }
            const int q = block.count++;
            block.offset[q] = offset;
            const int position = length - (end_row - own_row);
            block.first[q] = MAX(first_seen(a, position), a->first_key);
            block.stop[q] = position + 1 + (a->lookahead ? a->lookahead[own_row] : 0);
            if (block.count == BLOCK || query == queries - 1) {
                attend(a, &block);
                block.count = 0;
            }
        }
    }
}

// A `window` or `soft_cap` of 0 is none.
void attention(float *out, const float *queries, const struct kv_layer *kv,
               const int32_t *row_starts, const int32_t *kv_lengths, const int32_t *page_starts,
               const int32_t *pages, const float *slopes, const float *sinks,
               const int32_t *lookahead, int sequences, int heads, int window, int is_chunked,
               int first_key, float scale, float soft_cap) {
    struct attention job = {out,    queries,    kv,        row_starts, kv_lengths, page_starts,
                            pages,  slopes,     sinks,     lookahead,  sequences,  heads,
                            window, is_chunked, first_key, scale,      soft_cap};
    run_tasks(attend_rows, &job, kv->kv_heads * row_starts[sequences]);
}
