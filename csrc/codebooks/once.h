// Runs a function once in the process. Other threads that ask meanwhile wait for it.
#pragma once
#include "compiler.h"

#ifdef _WIN32
#include <windows.h>
typedef INIT_ONCE pq_once;
#define NOT_YET_RUN INIT_ONCE_STATIC_INIT
INLINE void run_once(pq_once *flag, void (*function)(void)) {
    BOOL is_first;
    InitOnceBeginInitialize(flag, 0, &is_first, NULL);
    if (!is_first) return;
    function();
    InitOnceComplete(flag, 0, NULL);
}
#else
#include <pthread.h>
typedef pthread_once_t pq_once;
#define NOT_YET_RUN PTHREAD_ONCE_INIT
INLINE void run_once(pq_once *flag, void (*function)(void)) { pthread_once(flag, function); }
#endif
