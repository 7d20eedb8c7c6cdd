#define _GNU_SOURCE // for affinity
#include "threads.h"
#include "compiler.h"
#include "cpu.h"

static void work_until_exit(void);

#ifdef _WIN32
#include <windows.h>
static SRWLOCK mutex = SRWLOCK_INIT;
static CONDITION_VARIABLE posted = CONDITION_VARIABLE_INIT, finished = CONDITION_VARIABLE_INIT;
static void lock(void) { AcquireSRWLockExclusive(&mutex); }
static void unlock(void) { ReleaseSRWLockExclusive(&mutex); }
static void sleep_on(CONDITION_VARIABLE *event) { SleepConditionVariableSRW(event, &mutex, INFINITE, 0); }
static void wake_one(CONDITION_VARIABLE *event) { WakeConditionVariable(event); }
static void give_way(void) { SwitchToThread(); }

static DWORD WINAPI thread_main(void *unused) {
    (void)unused;
    work_until_exit();
    return 0;
}

static bool start_thread(int index) {
    (void)index;
    const HANDLE thread = CreateThread(NULL, 0, thread_main, NULL, 0, NULL);
    return thread && CloseHandle(thread);
}
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER, finished = PTHREAD_COND_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
static void sleep_on(pthread_cond_t *event) { pthread_cond_wait(event, &mutex); }
static void wake_one(pthread_cond_t *event) { pthread_cond_signal(event); }
static void give_way(void) { sched_yield(); }

static void *thread_main(void *unused) {
    (void)unused;
    work_until_exit();
    return NULL;
}

static pthread_t handles[MAX_THREADS];

static bool start_thread(int index) {
    // Signals are for Python's threads, so ours start with all of them blocked but those that faults raise.
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    const bool started = pthread_create(&handles[index], NULL, thread_main, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started && pthread_detach(handles[index]) == 0;
}
#endif

// Guarded by the mutex.
static struct {
    int started; // threads, besides callers
    int placed;  // those that keep_apart has seen
    bool busy;   // a caller owns the pool
    int joined;  // workers that have taken part in this job, the caller included
    int wanted;  // how many may
    int working; // pool threads inside a piece
    pq_piece *piece;
    void *job;
    size_t next, total, grain;
} pool;

// In a virtual machine Linux often wakes a thread on its waker's CPU, and leaves it queued there while
// another CPU idles. So the pool is kept off the caller's CPU, except while the caller sleeps. Among many
// threads one that waits matters little, and moving them all would cost more.
static void keep_apart(bool apart) {
#ifdef __linux__
    enum { FEW = 8 };
    static cpu_set_t given[FEW];
    cpu_set_t cpus;
    const int own = sched_getcpu();
    if (own < 0 || sched_getaffinity(0, sizeof cpus, &cpus)) return;
    if (apart && CPU_COUNT(&cpus) > 1) CPU_CLR(own, &cpus);
    for (int i = 0; i < pool.started && i < FEW; i++) {
        if (i >= pool.placed || !CPU_EQUAL(&cpus, &given[i]))
            pthread_setaffinity_np(handles[i], sizeof cpus, &cpus);
        given[i] = cpus;
    }
    pool.placed = pool.started;
#endif
    (void)apart;
}

#ifndef _WIN32
// The child of a fork has none of the threads, and may have been cut off in the middle of their job.
static void forget_threads(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    posted = finished = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    memset(&pool, 0, sizeof pool);
}
__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_threads); }
#endif

static void run_piece(pq_piece *piece, void *job, size_t first, size_t count, int worker) {
    const uint64_t mode = pq_enter_default_float_mode();
    piece(job, first, count, worker);
    pq_restore_float_mode(mode);
}

// Pieces shrink as the work runs out, so that a thread that woke late still ends with the others.
static void take_pieces(int worker) {
    while (pool.next < pool.total) {
        const size_t first = pool.next, left = pool.total - first;
        const size_t count = min_size(left, divide_up(left, 2 * pool.wanted * pool.grain) * pool.grain);
        pool.next += count;
        unlock();
        run_piece(pool.piece, pool.job, first, count, worker);
        lock();
    }
}

static void work_until_exit(void) {
    lock();
    for (;;) {
        while (pool.next == pool.total || pool.joined == pool.wanted) sleep_on(&posted);
        pool.working++;
        take_pieces(pool.joined++);
        if (--pool.working == 0) wake_one(&finished);
    }
}

void pq_parallel(pq_piece *piece, void *job, size_t total, size_t grain, int threads) {
    if (total == 0) return;
    bool alone = threads <= 1 || total <= grain;
    if (!alone) {
        lock();
        alone = pool.busy;
        if (alone) unlock();
    }
    if (alone) {
        run_piece(piece, job, 0, total, 0);
        return;
    }
    const int wanted = (int)min_size(min_size(threads, MAX_THREADS), divide_up(total, grain));
    while (pool.started < wanted - 1 && start_thread(pool.started)) pool.started++;
    keep_apart(true);
    pool.busy = true;
    pool.joined = 1;
    pool.wanted = wanted;
    pool.piece = piece;
    pool.job = job;
    pool.next = 0;
    pool.total = total;
    pool.grain = grain;
    for (int i = 1; i < wanted; i++) wake_one(&posted);
    take_pieces(0);
    // The last pieces are short, so the wait is usually over sooner than a sleep could be.
    for (int tries = 0; pool.working && tries < 100; tries++) {
        unlock();
        give_way();
        lock();
    }
    if (pool.working) keep_apart(false);
    while (pool.working) sleep_on(&finished);
    pool.busy = false;
    unlock();
}
