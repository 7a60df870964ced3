// Writes a matrix in the form of compact.h: choose_tables, and then write_compact.
#include "compact.h"

#if defined(COMPACT)
#include "threads.h"

struct encoding {
    const struct matrix *w;
    const weight *plain;  // [output][input]
};

INLINE int columns_in(const struct matrix *w, int group) {
    return MIN(GROUP_COLUMNS, w->outputs - group * GROUP_COLUMNS);
}

// Leaves the length of each group's list in `first_rare`.
static void choose_for_groups(const void *job, int begin, int end) {
    const struct encoding *e = job;
    for (int64_t group = begin; group < end; group++) {
        const weight *plain = e->plain + group * GROUP_COLUMNS * e->w->inputs;
        const int64_t size = (int64_t)columns_in(e->w, group) * e->w->inputs;
        int32_t counts[4][256] = {0};  // several, since a run of equal bytes would wait on one
        for (int64_t i = 0; i < size; i++) counts[i % 4][plain[i] >> 8]++;
        const int zeros = e->w->inputs % 2 * columns_in(e->w, group);  // after an odd last input
        counts[0][0] += zeros;
        for (int high = 0; high < 256; high++)
            counts[0][high] += counts[1][high] + counts[2][high] + counts[3][high];
        struct codebook *book = e->w->codebooks + group;
        book->first_rare = size + zeros + 1;
        for (int place = 0; place < 16; place++) {
            int best = 0;
            for (int high = 1; high < 256; high++)
                if (counts[0][high] > counts[0][best]) best = high;
            book->table[place] = best;
            book->first_rare -= counts[0][best];
            counts[0][best] = -1;
        }
    }
}

// Fills w->codebooks, and returns how long w->rare must be.
int64_t choose_tables(const struct matrix *w, const weight *plain) {
    const int groups = CEIL_DIV(w->outputs, GROUP_COLUMNS);
    run_tasks(choose_for_groups, &(struct encoding){w, plain}, groups);
    int64_t total = 0;
    for (struct codebook *book = w->codebooks; book < w->codebooks + groups; book++) {
        const int64_t length = book->first_rare;
        book->first_rare = total;
        total += length;
    }
    return total;
}

// An odd last input is followed by a true 0, whose sign could reach a sum. Columns of padding are
// left with any value, since their sums are dropped.
static void compress_group(const struct matrix *w, const weight *plain, int group) {
    struct { int column, input; } held[2 * PANEL], lanes[2 * PANEL];
    for (int column = 0; column < PANEL; column++)
        for (int input = 0; input < 2; input++)
            held[place(column) + input_offset(input)] = (typeof(*held)){column, input};
    for (int lane = 0; lane < 2 * PANEL; lane++) lanes[lane] = held[plain_index(lane)];
    int8_t place_of[256];
    memset(place_of, -1, sizeof place_of);
    for (int place = 0; place < 16; place++) place_of[w->codebooks[group].table[place]] = place;

    const int64_t inputs = w->inputs, columns = columns_in(w, group);
    struct rare *rare = w->rare + w->codebooks[group].first_rare;
    for (int unit = 0; unit < unit_count(inputs); unit++) {
        uint8_t low_then_places[GROUP + 1][2 * PANEL] = {0};
        for (int panel = 0; panel < GROUP; panel++)
            for (int lane = 0; lane < 2 * PANEL; lane++) {
                const int column = panel * PANEL + lanes[lane].column;
                const int input = 2 * unit + lanes[lane].input;
                if (column >= columns) continue;
                const weight bits = input < inputs ? plain[column * inputs + input] : 0;
                const int place = place_of[bits >> 8];
                low_then_places[panel][lane] = bits;
                if (place < 0) *rare++ = (struct rare){unit, panel, lane, bits >> 8};
                else low_then_places[GROUP][lane] |= place << 4 * panel;
            }
        uint8_t *to = (uint8_t *)units_of(w, group * GROUP_COLUMNS) + unit * UNIT_BYTES;
        memcpy(to, low_then_places, UNIT_BYTES);
    }
    rare->unit = NO_UNIT;
}

static void compress_groups(const void *job, int begin, int end) {
    const struct encoding *e = job;
    for (int64_t group = begin; group < end; group++)
        compress_group(e->w, e->plain + group * GROUP_COLUMNS * e->w->inputs, group);
}

void write_compact(const struct matrix *w, const weight *plain) {
    run_tasks(compress_groups, &(struct encoding){w, plain}, CEIL_DIV(w->outputs, GROUP_COLUMNS));
}
#endif
