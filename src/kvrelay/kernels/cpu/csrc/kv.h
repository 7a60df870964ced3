// One layer of the KV pool. In a page, each head has its keys as [dim][token] and then its values
// as [token][dim], so that both halves of attention multiply a scalar by a contiguous vector.
#pragma once

#include "simd.h"

#if defined(KV_FLOAT16)
typedef half kv_item;
INLINE vec load_kv(const kv_item *p) { return load_half(p); }
INLINE kv_item to_kv(float x) { return to_half(x > 65504 ? 65504 : x < -65504 ? -65504 : x); }
#else
typedef float kv_item;
INLINE vec load_kv(const kv_item *p) { return load(p); }
INLINE kv_item to_kv(float x) { return x; }
#endif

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
