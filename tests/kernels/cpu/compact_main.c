// Multiplies awkward shapes in buffers of exactly their size, for a sanitizer to watch.
// Output: every result, which must not depend on the form that the weights are held in.
#include <stdio.h>
#include <stdlib.h>

#include "compact.h"

void pack(void *, const void *, int, int), start_threads(int, int, void *);
int64_t choose_tables(const struct matrix *, const void *);
void write_compact(const struct matrix *, const void *);
void linear(float *, const float *, const struct matrix *, int);
void gated_linear(float *, const float *, const struct matrix *, int, int);
void embed(float *, const struct matrix *, const int32_t *, int);

static struct matrix held(const weight *plain, int outputs, int inputs) {
    struct matrix w = {.format = DENSE, .inputs = inputs, .outputs = outputs};
    const int groups = CEIL_DIV(outputs, GROUP_COLUMNS);
#if defined(COMPACT)
    w.panels = malloc(groups * unit_count(inputs) * UNIT_BYTES);
    w.codebooks = malloc(groups * sizeof *w.codebooks);
    w.rare = malloc(choose_tables(&w, plain) * sizeof *w.rare);
    write_compact(&w, plain);
#else
    w.panels = calloc(groups * GROUP * CEIL_DIV(inputs, PER_WORD) * PANEL_ROW, sizeof(weight));
    pack((void *)w.panels, plain, outputs, inputs);
#endif
    return w;
}

// The weights have twice `exponents` high bytes, of which a table holds 16.
static void multiply(int outputs, int inputs, int exponents) {
    weight *plain = malloc(sizeof *plain * outputs * inputs);
    for (int i = 0; i < outputs * inputs; i++) {
        const int bits = rand();
        plain[i] = (bits & 0x80ff) | (63 - (bits >> 16) % exponents) << 8;
    }
    const struct matrix w = held(plain, outputs, inputs);
    static const int heights[] = {0, 1, 3, 4, 7, 18, 19, 20, 133};
    for (const int *rows = heights; rows < heights + sizeof heights / sizeof *rows; rows++) {
        float *x = malloc(sizeof *x * *rows * inputs), *y = malloc(sizeof *y * *rows * outputs);
        for (int i = 0; i < *rows * inputs; i++) x[i] = rand() % 2001 / 1000.0f - 1;
        linear(y, x, &w, *rows);
        fwrite(y, sizeof *y, *rows * outputs, stdout);
        if (outputs % (2 * GROUP_COLUMNS) == 0) {
            gated_linear(y, x, &w, *rows, 0);
            fwrite(y, sizeof *y, *rows * outputs / 2, stdout);
        }
        if (*rows == 1 && outputs) {
            embed(x, &w, &(int32_t){outputs - 1}, 1);
            fwrite(x, sizeof *x, inputs, stdout);
        }
        free(x), free(y);
    }
    free(plain), free((void *)w.panels), free(w.codebooks), free(w.rare);
}

int main(void) {
    static char board[1 << 16] __attribute__((aligned(64)));
    static const int outputs[] = {0, 1, 33, 65, 128}, inputs[] = {1, 2, 37, 2048, 2049, 4099};
    start_threads(2, 2, board);
    for (size_t o = 0; o < sizeof outputs / sizeof *outputs; o++)
        for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++)
            for (int exponents = 9; exponents < 64; exponents += 54)
                multiply(outputs[o], inputs[i], exponents);
}
