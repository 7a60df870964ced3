// Products of int8 weights and int8 activations, each with a scale for every 64 inputs.
//
// A group's dot product is an exact integer, and groups are added in order with no fused
// multiply-add. So every instruction set gives the same bits.
#include "matmul.h"

#define GROUP_INPUTS 64  // INT8_GROUP in quantized.py
#define GROUP_WORDS (GROUP_INPUTS / 4)

// dot() adds to each lane the product of its four weights with the four activations in `x`.
// Codes are within ±127, so that a pair of products fits in 16 bits.
#if defined(ISA_AVX512) && defined(__AVX512VNNI__)
#define WEIGHT_OFFSET 128  // the instruction takes one side unsigned
INLINE ivec dot(ivec sums, uvec w, int32_t x) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, _mm512_set1_epi32(x));
}
#elif defined(ISA_AVX512) && defined(__AVX512BW__)
#define WEIGHT_OFFSET 0
INLINE ivec dot(ivec sums, uvec w, int32_t x) {
    __m512i xs = _mm512_set1_epi32(x), ws = (__m512i)w;
    xs = _mm512_mask_sub_epi8(xs, _mm512_movepi8_mask(ws), _mm512_setzero_si512(), xs);
    __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(ws), xs);
    return sums + (ivec)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}
#elif defined(ISA_AVX2)
#define WEIGHT_OFFSET 0
INLINE ivec dot(ivec sums, uvec w, int32_t x) {
    __m256i xs = _mm256_sign_epi8(_mm256_set1_epi32(x), (__m256i)w);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), xs);
    return sums + (ivec)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
#elif defined(ISA_NEON)
#define WEIGHT_OFFSET 0
INLINE ivec dot(ivec sums, uvec w, int32_t x) {
    int8x16_t ws = (int8x16_t)w, xs = (int8x16_t)vdupq_n_s32(x);
#if defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sums, ws, xs);
#else
    int16x8_t low = vmull_s8(vget_low_s8(ws), vget_low_s8(xs)), high = vmull_high_s8(ws, xs);
    return vpadalq_s16(sums, vpaddq_s16(low, high));
#endif
}
#else
#define WEIGHT_OFFSET 0
INLINE ivec dot(ivec sums, uvec w, int32_t x) {
    UNROLL for (int bit = 0; bit < 32; bit += 8)
        sums += ((ivec)(w << (24 - bit)) >> 24) * (int8_t)(x >> bit);
    return sums;
}
#endif

int int8_weight_offset(void) { return WEIGHT_OFFSET; }  // which whoever packs adds to each code

struct rounded_group {
    int32_t words[GROUP_WORDS];
    int32_t start;  // of each dot product: it cancels WEIGHT_OFFSET
    float scale;
};

typedef union { float x; int32_t bits; } float_bits;
typedef uint16_t bfloat_lanes __attribute__((vector_size(2 * LANES)));

INLINE vec to_floats(ivec integers) { return __builtin_convertvector(integers, vec); }

INLINE vec load_scales(const uint16_t *p) {
    bfloat_lanes bits;
    memcpy(&bits, p, sizeof bits);
    return (vec)(__builtin_convertvector(bits, uvec) << 16);
}

size_t rounded_bytes(int inputs) {
    return CEIL_DIV(inputs, GROUP_INPUTS) * sizeof(struct rounded_group);
}

// The loops are plain so that the compiler vectorizes them.
INLINE void round_group(struct rounded_group *to, const float *x) {
    float_bits peak = {1e-30f};  // compared as integers, where NaN is largest and so spreads
    for (int i = 0; i < GROUP_INPUTS; i++)
        peak.bits = MAX(peak.bits, (float_bits){x[i]}.bits & INT32_MAX);
    const float factor = 127 / peak.x, rounder = 0x1.8p23f;  // leaves the integer in the low bits
    int8_t codes[GROUP_INPUTS];
    int32_t total = 0;
    for (int i = 0; i < GROUP_INPUTS; i++)
        total += codes[i] = (int8_t)(float_bits){x[i] * factor + rounder}.bits;
    memcpy(to->words, codes, sizeof codes);
    to->start = -WEIGHT_OFFSET * total;
    to->scale = peak.x / 127;
}

// As `rotated` in quantized.py: sums and differences of items 1, 2, 4, ... 32 apart.
INLINE void rotate_group(float *to, const float *x) {
    enum { VECTORS = GROUP_INPUTS / LANES };
    vec v[VECTORS];
    const ivec lanes = lane_numbers();
    UNROLL for (int i = 0; i < VECTORS; i++) {
        v[i] = load(x + i * LANES) * 0.125f;
        UNROLL for (int apart = 1; apart < LANES; apart *= 2) {
            vec signs = choose((lanes & apart) != 0, splat(-1), splat(1));
            v[i] = fmadd(v[i], signs, permute(v[i], lanes ^ apart));
        }
    }
    UNROLL for (int apart = 1; apart < VECTORS; apart *= 2)
        UNROLL for (int i = 0; i < VECTORS; i++)
            if (i & apart) {
                vec first = v[i - apart];
                v[i - apart] = first + v[i];
                v[i] = first - v[i];
            }
    UNROLL for (int i = 0; i < VECTORS; i++) store(to + i * LANES, v[i]);
}

void round_to_int8(const struct matrix *w, void *to, const float *x) {
    struct rounded_group *group = to;
    for (int left = w->inputs; left > 0; left -= GROUP_INPUTS, x += GROUP_INPUTS) {
        float values[GROUP_INPUTS];
        if (left >= GROUP_INPUTS && w->format == ROTATED_INT8) rotate_group(values, x);
        else memcpy(memset(values, 0, sizeof values), x, MIN(left, GROUP_INPUTS) * sizeof *x);
        round_group(group++, values);
    }
}

void unpack_int8(const struct matrix *w, float *out, int column) {
    const uint32_t *words = w->panels;
    const uint16_t *scales = w->scales;
    for (int input = 0; input < w->inputs; input++) {
        uint32_t word = words[in_panels(column, input / 4, w->group_count * GROUP_WORDS)];
        uint32_t scale = scales[in_panels(column, input / GROUP_INPUTS, w->group_count)];
        int8_t code = (word >> input % 4 * 8) - WEIGHT_OFFSET;
        out[input] = code * (float_bits){.bits = scale << 16}.x;
    }
    if (w->format == ROTATED_INT8)
        for (int first = 0; first + GROUP_INPUTS <= w->inputs; first += GROUP_INPUTS)
            rotate_group(out + first, out + first);
}

INLINE void tile(const struct matrix *m, struct results y, const struct rounded_group *x,
                 int block_rows, int column, int64_t row, int first_panel, int rows, int panels) {
    const int64_t groups = m->group_count, outputs = m->outputs;
    const int64_t panel_scales = groups * PANEL, panel_words = panel_scales * GROUP_WORDS;
    const uint32_t *w = (const uint32_t *)m->panels + column * groups * GROUP_WORDS;
    struct lookahead ahead =
        look_ahead(w + GROUP * panel_words, panel_words * sizeof *w, block_rows, row, first_panel,
                   rows);
    w += first_panel * panel_words;
    column += first_panel * PANEL;
    x += row * groups;
    const uint16_t *scales = (const uint16_t *)m->scales + column * groups;
    vec sums[TILE_ROWS][2 * GROUP];
    for (int r = 0; r < rows; r++)
        for (int v = 0; v < 2 * panels; v++) sums[r][v] = first_sums(m, column + v * LANES);

    for (int group = 0; group < groups; group++, x++, scales += PANEL) {
        ivec dots[TILE_ROWS][2 * GROUP];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < 2 * panels; v++)
                dots[r][v] = x[r * groups].start + (ivec){0};
        _Pragma("GCC unroll 1") for (int word = 0; word < GROUP_WORDS; word++, w += PANEL) {
            fetch(&ahead, panels * PANEL * sizeof *w);
            UNROLL for (int v = 0; v < 2 * panels; v++) {
                uvec weights = load_words(w + v / 2 * panel_words + v % 2 * LANES);
                UNROLL for (int r = 0; r < rows; r++)
                    dots[r][v] = dot(dots[r][v], weights, x[r * groups].words[word]);
            }
        }
        UNROLL for (int v = 0; v < 2 * panels; v++) {
            const uint16_t *from = scales + v / 2 * panel_scales + v % 2 * LANES;
            vec scale = load_scales(from);
            __builtin_prefetch(from + GROUP * panel_scales, 0, 2);
            UNROLL for (int r = 0; r < rows; r++)
                sums[r][v] += to_floats(dots[r][v]) * scale * x[r * groups].scale;
        }
    }

    for (int r = 0; r < rows; r++)
        for (int v = 0; v < 2 * panels; v++) {
            int first = column + v * LANES;
            store_some(result_at(y, row + r, first), sums[r][v], outputs - first);
        }
}

void multiply_int8(const struct matrix *w, struct results y, const void *rounded, int rows,
                   int column) {
    FOR_EACH_TILE(rows, tile, w, y, rounded, rows, column)
}
