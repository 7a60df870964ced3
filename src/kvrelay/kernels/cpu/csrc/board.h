// Who else is computing on these cores.
#pragma once

#include <stdint.h>

int64_t now_ns(void);

void join_board(void *shared_board);

// Says that this worker is busy, and returns how many others are. One thread at a time calls it.
int other_busy_workers(void);
