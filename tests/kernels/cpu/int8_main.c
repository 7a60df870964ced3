// One rotated int8 product from standard input to standard output, for a build that Python cannot
// load. Input: x, then the matrix's words and bfloat16 scales, both by output.
#include <stdio.h>

#include "int8.c"

enum { ROWS = 11, INPUTS = 192, OUTPUTS = 64, WORDS = INPUTS / 4, GROUPS = INPUTS / GROUP_INPUTS };

int main(void) {
    static float x[ROWS][INPUTS], y[ROWS * OUTPUTS];
    static uint32_t words[OUTPUTS][WORDS], panels[OUTPUTS * WORDS];
    static uint16_t scales[OUTPUTS][GROUPS], panel_scales[OUTPUTS * GROUPS];
    static struct rounded_group rounded[ROWS][GROUPS];
    if (!fread(x, sizeof x, 1, stdin) || !fread(words, sizeof words, 1, stdin) ||
        !fread(scales, sizeof scales, 1, stdin))
        return 1;
    for (int column = 0; column < OUTPUTS; column++) {
        for (int at = 0; at < WORDS; at++)
            panels[in_panels(column, at, WORDS)] = words[column][at] ^ WEIGHT_OFFSET * 0x01010101u;
        for (int at = 0; at < GROUPS; at++)
            panel_scales[in_panels(column, at, GROUPS)] = scales[column][at];
    }
    struct matrix w = {panels, NULL, panel_scales, NULL, NULL,
                       ROTATED_INT8, INPUTS, OUTPUTS, GROUPS};
    for (int row = 0; row < ROWS; row++) round_to_int8(&w, rounded[row], x[row]);
    for (int column = 0; column < OUTPUTS; column += GROUP_COLUMNS)
        multiply_int8(&w, within(y, &w, 0, column), rounded, ROWS, column);
    return !fwrite(y, sizeof y, 1, stdout);
}
