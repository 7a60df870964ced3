// Vectors of floats at the host's width, and the few operations that differ by instruction set.
//
// The build turns off contraction and fast-math, so every sum runs in the order written, and the
// only fused multiply-adds are the explicit ones. That is what makes results batch-invariant.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// ACCUMULATORS is how many vector registers a tile may keep its sums in.
#if defined(PORTABLE_LANES)
#define LANES PORTABLE_LANES
#define ACCUMULATORS 24
#elif defined(__AVX512F__)
#define ISA_AVX512
#define LANES 16
#define ACCUMULATORS 24
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define ISA_AVX2
#define LANES 8
#define ACCUMULATORS 12
#elif defined(__aarch64__)
#define ISA_NEON
#define LANES 4
#define ACCUMULATORS 24
#else
#define LANES 4
#define ACCUMULATORS 12
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE vec splat(float x) { return x - (vec){0}; }

#if defined(ISA_AVX512) || defined(ISA_AVX2)
#include <immintrin.h>
typedef uint16_t half;
INLINE half to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE float from_half(half x) { return _cvtsh_ss(x); }
#else
typedef _Float16 half;
INLINE half to_half(float x) { return (half)x; }
INLINE float from_half(half x) { return x; }
#endif

#if defined(ISA_AVX512)
INLINE vec fmadd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec load_half(const half *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((void *)p)); }
INLINE void store_half(half *p, vec v) { _mm256_storeu_si256((void *)p, _mm512_cvtps_ph(v, 0)); }
#elif defined(ISA_AVX2)
INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec load_half(const half *p) { return _mm256_cvtph_ps(_mm_loadu_si128((void *)p)); }
INLINE void store_half(half *p, vec v) { _mm_storeu_si128((void *)p, _mm256_cvtps_ph(v, 0)); }
#elif defined(ISA_NEON)
#include <arm_neon.h>
INLINE vec fmadd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec load_half(const half *p) { return vcvt_f32_f16(vld1_f16((const void *)p)); }
INLINE void store_half(half *p, vec v) { vst1_f16((void *)p, vcvt_f16_f32(v)); }
#else
INLINE vec fmadd(vec a, vec b, vec c) { return a * b + c; }
INLINE vec load_half(const half *p) {
    vec v;
    for (int lane = 0; lane < LANES; lane++) v[lane] = p[lane];
    return v;
}
INLINE void store_half(half *p, vec v) {
    for (int lane = 0; lane < LANES; lane++) p[lane] = v[lane];
}
#endif

INLINE vec load(const float *p) {
    vec v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void store(float *p, vec v) { memcpy(p, &v, sizeof v); }

// At most `count` floats; the other lanes are `fill`.
INLINE vec load_some(const float *p, int count, float fill) {
    if (count >= LANES) return load(p);
#if defined(ISA_AVX512)
    return _mm512_mask_loadu_ps(splat(fill), (1 << MAX(count, 0)) - 1, p);
#else
    vec v = splat(fill);
    for (int lane = 0; lane < count; lane++) v[lane] = p[lane];
    return v;
#endif
}

INLINE void store_some(float *p, vec v, int count) {
    if (count >= LANES) store(p, v);
#if defined(ISA_AVX512)
    else _mm512_mask_storeu_ps(p, (1 << MAX(count, 0)) - 1, v);
#else
    else for (int lane = 0; lane < count; lane++) p[lane] = v[lane];
#endif
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE int any_lane(ivec mask) {
#if defined(ISA_AVX512)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif defined(ISA_AVX2)
    return _mm256_movemask_ps((__m256)mask) != 0;
#elif defined(ISA_NEON)
    return vmaxvq_u32((uint32x4_t)mask) != 0;
#else
    int any = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) any |= mask[lane];
    return any != 0;
#endif
}

// `b` where either is NaN.
INLINE vec greater(vec a, vec b) {
#if defined(ISA_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(ISA_AVX2)
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE vec lesser(vec a, vec b) {
#if defined(ISA_AVX512)
    return _mm512_min_ps(a, b);
#elif defined(ISA_AVX2)
    return _mm256_min_ps(a, b);
#else
    return choose(a < b, a, b);
#endif
}

INLINE vec permute(vec v, ivec from) {
#if defined(__clang__)  // which lacks the builtin, but finds the instruction by itself
    vec out;
    UNROLL for (int lane = 0; lane < LANES; lane++) out[lane] = v[from[lane]];
    return out;
#else
    return __builtin_shuffle(v, from);
#endif
}

INLINE ivec lane_numbers(void) {
    ivec lanes;
    UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    return lanes;
}

INLINE float sum_lanes(vec v) {
    UNROLL for (int apart = 1; apart < LANES; apart *= 2) v += permute(v, lane_numbers() ^ apart);
    return v[0];
}

// The largest of `count` floats, passing over NaN.
INLINE float largest(const float *p, int count) {
    vec peaks = splat(-INFINITY);
    for (int i = 0; i < count; i += LANES)
        peaks = greater(load_some(p + i, count - i, -INFINITY), peaks);
    UNROLL for (int apart = 1; apart < LANES; apart *= 2)
        peaks = greater(permute(peaks, lane_numbers() ^ apart), peaks);
    return peaks[0];
}

// e^x as 2^n * e^r with |r| <= ln(2)/2, by Taylor's series. Exactly 0 below -87; NaN stays NaN.
INLINE vec exp_lanes(vec x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    const float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    vec bounded = lesser(splat(88.0f), x);
    vec shifted = fmadd(bounded, splat((float)M_LOG2E), splat(rounder));
    vec n = shifted - rounder;
    vec r = fmadd(n, splat(-ln2_low), fmadd(n, splat(-ln2_high), bounded));
    static const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    vec series = splat(1.0f / 720);
    UNROLL for (int i = 0; i < 6; i++) series = fmadd(series, r, splat(terms[i]));
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return choose(x < -87.0f, splat(0), series * power);
}

INLINE vec tanh_lanes(vec x) { return 1 - 2 / (1 + exp_lanes(2 * x)); }
