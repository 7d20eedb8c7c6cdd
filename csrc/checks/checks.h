// What the verifier and the timer need from C. Part of the cffi cdef.
#pragma once

// Makes whole pages of a mapping fault on any access. Returns 0 if the system refused.
int pq_forbid_pages(void *start, size_t size);
