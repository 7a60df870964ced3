// A bfloat16 product and then attention, replayed, for a build that Python cannot load.
// Input: x, then the matrix. Output: the product, then the attention over it as q, k and v.
#include <stdio.h>

#include "compact.h"
#include "kv.h"
#include "replay.c"

enum { ROWS = 150, INPUTS = 37, HEADS = 3, DIM = 40, PAGE = 16, PAGES = 10 };
enum { OUTPUTS = (HEADS + 2) * DIM };

void pack(void *, const void *, int, int), start_threads(int, int, void *);
int64_t choose_tables(const struct matrix *, const void *);
void write_compact(const struct matrix *, const void *);
void linear(), rotate_and_store(), attention();

int main(void) {
    static float x[ROWS][INPUTS], qkv[ROWS][OUTPUTS], queries[ROWS][HEADS * DIM];
    static float out[ROWS][HEADS * DIM];
    static uint16_t matrix[OUTPUTS][INPUTS], panels[(OUTPUTS + GROUP_COLUMNS) * (INPUTS + 1)];
    static kv_item pool[PAGES][2 * PAGE * DIM];
    static int32_t places[ROWS], row_starts[] = {0, ROWS}, page_starts[] = {0, PAGES};
    static int64_t board[64];
    if (!fread(x, sizeof x, 1, stdin) || !fread(matrix, sizeof matrix, 1, stdin)) return 1;
    for (int row = 0; row < ROWS; row++) places[row] = row;
    start_threads(2, 2, board);
    struct matrix w = {panels, .format = DENSE, .inputs = INPUTS, .outputs = OUTPUTS};
#if defined(COMPACT)
    static struct codebook codebooks[OUTPUTS];
    static struct rare rare[OUTPUTS * (INPUTS + 1)];
    w.codebooks = codebooks;
    w.rare = rare;
    choose_tables(&w, matrix);
    write_compact(&w, matrix);
#else
    pack(panels, matrix, OUTPUTS, INPUTS);
#endif
    struct kv_layer kv = {*pool, 2 * PAGE * DIM, 0, 1, PAGE, DIM};
    const struct call calls[] = {
        {(void *)linear, {(word)qkv, (word)x, (word)&w, ROWS}},
        {(void *)rotate_and_store,
         {(word)queries, (word)qkv, (word)x, (word)&kv, (word)places, (word)places, ROWS, HEADS}},
        {(void *)attention,
         {(word)out, (word)queries, (word)&kv, (word)row_starts, (word)&row_starts[1],
          (word)page_starts, (word)places, 0, 0, 0, 1, HEADS},
         {0.25f}},
    };
    replay(calls, 3);
    return !fwrite(qkv, sizeof qkv, 1, stdout) || !fwrite(out, sizeof out, 1, stdout);
}
