// Products with GPTQ, AWQ, FP8 and FP4 weights, which are widened to floats a slice at a time.
//
// Activations are not rounded: the result is that of float32 weights with the same values.
#include "matmul.h"

#define DEPTH 64  // inputs in a slice, which stays in L1 while every row uses it
#define VECTORS (2 * GROUP)

typedef int16_t short_lanes __attribute__((vector_size(2 * LANES)));
typedef vec slice[DEPTH][VECTORS];

// An integer or-ed into the bits of 2^23 is that much more than 2^23: conversion for free.
INLINE vec above_2_23(uvec integers) { return (vec)(integers | 0x4b000000); }

INLINE vec load_zeros(const int16_t *p) {
    short_lanes zeros;
    memcpy(&zeros, p, sizeof zeros);
    return above_2_23(__builtin_convertvector(zeros, uvec));
}

INLINE short_lanes load_signed_bytes(const uint8_t *p) {
#if defined(ISA_AVX512)  // where gcc would take the vector apart
    return (short_lanes)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)p));
#elif defined(ISA_AVX2)
    return (short_lanes)_mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)p));
#else
    short_lanes shorts;
    for (int lane = 0; lane < LANES; lane++) shorts[lane] = (int8_t)p[lane];
    return shorts;
#endif
}

// With its fields moved to a half's places, an E4M3 byte is 1/256 of its value.
INLINE vec load_e4m3_over_256(const uint8_t *p) {
    short_lanes bits = load_signed_bytes(p) * 128 & (int16_t)0xbf80;
    half halves[LANES];
    memcpy(halves, &bits, sizeof bits);
    return load_half(halves);
}

// A panel's rows are words of several inputs under UINT4 and UINT8, and bytes under FP8.
INLINE void widen_as(enum format format, const struct matrix *m, slice values, int column,
                     int start) {
    const int bits = format == UINT4 ? 4 : 8, item_bytes = format == FP8 ? 1 : 4;
    const int per_item = 8 * item_bytes / bits, stop = MIN(start + DEPTH, m->inputs);
    const int64_t column_bytes = CEIL_DIV(m->inputs * bits, 128) * 16;
    const int64_t panel_bytes = column_bytes * PANEL, panel_scales = m->group_count * PANEL;
    const uint8_t *w = (const uint8_t *)m->panels + column * column_bytes;
    const int32_t *groups = m->groups;
    vec scales[VECTORS] = {0}, zeros[VECTORS] = {0};
    int group = -1;
    for (unsigned input = start; input < stop; input++) {
        if (groups[input] != group) {
            group = groups[input];
            UNROLL for (int v = 0; v < VECTORS; v++) {
                int64_t at = (int64_t)column * m->group_count + group * PANEL;
                at += v / 2 * panel_scales + v % 2 * LANES;
                scales[v] = load((const float *)m->scales + at) * (format == FP8 ? 256.0f : 1.0f);
                if (format != FP8) zeros[v] = load_zeros(m->zeros + at);
            }
        }
        const uint8_t *row = w + input / per_item * PANEL * item_bytes;
        const uvec shift = input % per_item * bits + (uvec){0};
        __builtin_prefetch(w + GROUP * panel_bytes + input * GROUP_COLUMNS * bits / 8, 0, 2);
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const uint8_t *from = row + v / 2 * panel_bytes + v % 2 * LANES * item_bytes;
            vec steps;
            if (format == FP8) steps = load_e4m3_over_256(from);
            else steps = above_2_23(load_words(from) >> shift & ((1 << bits) - 1)) - zeros[v];
            values[input - start][v] = steps * scales[v];
        }
    }
}

// The value of the E2M1 code in each lane's lowest four bits. The other bits may hold anything.
INLINE vec from_e2m1(uvec codes) {
#if defined(ISA_AVX512)
    const vec table = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps((__m512i)codes, table);
#else
#if defined(ISA_AVX2)
    vec size = _mm256_permutevar8x32_ps((vec){0, 0.5, 1, 1.5, 2, 3, 4, 6}, (__m256i)codes);
#else
    // As a float's exponent and first bit, the codes of 0 and 0.5 come out as 0.5 and 0.75.
    vec size = (vec)(((codes & 7) + 252) << 22);
    size = lesser(size + size - 1, size);
#endif
    return (vec)((uvec)size | (codes << 28 & 0x80000000));
#endif
}

// Of vector `v` of the columns from `column` on. The least E8M0 scale, 2^-127, becomes 0.
INLINE vec load_fp4_scales(enum format format, const struct matrix *m, int column, int v,
                           int group) {
    const int first = column + v * LANES;
    const uint8_t *bytes = (const uint8_t *)m->scales + (int64_t)column * m->group_count;
    bytes += (v / 2 * m->group_count + group) * PANEL + v % 2 * LANES;
    if (format == NVFP4) return load_e4m3_over_256(bytes) * 256.0f * load(m->global_scales + first);
    return (vec)((__builtin_convertvector(load_signed_bytes(bytes), uvec) & 255) << 23);
}

// A word holds eight inputs. They are in one group, unless a rank's share begins at an odd place.
// With `sums`, each weight is multiplied by its input in the row `x`, and not stored in `values`.
INLINE void widen_fp4(enum format format, const struct matrix *m, slice values, int column,
                      int start, const float *x, vec *sums) {
    const int stop = sums ? m->inputs : MIN(start + DEPTH, m->inputs);
    const int64_t column_bytes = CEIL_DIV(m->inputs, 32) * 16, panel_bytes = column_bytes * PANEL;
    const uint8_t *w = (const uint8_t *)m->panels + column * column_bytes;
    vec scales[VECTORS] = {0};
    int group = -1;
    for (int first = start; first < stop; first += 8) {
        const int last = MIN(first + 8, stop) - 1;
        const bool is_one_group = m->groups[first] == m->groups[last];
        uvec words[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
            words[v] = load_words(w + first / 2 * PANEL + v / 2 * panel_bytes + v % 2 * LANES * 4);
            __builtin_prefetch(w + GROUP * panel_bytes + (first / 2 + v) * GROUP_COLUMNS, 0, 2);
        }
        UNROLL for (int i = 0; i < 8; i++) {
            if (first + i > last) break;
            if (i == 0 || __builtin_expect(!is_one_group, 0)) {
                const int own = m->groups[first + i];
                if (own != group)
                    UNROLL for (int v = 0; v < VECTORS; v++)
                        scales[v] = load_fp4_scales(format, m, column, v, own);
                group = own;
            }
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const vec weights = from_e2m1(words[v] >> 4 * i) * scales[v];
                if (sums) sums[v] = fmadd(splat(x[first + i]), weights, sums[v]);
                else values[first - start + i][v] = weights;
            }
        }
    }
}

static void widen(const struct matrix *w, slice values, int column, int start) {
    if (w->format == UINT4) widen_as(UINT4, w, values, column, start);
    else if (w->format == UINT8) widen_as(UINT8, w, values, column, start);
    else if (w->format == NVFP4) widen_fp4(NVFP4, w, values, column, start, NULL, NULL);
    else if (w->format == MXFP4) widen_fp4(MXFP4, w, values, column, start, NULL, NULL);
    else widen_as(FP8, w, values, column, start);
}

void unpack_widened(const struct matrix *w, float *out, int column) {
    const int place = column % GROUP_COLUMNS;
    slice values;
    for (int input = 0; input < w->inputs; input++) {
        if (input % DEPTH == 0) widen(w, values, column - place, input);
        out[input] = values[input % DEPTH][place / LANES][place % LANES];
    }
}

INLINE void tile(vec (*totals)[VECTORS], slice values, const float *x, int64_t inputs, int depth,
                 int row, int first_panel, int rows, int panels) {
    const int first = 2 * first_panel;
    vec sums[TILE_ROWS][VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++) sums[r][v] = totals[row + r][first + v];
    x += row * inputs;
    for (int input = 0; input < depth; input++)
        UNROLL for (int r = 0; r < rows; r++) {
            vec value = splat(x[r * inputs + input]);
            UNROLL for (int v = 0; v < 2 * panels; v++)
                sums[r][v] = fmadd(value, values[input][first + v], sums[r][v]);
        }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++) totals[row + r][first + v] = sums[r][v];
}

// A lone row, such as an expert's while decoding, has no use for a slice. The sums are the same.
static void multiply_fp4_row(const struct matrix *w, vec *totals, const float *x, int column) {
    vec sums[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = totals[v];
    if (w->format == NVFP4) widen_fp4(NVFP4, w, NULL, column, 0, x, sums);
    else widen_fp4(MXFP4, w, NULL, column, 0, x, sums);
    UNROLL for (int v = 0; v < VECTORS; v++) totals[v] = sums[v];
}

void multiply_widened(const struct matrix *w, struct results y, const float *x, int rows,
                      int column) {
    vec totals[BLOCK_ROWS][VECTORS];
    slice values;
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < VECTORS; v++) totals[r][v] = first_sums(w, column + v * LANES);
    if (rows == 1 && (w->format == NVFP4 || w->format == MXFP4)) {
        multiply_fp4_row(w, totals[0], x, column);
    } else {
        for (int start = 0; start < w->inputs; start += DEPTH) {
            widen(w, values, column, start);
            const int depth = MIN(DEPTH, w->inputs - start);
            FOR_EACH_TILE(rows, tile, totals, values, x + start, w->inputs, depth)
        }
    }
    for (int64_t r = 0; r < rows; r++)
        for (int v = 0; v < VECTORS; v++) {
            int first = column + v * LANES;
            store_some(result_at(y, r, first), totals[r][v], w->outputs - first);
        }
}
