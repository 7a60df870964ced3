// Latent attention in absorbed form. All heads read the same entries, so the heads of one row are
// the lanes of a vector, and each entry is a scalar that serves as both key and value.
//
// A row's tokens are cut into spans at absolute positions. Spans are summed on their own, by any
// thread, and then folded in order, so a row's result depends on nothing else in its step.
#include "kv.h"
#include "threads.h"

#define STRIP 8     // tokens between two updates of the running softmax
#define SPAN 256    // tokens in one task
#define WAVE 32     // spans whose sums are held at once
#define FEW_ROWS 8  // up to here, threads share each row's spans instead of the rows

struct latent_attention {
    float *out;
    const float *absorbed, *rotated;
    const struct kv_layer *kv;
    const int32_t *row_starts, *kv_lengths, *page_starts, *pages, *selected;
    int top_k, heads, rank, first_key;
    float scale;
};

struct sums {
    vec peak, total, weighted[];  // as many as the rank
};

// LANES heads of one row. Its tokens count from `first_key`.
struct query {
    const struct latent_attention *a;
    const int32_t *pages;
    const vec *items;
    char *span_sums;
    int length, first_span;
    const int32_t *slots;  // under sparse attention, its only tokens
};

INLINE size_t sums_bytes(int rank) { return sizeof(struct sums) + rank * sizeof(vec); }

INLINE void clear(struct sums *s, int rank) {
    memset(s, 0, sums_bytes(rank));
    s->peak = splat(-1e30f);
}

INLINE const kv_item *entry(const struct query *q, int token) {
    const struct kv_layer *kv = q->a->kv;
    const int at = q->slots ? q->slots[token] : token + q->a->first_key;
    const int block = at / kv->page_size;
    return keys_of(kv, q->slots ? block : q->pages[block], 0) + at % kv->page_size * kv->dim;
}

static void add_strip(const struct query *q, struct sums *s, int start) {
    const int dim = q->a->kv->dim, rank = q->a->rank, count = MIN(STRIP, q->length - start);
    float entries[STRIP][dim];
    for (int t = 0; t < count; t++) {
        const int upcoming = MIN(start + t + STRIP, q->length - 1);
        widen_kv(entries[t], entry(q, start + t), entry(q, upcoming), dim);
    }
    for (int t = count; t < STRIP; t++) memset(entries[t], 0, sizeof entries[t]);

    vec weights[STRIP] = {0}, peak = s->peak;
    for (int i = 0; i < dim; i++)
        UNROLL for (int t = 0; t < STRIP; t++)
            weights[t] = fmadd(splat(entries[t][i]), q->items[i], weights[t]);
    UNROLL for (int t = 0; t < STRIP; t++) {
        if (t >= count) weights[t] = splat(-INFINITY);
        peak = greater(weights[t], peak);
    }
    const vec decay = exp_lanes(s->peak - peak);
    s->peak = peak;
    s->total *= decay;
    UNROLL for (int t = 0; t < STRIP; t++) s->total += weights[t] = exp_lanes(weights[t] - peak);
    for (int i = 0; i < rank; i++) {
        vec sum = s->weighted[i] * decay;
        UNROLL for (int t = 0; t < STRIP; t++) sum = fmadd(splat(entries[t][i]), weights[t], sum);
        s->weighted[i] = sum;
    }
}

static void sum_spans(const void *job, int begin, int end) {
    const struct query *q = job;
    for (int span = begin; span < end; span++) {
        struct sums *s = (struct sums *)(q->span_sums + span * sums_bytes(q->a->rank));
        const int start = (q->first_span + span) * SPAN, stop = MIN(start + SPAN, q->length);
        clear(s, q->a->rank);
        for (int token = start; token < stop; token += STRIP) add_strip(q, s, token);
    }
}

static void fold(struct sums *all, const struct sums *span, int rank) {
    const vec peak = greater(span->peak, all->peak);
    const vec kept = exp_lanes(all->peak - peak), added = exp_lanes(span->peak - peak);
    all->peak = peak;
    all->total = fmadd(span->total, added, all->total * kept);
    for (int i = 0; i < rank; i++)
        all->weighted[i] = fmadd(span->weighted[i], added, all->weighted[i] * kept);
}

static void attend_heads(const struct latent_attention *a, int sequence, int row, int first_head) {
    const int dim = a->kv->dim, rank = a->rank, heads = MIN(LANES, a->heads - first_head);
    const int64_t first = (int64_t)row * a->heads + first_head;
    vec *items = scratch(dim * sizeof(vec) + (1 + WAVE) * sums_bytes(rank));
    struct sums *all = (struct sums *)(items + dim);
    struct query q = {a, a->pages + a->page_starts[sequence], items, (char *)all + sums_bytes(rank),
                      a->kv_lengths[sequence] - (a->row_starts[sequence + 1] - 1 - row)};
    q.length = MAX(0, q.length - a->first_key);
    if (a->selected) {
        q.slots = a->selected + (int64_t)row * a->top_k;
        q.length = MIN(q.length, a->top_k);
    }

    memset(items, 0, dim * sizeof(vec));
    for (int head = 0; head < heads; head++) {
        const float *absorbed = a->absorbed + (first + head) * rank;
        const float *rotated = a->rotated + (first + head) * (dim - rank);
        for (int i = 0; i < rank; i++) items[i][head] = absorbed[i] * a->scale;
        for (int i = rank; i < dim; i++) items[i][head] = rotated[i - rank] * a->scale;
    }
    clear(all, rank);
    for (const int spans = CEIL_DIV(q.length, SPAN); q.first_span < spans; q.first_span += WAVE) {
        const int count = MIN(WAVE, spans - q.first_span);
        run_tasks(sum_spans, &q, count);  // on this thread alone, if the threads have other rows
        for (int span = 0; span < count; span++)
            fold(all, (struct sums *)(q.span_sums + span * sums_bytes(rank)), rank);
    }
    if (q.length > 0)
        for (int i = 0; i < rank; i++) all->weighted[i] /= all->total;
    for (int head = 0; head < heads; head++)
        for (int i = 0; i < rank; i++) a->out[(first + head) * rank + i] = all->weighted[i][head];
}

static void attend_rows(const void *job, int begin, int end) {
    const struct latent_attention *a = job;
    const int blocks = CEIL_DIV(a->heads, LANES);
    for (int task = begin, sequence = 0; task < end; task++) {
        while (task / blocks >= a->row_starts[sequence + 1]) sequence++;
        attend_heads(a, sequence, task / blocks, task % blocks * LANES);
    }
}

void latent_attention(float *out, const float *absorbed, const float *rotated,
                      const struct kv_layer *kv, const int32_t *row_starts,
                      const int32_t *kv_lengths, const int32_t *page_starts, const int32_t *pages,
                      const int32_t *selected, int top_k, int sequences, int heads, int rank,
                      int first_key, float scale) {
    struct latent_attention job = {out,   absorbed, rotated, kv,    row_starts, kv_lengths, page_starts,
                                   pages, selected, top_k,   heads, rank,       first_key,  scale};
    const int rows = row_starts[sequences], tasks = rows * CEIL_DIV(heads, LANES);
    int64_t tokens = 0;
    for (int i = 0; i < sequences; i++) tokens += kv_lengths[i];
    if (rows <= FEW_ROWS && tokens > tasks * SPAN)
        attend_rows(&job, 0, tasks);
    else
        run_tasks(attend_rows, &job, tasks);
}
