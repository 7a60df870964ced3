// One FP4 product from standard input to standard output, for a build that Python cannot load.
// Input: x, the groups, and then the matrix's words, scales and global scales, all by output.
#include <stdio.h>

#include "widened.c"

enum { ROWS = 3, INPUTS = 96, OUTPUTS = 64, WORDS = INPUTS / 8, GROUPS = INPUTS / GROUP_SIZE };

#define READ(array) fread(array, sizeof array, 1, stdin)

int main(void) {
    static float x[ROWS * INPUTS], y[ROWS * OUTPUTS], global_scales[OUTPUTS];
    static int32_t groups[INPUTS];
    static uint32_t words[OUTPUTS][WORDS], panels[OUTPUTS * WORDS];
    static uint8_t scales[OUTPUTS][GROUPS], panel_scales[OUTPUTS * GROUPS];
    if (!READ(x) || !READ(groups) || !READ(words) || !READ(scales)) return 1;
    if (FORMAT == NVFP4 && !READ(global_scales)) return 1;
    for (int column = 0; column < OUTPUTS; column++) {
        for (int at = 0; at < WORDS; at++) panels[in_panels(column, at, WORDS)] = words[column][at];
        for (int at = 0; at < GROUPS; at++)
            panel_scales[in_panels(column, at, GROUPS)] = scales[column][at];
    }
    struct matrix w = {panels, NULL,    panel_scales, NULL, groups, FORMAT,
                       INPUTS, OUTPUTS, GROUPS,       .global_scales = global_scales};
    for (int column = 0; column < OUTPUTS; column += GROUP_COLUMNS)
        multiply_widened(&w, within(y, &w, 0, column), x, ROWS, column);
    return !fwrite(y, sizeof y, 1, stdout);
}
