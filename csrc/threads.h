// One pool of sleeping threads for the whole process.
#pragma once
#include <stddef.h>

enum { MAX_THREADS = 256 };

// `worker` is below `threads`, and no two pieces that run at once have the same.
typedef void pq_piece(void *job, size_t first, size_t count, int worker);

// Cuts 0..total into pieces that start at multiples of `grain`, and returns when all are done. The caller
// works too, and does everything if the pool is busy. Pieces run in the default floating-point mode.
void pq_parallel(pq_piece *piece, void *job, size_t total, size_t grain, int threads);
