// Runs a recorded list of kernel calls, so that a whole step releases the GIL only once.
//
// Every kernel takes pointers and integers, and then floats. Linux on x86-64 and on Arm passes each
// of the first kind in a 64-bit register or stack slot, and floats in registers of their own, and
// the caller clears up. So one prototype with more of both than any kernel takes can call them all.
#include <stdint.h>

typedef int64_t word;

// Mirrored in recording.py.
struct call {
    void (*kernel)(word, word, word, word, word, word, word, word, word, word, word, word, word,
                   word, word, float, float, float, float);
    word words[15];
    float floats[4];
};

void replay(const struct call *calls, int count) {
    for (const struct call *call = calls; call < calls + count; call++) {
        const word *w = call->words;
        const float *f = call->floats;
        call->kernel(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11],
                     w[12], w[13], w[14], f[0], f[1], f[2], f[3]);
    }
}
