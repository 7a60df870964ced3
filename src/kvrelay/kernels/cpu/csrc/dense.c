// Products with weights of 16 or 32 bits. The build defines the type.
//
// A row of inputs is read as 32-bit words. A word is one float, or, where the CPU multiplies
// bfloat16 pairs at twice the rate, two inputs rounded to bfloat16. Sums are floats either way.
#include "matmul.h"

#if defined(WEIGHT_BFLOAT16) && defined(ISA_AVX512) && defined(__AVX512BF16__)
#define PER_WORD 2
INLINE vec add_products(vec x, vec w, vec sums) {
    return _mm512_dpbf16_ps(sums, (__m512bh)w, (__m512bh)x);
}
void round_to_words(void *to, const float *x, int inputs) {
    for (int i = 0; i < inputs; i += 2 * LANES) {
        vec low = load_some(x + i, inputs - i, 0);
        vec high = load_some(x + i + LANES, inputs - i - LANES, 0);
        __mmask16 words = (1 << MIN(LANES, CEIL_DIV(inputs - i, 2))) - 1;
        _mm512_mask_storeu_ps((float *)to + i / 2, words, (vec)_mm512_cvtne2ps_pbh(high, low));
    }
}
#else
#define PER_WORD 1
INLINE vec add_products(vec x, vec w, vec sums) { return fmadd(x, w, sums); }
void round_to_words(void *to, const float *x, int inputs) { memcpy(to, x, inputs * sizeof *x); }
#endif

// A panel's row holds the weights for one word of inputs. place() is a column's place in it.
#if defined(WEIGHT_BFLOAT16)
typedef uint16_t weight;
INLINE float widen(weight w) { return (union { uint32_t bits; float x; }){(uint32_t)w << 16}.x; }
#if PER_WORD == 2
INLINE int place(int column) { return 2 * column; }
INLINE void load_panel_row(const weight *w, vec *low, vec *high) {
    *low = (vec)load_words(w);
    *high = (vec)load_words(w + 2 * LANES);
}
#else
// Columns c and c + LANES share 32 bits, so widening takes one shift and one mask.
INLINE int place(int column) { return column % LANES * 2 + column / LANES; }
INLINE void load_panel_row(const weight *w, vec *low, vec *high) {
    *low = (vec)(load_words(w) << 16);
    *high = (vec)(load_words(w) & 0xffff0000u);
}
#endif
#elif defined(WEIGHT_FLOAT16)
typedef half weight;
INLINE int place(int column) { return column; }
INLINE float widen(weight w) { return from_half(w); }
INLINE void load_panel_row(const weight *w, vec *low, vec *high) {
    *low = load_half(w);
    *high = load_half(w + LANES);
}
#else
typedef float weight;
INLINE int place(int column) { return column; }
INLINE float widen(weight w) { return w; }
INLINE void load_panel_row(const weight *w, vec *low, vec *high) {
    *low = load(w);
    *high = load(w + LANES);
}
#endif

INLINE vec splat_word(const float *p) {
    uint32_t bits;
    memcpy(&bits, p, sizeof bits);
    return (vec)(bits + (uvec){0});
}

#define PANEL_ROW (PANEL * PER_WORD)  // weights

int inputs_per_word(void) { return PER_WORD; }

INLINE int64_t column_start(int column, int inputs) {
    const int64_t words = CEIL_DIV(inputs, PER_WORD);
    return column / PANEL * words * PANEL_ROW + place(column % PANEL);
}

INLINE int64_t input_offset(int64_t input) {
    return input / PER_WORD * PANEL_ROW + input % PER_WORD;
}

// `packed` is zeroed, and has room for padded_outputs(outputs) columns of whole words.
void pack(weight *packed, const weight *matrix, int outputs, int inputs) {
    for (int column = 0; column < outputs; column++) {
        weight *to = packed + column_start(column, inputs);
        const weight *from = matrix + (int64_t)column * inputs;
        for (int input = 0; input < inputs; input++) to[input_offset(input)] = from[input];
    }
}

void unpack_dense(const struct matrix *w, float *out, int column) {
    const weight *from = (const weight *)w->panels + column_start(column, w->inputs);
    for (int input = 0; input < w->inputs; input++) out[input] = widen(from[input_offset(input)]);
}

INLINE void tile(const struct matrix *m, float *y, const float *x, int block_rows, int column,
                 int64_t row, int first_panel, int rows, int panels) {
    const int64_t words = CEIL_DIV(m->inputs, PER_WORD), outputs = m->outputs;
    const int64_t panel_size = words * PANEL_ROW;
    const weight *w = (const weight *)m->panels + column_start(column, m->inputs);
    struct lookahead ahead =
        look_ahead(w, panel_size * sizeof *w, block_rows, row, first_panel, rows);
    w += first_panel * panel_size;
    column += first_panel * PANEL;
    x += row * words;
    vec sums[TILE_ROWS][2 * GROUP];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++) sums[r][v] = first_sums(m, column + v * LANES);

    for (int64_t word = 0; word < words; word++, w += PANEL_ROW) {
        vec weights[2 * GROUP];
        UNROLL for (int p = 0; p < panels; p++)
            load_panel_row(w + p * panel_size, &weights[2 * p], &weights[2 * p + 1]);
        fetch(&ahead, panels * PANEL_ROW * sizeof *w);
        UNROLL for (int r = 0; r < rows; r++) {
            vec inputs = splat_word(x + r * words + word);
            UNROLL for (int v = 0; v < 2 * panels; v++)
                sums[r][v] = add_products(inputs, weights[v], sums[r][v]);
        }
    }

    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++) {
            int first = column + v * LANES;
            store_some(y + (row + r) * outputs + first, sums[r][v], outputs - first);
        }
}

void multiply_dense(const struct matrix *w, float *y, const void *words, int rows, int column) {
    FOR_EACH_TILE(rows, tile, w, y, words, rows, column)
}
