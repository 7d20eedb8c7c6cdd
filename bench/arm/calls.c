// Calls one kernel of ours or of ggml's once, on zeros, for qemu to trace: calls KERNEL COLUMNS.
// Compiled with -DISA=neon_dotprod, -DFORMAT=q4_k and -DGGML_DOT, -DGGML_GEMV, -DGGML_GEMM naming ggml's
// three.
#include "kernels.h"

#include <stdlib.h>

#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)

enum { ROWS = 16, TOKENS = 16, ROW_BYTES = 1 << 13 };

pq_overlay JOIN(pq_overlay_row_, ISA), JOIN(pq_overlay_linear_, ISA);
void GGML_DOT(int columns, float *y, size_t, const void *a, size_t, const void *b, size_t, int rows);
typedef void ggml_product(int columns, float *y, size_t stride, const void *w, const void *x, int tokens,
                          int rows);
ggml_product GGML_GEMV, GGML_GEMM;

bool pq_cpu_is_amd(void) { return false; }

static _Alignas(64) const uint8_t zeros[ROWS * ROW_BYTES];
static float y[TOKENS][ROWS];

static void run_tiles(const pq_microkernel *microkernel, int tokens, size_t columns) {
    pq_token list[TOKENS];
    for (int t = 0; t < TOKENS; t++) list[t] = (pq_token){zeros, y[t]};
    pq_tile tile = {.columns = columns, .w = zeros, .ahead = zeros, .row_step = 4};
    for (tile.tokens = list; tile.tokens < list + tokens; tile.tokens += microkernel->tokens)
        for (tile.row = 0; tile.row < ROWS; tile.row += 4 * microkernel->panels) microkernel->run(&tile);
}

int main(int count, char **words) {
    (void)count;
    static pq_kernels table;
    JOIN(pq_overlay_row_, ISA)(&table);
    JOIN(pq_overlay_linear_, ISA)(&table);
    const pq_format_kernels *ours = &table.formats[JOIN(PQ_, FORMAT)];
    const pq_microkernel *one_token = ours->int8_gemm.packed_microkernels;
    while (one_token->tokens > 1) one_token++;
    const int columns = atoi(words[2]);
    const char *kernel = words[1];
    pq_dot_kernel *dot = ours->dot_q8_k ? ours->dot_q8_k : ours->dot_q8_1 ? ours->dot_q8_1 : ours->dot_q8_0;
    if (!strcmp(kernel, "pq dot")) dot(zeros, zeros, columns);
    if (!strcmp(kernel, "pq one token")) run_tiles(one_token, 1, columns);
    if (!strcmp(kernel, "pq batch")) run_tiles(ours->int8_gemm.int8_panel_microkernels, TOKENS, columns);
    if (!strcmp(kernel, "ggml dot")) GGML_DOT(columns, y[0], 0, zeros, 0, zeros, 0, 1);
    if (!strcmp(kernel, "ggml one token")) GGML_GEMV(columns, y[0], ROWS, zeros, zeros, 1, ROWS);
    if (!strcmp(kernel, "ggml batch")) GGML_GEMM(columns, y[0], ROWS, zeros, zeros, TOKENS, ROWS);
    return 0;
}
