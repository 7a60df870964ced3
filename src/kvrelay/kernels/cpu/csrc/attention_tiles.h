// The two products of attention, for a few queries and a span of pages. Sums stay in registers,
// and each item of KV is widened once for all the queries.
#pragma once

#include "kv.h"

#define TILE_QUERIES 6
#define TILE_VECTORS 4

struct rows {
    float *items;
    int64_t stride;
};

INLINE float *row_of(struct rows rows, int row) { return rows.items + row * rows.stride; }

INLINE struct rows shifted(struct rows rows, int row, int column) {
    return (struct rows){row_of(rows, row) + column, rows.stride};
}

// The keys, or the values, of consecutive pages. Tokens count from the start of the first.
struct span {
    const kv_item *const *pages, *const *upcoming;  // as each is read, its like is prefetched
    int page_size, dim, from, to;
};

// `width` is less than LANES only where a page or a head is not a whole number of vectors.
INLINE vec load_items(const kv_item *p, int width) {
    if (width >= LANES) return load_kv(p);
    kv_item some[LANES] = {0};
    return load_kv(memcpy(some, p, width * sizeof *p));
}

typedef vec tile[TILE_QUERIES][TILE_VECTORS];

// `queries` and `vectors` are constants wherever these are inlined.
INLINE void add_products(tile sums, struct rows factors, int at, const vec *items, int queries,
                         int vectors) {
    UNROLL for (int q = 0; q < queries; q++) {
        vec factor = splat(row_of(factors, q)[at]);
        UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = fmadd(factor, items[v], sums[q][v]);
    }
}

INLINE void store_tile(struct rows out, tile sums, int queries, int vectors) {
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < vectors; v++) store(row_of(out, q) + v * LANES, sums[q][v]);
}

INLINE void score_tile(struct rows scores, struct rows in, const struct span *s, int token,
                       int queries, int vectors, int width) {
    const kv_item *keys[TILE_VECTORS], *upcoming[TILE_VECTORS];
    int page = token / s->page_size, within = token % s->page_size;
    UNROLL for (int v = 0; v < vectors; v++) {
        keys[v] = s->pages[page] + within;
        upcoming[v] = s->upcoming[page] + within;
        if ((within += LANES) == s->page_size) page++, within = 0;
    }
    tile sums;
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = splat(0);
    for (int64_t i = 0, at = 0; i < s->dim; i++, at += s->page_size) {
        vec items[TILE_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) {
            items[v] = load_items(keys[v] + at, width);
            __builtin_prefetch(upcoming[v] + at, 0, 2);
        }
        add_products(sums, in, i, items, queries, vectors);
    }
    store_tile(shifted(scores, 0, token), sums, queries, vectors);
}

INLINE void value_tile(struct rows out, struct rows weights, const struct span *s, int column,
                       int queries, int vectors, int width) {
    const int64_t size = s->page_size, dim = s->dim;
    out = shifted(out, 0, column);
    tile sums;
    UNROLL for (int q = 0; q < queries; q++)
        UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = load(row_of(out, q) + v * LANES);
    for (int64_t token = s->from, page = s->from / s->page_size; token < s->to; page++) {
        const kv_item *values = s->pages[page], *upcoming = s->upcoming[page];
        const int64_t stop = MIN(s->to, (page + 1) * size);
        for (int64_t at = (token - page * size) * dim + column; token < stop; token++, at += dim) {
            vec items[TILE_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) {
                items[v] = load_items(values + at + v * LANES, width);
                if (v * LANES * sizeof *values % 64 == 0)
                    __builtin_prefetch(upcoming + at + v * LANES, 0, 2);
            }
            add_products(sums, weights, token, items, queries, vectors);
        }
    }
    store_tile(out, sums, queries, vectors);
}

#define WIDE(queries) (queries * TILE_VECTORS <= ACCUMULATORS ? TILE_VECTORS : TILE_VECTORS / 2)

// Whole vectors are written, in order, so up to LANES scores on either side are overwritten.
INLINE void score_as(int queries, struct rows scores, struct rows in, const struct span *s) {
    const int size = s->page_size, wide = WIDE(queries);
    int token = s->from - s->from % size % LANES;
    if (size % LANES == 0) {
        for (; token + (wide - 1) * LANES < s->to; token += wide * LANES)
            score_tile(scores, in, s, token, queries, wide, LANES);
        for (; token + LANES < s->to; token += 2 * LANES)
            score_tile(scores, in, s, token, queries, 2, LANES);
    }
    for (int width; token < s->to; token += width) {
        width = MIN(LANES, size - token % size);
        score_tile(scores, in, s, token, queries, 1, width);
    }
}

INLINE void add_values_as(int queries, struct rows out, struct rows weights, const struct span *s) {
    const int wide = WIDE(queries);
    int i = 0;
    for (; i + wide * LANES <= s->dim; i += wide * LANES)
        value_tile(out, weights, s, i, queries, wide, LANES);
    for (; i + 2 * LANES <= s->dim; i += 2 * LANES)
        value_tile(out, weights, s, i, queries, 2, LANES);
    for (; i < s->dim; i += LANES) value_tile(out, weights, s, i, queries, 1, s->dim - i);
}

#define WITH_CONSTANT(queries, function, ...)            \
    switch (queries) {                                   \
        case 1: function(1, __VA_ARGS__); break;         \
        case 2: function(2, __VA_ARGS__); break;         \
        case 3: function(3, __VA_ARGS__); break;         \
        case 4: function(4, __VA_ARGS__); break;         \
        case 5: function(5, __VA_ARGS__); break;         \
        default: function(TILE_QUERIES, __VA_ARGS__);    \
    }

static void score(struct rows scores, struct rows in, const struct span *s, int queries) {
    WITH_CONSTANT(queries, score_as, scores, in, s)
}

static void add_values(struct rows out, struct rows weights, const struct span *s, int queries) {
    WITH_CONSTANT(queries, add_values_as, out, weights, s)
}
