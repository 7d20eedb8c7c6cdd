// Repeats a dot product, which Python is too slow to drive.
#include <stddef.h>

typedef double our_dot(int isa, const void *a, const void *b);
typedef void ggml_dot(int n, float *sum, size_t, const void *a, size_t, const void *b, size_t, int rows);

double repeat_our_dot(our_dot *dot, int isa, const void *a, const void *b, size_t calls) {
    double sum = 0;
    while (calls--) sum = dot(isa, a, b);
    return sum;
}

double repeat_ggml_dot(ggml_dot *dot, int n, const void *a, const void *b, size_t calls) {
    float sum = 0;
    while (calls--) dot(n, &sum, 0, a, 0, b, 0, 1);
    return sum;
}
