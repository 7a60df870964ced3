// One layer of the KV pool. In a page, each head has its keys as [dim][token] and then its values
// as [token][dim], so that both halves of attention multiply a scalar by a contiguous vector.
#pragma once

#include "simd.h"

#if defined(KV_FLOAT16)
#define KV_OVERFLOW 65520.0f  // the least number that rounds to infinity
typedef half kv_item;
INLINE vec load_kv(const kv_item *p) { return load_half(p); }
INLINE kv_item to_kv(float x) { return to_half(fabsf(x) < KV_OVERFLOW ? x : NAN); }

#elif defined(KV_FLOAT8_E4M3FN) || defined(KV_FLOAT8_E5M2)
#if defined(KV_FLOAT8_E4M3FN)
enum { FRACTION_BITS = 3, BIAS = 7, LARGEST = 448 };
#else
enum { FRACTION_BITS = 2, BIAS = 15, LARGEST = 57344 };
#endif
#define KV_OVERFLOW INFINITY  // finite numbers saturate
typedef uint8_t kv_item;
typedef int8_t byte_lanes __attribute__((vector_size(LANES)));
typedef int16_t short_lanes __attribute__((vector_size(2 * LANES)));

// With its fields moved to a half's places, a byte is that half but for the exponent's bias.
INLINE vec load_kv(const kv_item *p) {
    const int shift = 10 - FRACTION_BITS;
    byte_lanes bytes;
    memcpy(&bytes, p, sizeof bytes);
    short_lanes bits = __builtin_convertvector(bytes, short_lanes) * (int16_t)(1 << shift);
    bits &= (int16_t)(0x8000 | 0x7f << shift);
    half halves[LANES];
    memcpy(halves, &bits, sizeof bits);
    return load_half(halves) * (float)(1 << (15 - BIAS));
}

// Rounds to the nearest, ties to even, by counting steps of the spacing at x's exponent.
INLINE kv_item to_kv(float x) {
    if (isnan(x)) return 0x7f;
    union { float x; int32_t bits; } size = {MIN(fabsf(x), LARGEST)}, per_step;
    int exponent = MAX(1 - BIAS, (size.bits >> 23) - 127);
    per_step.bits = (127 + FRACTION_BITS - exponent) << 23;
    int steps = (int)rintf(size.x * per_step.x);
    return (signbit(x) ? 0x80 : 0) | (((exponent + BIAS - 1) << FRACTION_BITS) + steps);
}

#else
#define KV_OVERFLOW INFINITY
typedef float kv_item;
INLINE vec load_kv(const kv_item *p) { return load(p); }
INLINE kv_item to_kv(float x) { return x; }
#endif

// False for NaN too.
INLINE int fits(const float *x, int count) {
    int all = 1;
    for (int i = 0; i < count; i++) all &= fabsf(x[i]) < KV_OVERFLOW;
    return all;
}

INLINE void narrow(kv_item *to, const float *x, int count) {
    int i = 0;
#if defined(KV_FLOAT16)
    for (; i + LANES <= count; i += LANES) store_half(to + i, load(x + i));
#endif
    for (; i < count; i++) to[i] = to_kv(x[i]);
}

INLINE void widen_kv(float *to, const kv_item *from, const kv_item *upcoming, int dim) {
    int i = 0;
    for (; i + LANES <= dim; i += LANES) {
        __builtin_prefetch(upcoming + i);
        store(to + i, load_kv(from + i));
    }
    if (i == dim) return;
    kv_item rest[LANES] = {0};
    store_some(to + i, load_kv(memcpy(rest, from + i, (dim - i) * sizeof *rest)), dim - i);
}

// Mirrored in library.py.
struct kv_layer {
    kv_item *items;
    int64_t page_stride, head_stride;
    int kv_heads, page_size, dim;
};

INLINE kv_item *keys_of(const struct kv_layer *kv, int page, int head) {
    return kv->items + page * kv->page_stride + head * kv->head_stride;
}

INLINE kv_item *values_of(const struct kv_layer *kv, int page, int head) {
    return keys_of(kv, page, head) + kv->page_size * kv->dim;
}

enum plane { KEYS, VALUES };

INLINE kv_item *plane_of(const struct kv_layer *kv, int page, int head, enum plane plane) {
    return plane == KEYS ? keys_of(kv, page, head) : values_of(kv, page, head);
}
