// A thread pool for a machine that other workers, and a router, also run on.
//
// There is no barrier: threads claim ranges of tasks, so one that is asleep or descheduled holds
// nobody up unless it is in the middle of a range.
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

#include "simd.h"

#define MAX_THREADS 256
#define MAX_RANGE 16       // tasks claimed at once
#define SPIN_NS 100000     // a helper with no work sleeps after this long
#define BOARD_SLOTS 32
#define BUSY_NS 8000000    // a worker counts as busy for this long after it last said so
#define RECOUNT_NS 500000

static struct helper {
    _Alignas(64) atomic_bool asleep;
    sem_t alarm;
} helpers[MAX_THREADS];

static struct {
    _Alignas(64) atomic_int unclaimed;
    atomic_int share;  // threads that may work now
    task_range run;
    const void *job;
    int count;
    _Alignas(64) atomic_int unfinished;
} work;

static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER;
static int started = 1, thread_limit = 1, cores = 1;

// Shared by the workers on these cores: each keeps the time in a slot while it computes. A worker
// that goes idle, freezes or dies simply stops counting.
static _Atomic int64_t *board;
static int64_t my_stamp;
static int my_slot;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static bool is_busy(int64_t stamp, int64_t now) { return llabs(now - stamp) < BUSY_NS; }

static void share_cores(void) {
    int64_t now = now_ns(), expected = my_stamp;
    if (now - my_stamp < RECOUNT_NS) return;
    bool placed = atomic_compare_exchange_strong(&board[my_slot], &expected, now);
    int others = 0;
    for (int slot = 0; slot < BOARD_SLOTS; slot++) {
        int64_t stamp = board[slot];
        if (placed && slot == my_slot) continue;
        if (is_busy(stamp, now)) others++;
        else if (!placed && (placed = atomic_compare_exchange_strong(&board[slot], &stamp, now)))
            my_slot = slot;
    }
    my_stamp = now;
    work.share = MAX(1, MIN(thread_limit, cores / (others + 1)));
}

// Ranges shrink towards the end, so that threads read long runs of memory yet finish together.
static bool run_one_range(void) {
    int left = work.unclaimed, take;
    do {
        if (left == 0) return false;
        take = MIN(MAX_RANGE, CEIL_DIV(left, 2 * work.share));
    } while (!atomic_compare_exchange_weak(&work.unclaimed, &left, left - take));
    int begin = work.count - left;  // the job cannot change while this range is unfinished
    work.run(work.job, begin, begin + take);
    work.unfinished -= take;
    return true;
}

static void *help(void *argument) {
    struct helper *self = argument;
    for (int64_t last_work = 0;;) {
        if (self - helpers < work.share && run_one_range()) {
            last_work = now_ns();
        } else if (now_ns() - last_work < SPIN_NS) {
            sched_yield();
        } else {
            self->asleep = true;  // a wake-up missed here only leaves one job to the others
            sem_wait(&self->alarm);
            last_work = now_ns();
        }
    }
    return NULL;
}

void run_tasks(task_range run, const void *job, int count) {
    if (count <= 1 || pthread_mutex_trylock(&in_use) != 0) {
        run(job, 0, count);
        return;
    }
    share_cores();
    work.run = run;
    work.job = job;
    work.count = count;
    work.unfinished = count;
    work.unclaimed = count;
    for (int i = 1; i < MIN(count, work.share); i++)
        if (helpers[i].asleep && atomic_exchange(&helpers[i].asleep, false))
            sem_post(&helpers[i].alarm);
    while (run_one_range()) share_cores();
    while (work.unfinished) sched_yield();
    pthread_mutex_unlock(&in_use);
}

void *scratch(size_t bytes) {
    static _Thread_local void *memory;
    static _Thread_local size_t size;
    if (bytes > size) {
        free(memory);
        size = 2 * CEIL_DIV(bytes, 64) * 64;
        if (!(memory = aligned_alloc(64, size))) abort();
    }
    return memory;
}

int board_bytes(void) { return BOARD_SLOTS * sizeof *board; }

void start_threads(int threads, int machine_cores, void *shared_board) {
    pthread_mutex_lock(&in_use);
    for (pthread_t thread; started < MIN(threads, MAX_THREADS); started++) {
        sem_init(&helpers[started].alarm, 0, 0);
        if (pthread_create(&thread, NULL, help, &helpers[started]) != 0) break;
    }
    thread_limit = MIN(threads, started);
    cores = MAX(machine_cores, thread_limit);
    board = shared_board;
    my_stamp = 1;
    pthread_mutex_unlock(&in_use);
}
