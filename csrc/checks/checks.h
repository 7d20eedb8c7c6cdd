// What the verifier and the timer need from C. Part of the cffi cdef.
#pragma once

// Makes whole pages of a mapping fault on any access. Returns 0 if the system refused.
int pq_forbid_pages(void *start, size_t size);

// The table's sum_pair, which Python otherwise reaches only inside a comparison.
void pq_sum_pair(int isa, const void *a, const void *b, pq_dtype dtype, size_t count, double rtol,
                 void *errors, void *sums);

// One kernel, called on each of a ring of equal matrices in turn, on one thread.
typedef struct {
    int isa;
    pq_op op;
    pq_matrix first;     // for kernels that read floats, `data` is float32
    const pq_rule *rule; // for quantize
    const void *x;       // the other side of a product
    size_t tokens;
    void *out;
    size_t in_step, out_step; // bytes from one matrix, and from its result, to the next
    size_t length, next;      // of the ring, and where the last run stopped
} pq_ring;

void pq_repeat_kernel(pq_ring *ring, size_t calls);

// The machine's limits: loading a word of every cache line, as some streams far apart; and storing bytes.
uint64_t pq_repeat_read(const void *data, size_t bytes, size_t streams, size_t calls);
void pq_repeat_write(void *data, size_t bytes, size_t calls);
// Multiplying and adding in int8 or float32. Returns the number of products, or 0 if `isa` has no such loop.
double pq_repeat_multiply(int isa, int floats, size_t calls);
