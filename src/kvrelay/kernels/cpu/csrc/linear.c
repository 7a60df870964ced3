// y = x W' + bias, on weights packed for streaming.
//
// A panel is PANEL output columns, laid out [input][column], so each output is one chain of
// multiply-adds over the inputs in order, whatever tile computes it. The build defines the type.
#include "simd.h"
#include "threads.h"

#define PANEL (2 * LANES)
#define GROUP 2  // panels in one task
#define GROUP_COLUMNS (GROUP * PANEL)
#define TILE_ROWS 6
#define BLOCK_ROWS 48  // rows in one task: their inputs stay in L2 while weights stream past

#if defined(WEIGHT_BFLOAT16)
// Columns c and c + LANES share a 32-bit word, so widening takes one shift and one mask.
typedef uint16_t weight;
INLINE int place(int column) { return column % LANES * 2 + column / LANES; }
INLINE float widen(weight w) { return (union { uint32_t bits; float x; }){(uint32_t)w << 16}.x; }
INLINE void load_panel_row(const weight *w, vec *low, vec *high) {
    uvec words;
    memcpy(&words, w, sizeof words);
    *low = (vec)(words << 16);
    *high = (vec)(words & 0xffff0000u);
}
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

INLINE int64_t packed_index(int column, int input, int inputs) {
    return ((int64_t)(column / PANEL) * inputs + input) * PANEL + place(column % PANEL);
}

int padded_outputs(int outputs) { return CEIL_DIV(outputs, GROUP_COLUMNS) * GROUP_COLUMNS; }

// `packed` is zeroed, and has room for padded_outputs(outputs) columns.
void pack(weight *packed, const weight *matrix, int outputs, int inputs) {
    for (int column = 0; column < outputs; column++) {
        weight *to = packed + packed_index(column, 0, inputs);
        const weight *from = matrix + (int64_t)column * inputs;
        for (int input = 0; input < inputs; input++) to[input * PANEL] = from[input];
    }
}

void embed(float *out, const weight *packed, const int32_t *tokens, int rows, int width) {
    for (int64_t row = 0; row < rows; row++) {
        const weight *from = packed + packed_index(tokens[row], 0, width);
        for (int i = 0; i < width; i++) out[row * width + i] = widen(from[i * PANEL]);
    }
}

struct product {
    float *y;
    const float *x, *bias;
    const weight *packed;
    int rows, inputs, outputs;
};

// `rows` and `panels` are constants where this is inlined, so the sums live in registers.
INLINE void tile(const struct product *p, int64_t row, int column, int rows, int panels) {
    const int64_t inputs = p->inputs, panel_size = inputs * PANEL;
    const float *x = p->x + row * inputs;
    const weight *w = p->packed + column * inputs;
    vec sums[TILE_ROWS][2 * GROUP];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++)
            sums[r][v] = p->bias ? load(p->bias + column + v * LANES) : splat(0);

    for (int64_t input = 0; input < inputs; input++, w += PANEL) {
        UNROLL for (int panel = 0; panel < panels; panel++) {
            vec low, high;
            load_panel_row(w + panel * panel_size, &low, &high);
            __builtin_prefetch(w + (panel + GROUP) * panel_size, 0, 2);  // for the next task
            UNROLL for (int r = 0; r < rows; r++) {
                vec value = splat(x[r * inputs + input]);
                sums[r][2 * panel] = fmadd(value, low, sums[r][2 * panel]);
                sums[r][2 * panel + 1] = fmadd(value, high, sums[r][2 * panel + 1]);
            }
        }
    }

    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * panels; v++) {
            int first = column + v * LANES;
            store_some(p->y + (row + r) * p->outputs + first, sums[r][v], p->outputs - first);
        }
}

INLINE void tiles_of_group(const struct product *p, int row, int column, int rows) {
    const int panels = 2 * GROUP * rows <= ACCUMULATORS ? GROUP : 1;
    for (int panel = 0; panel < GROUP; panel += panels)
        tile(p, row, column + panel * PANEL, rows, panels);
}

static void multiply(const void *job, int begin, int end) {
    const struct product *p = job;
    const int groups = CEIL_DIV(p->outputs, GROUP_COLUMNS);
    for (int task = begin; task < end; task++) {
        int row = task / groups * BLOCK_ROWS, column = task % groups * GROUP_COLUMNS;
        int left = MIN(BLOCK_ROWS, p->rows - row);
        for (int tiles = CEIL_DIV(left, TILE_ROWS); tiles > 0; tiles--) {
            int rows = CEIL_DIV(left, tiles);  // even tiles: a thin one wastes the multipliers
            switch (rows) {
                case 1: tiles_of_group(p, row, column, 1); break;
                case 2: tiles_of_group(p, row, column, 2); break;
                case 3: tiles_of_group(p, row, column, 3); break;
                case 4: tiles_of_group(p, row, column, 4); break;
                case 5: tiles_of_group(p, row, column, 5); break;
                default: tiles_of_group(p, row, column, TILE_ROWS);
            }
            row += rows;
            left -= rows;
        }
    }
}

// `bias` is null, or padded like the columns.
void linear(float *y, const float *x, const weight *packed, const float *bias, int rows,
            int inputs, int outputs) {
    struct product job = {y, x, bias, packed, rows, inputs, outputs};
    run_tasks(multiply, &job, CEIL_DIV(rows, BLOCK_ROWS) * CEIL_DIV(outputs, GROUP_COLUMNS));
}
