// Reads memory as fast as it can. The build defines STREAMS, and the caller tries several.
#include <stdint.h>

typedef int64_t line __attribute__((vector_size(64)));

// `lines` is the length of each stream, and `ahead` how many lines early each is prefetched.
int64_t read_all(const line *memory, int64_t lines, int64_t ahead) {
    line seen[STREAMS] = {0};
    for (int64_t at = 0; at < lines; at++)
        for (int stream = 0; stream < STREAMS; stream++) {
            const line *next = memory + stream * lines + at;
            if (ahead) __builtin_prefetch(next + ahead, 0, 2);
            seen[stream] ^= *next;
        }
    int64_t all = 0;
    for (int stream = 0; stream < STREAMS; stream++)
        for (int word = 0; word < 8; word++) all ^= seen[stream][word];
    return all;
}
