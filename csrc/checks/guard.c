// Guard pages. Python's mmap can make a mapping on every system, but cannot protect part of one.
#include "pyquant.h"

#ifdef _WIN32
#include <windows.h>
int pq_forbid_pages(void *start, size_t size) {
    DWORD before;
    return VirtualProtect(start, size, PAGE_NOACCESS, &before) != 0;
}
#else
#include <sys/mman.h>
int pq_forbid_pages(void *start, size_t size) { return mprotect(start, size, PROT_NONE) == 0; }
#endif
