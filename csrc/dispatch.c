// The list of ISAs, and finding a kernel. Nothing here changes after loading.
#include "cpu.h"
#include "kernels.h"

#include <math.h>

// Best first: name, architecture, what it needs of the CPU.
#define ISAS(X)                                                                                              \
    X(avx512, PQ_X86, CPU_AVX512)                                                                            \
    X(avx_vnni, PQ_X86, CPU_AVX_VNNI)                                                                        \
    X(avx2, PQ_X86, CPU_AVX2)                                                                                \
    X(avx, PQ_X86, CPU_AVX)                                                                                  \
    X(neon_i8mm, PQ_ARM, CPU_DOTPROD | CPU_I8MM)                                                             \
    X(neon_dotprod, PQ_ARM, CPU_DOTPROD)                                                                     \
    X(neon, PQ_ARM, CPU_NEON)                                                                                \
    X(vsx, PQ_POWER, CPU_VSX)

// IF_SET(macro, yes, no) is `yes` where the macro is defined as 1: only then does the paste make a comma.
#define COMMA_IF_1 ,
#define SECOND(first, second, ...) second
#define APPLY(macro, ...) macro(__VA_ARGS__)
#define CHOOSE(value, yes, no) APPLY(SECOND, COMMA_IF_##value yes, no, )
#define IF_SET(macro, yes, no) CHOOSE(macro, yes, no)

#define DECLARE_TABLE(name, architecture, needs) extern const pq_kernels pq_kernels_##name;
ISAS(DECLARE_TABLE)

// setup.py defines PQ_BUILT_<name> for each ISA that it compiled.
#define ISA_ROW(name, architecture, needs)                                                                   \
    {#name, IF_SET(architecture, true, false), needs,                                                        \
     IF_SET(architecture, IF_SET(PQ_BUILT_##name, &pq_kernels_##name, NULL), NULL)},

static const struct {
    const char *name;
    bool this_architecture;
    unsigned needs;
    const pq_kernels *table;
} isas[] = {ISAS(ISA_ROW){"scalar", true, 0, &pq_kernels_scalar}};

int pq_isa_count(void) { return (int)(sizeof isas / sizeof isas[0]); }
const char *pq_isa_name(int isa) { return isas[isa].name; }

static bool allows(unsigned features, int isa) { return (features & isas[isa].needs) == isas[isa].needs; }
int pq_cpuid_allows(const pq_cpuid *cpuid, int isa) { return allows(pq_x86_features(cpuid), isa); }

pq_isa_state pq_isa_status(int isa) {
    if (!isas[isa].this_architecture) return PQ_OTHER_ARCHITECTURE;
    if (!isas[isa].table) return PQ_COMPILER_LACKED_IT;
    return allows(pq_cpu_features(), isa) ? PQ_RUNNABLE : PQ_CPU_LACKS_IT;
}

static bool holds(const pq_kernels *table, int format, pq_op op) {
    const pq_format_kernels *kernels = &table->formats[format];
    switch (op) {
    case PQ_OP_QUANTIZE: return kernels->quantize;
    case PQ_OP_DEQUANTIZE: return kernels->dequantize;
    case PQ_OP_DOT_Q8_0: return kernels->dot_q8_0;
    case PQ_OP_DOT_SELF: return kernels->dot_self;
    case PQ_OP_DOT_FLOAT: return kernels->dot_float;
    case PQ_OP_LINEAR: return kernels->int8_product;
    case PQ_OP_LINEAR_FLOAT: return kernels->float_product;
    case PQ_OP_PACK: return kernels->pack;
    default: return table->widen;
    }
}

const pq_kernels *pq_table_for(int isa, int format, pq_op op) {
    const pq_kernels *table = isas[isa].table;
    while (table->fallback && !holds(table, format, op)) table = table->fallback;
    return table;
}

int pq_kernel_owner(int isa, int format, pq_op op) {
    const pq_kernels *table = pq_table_for(isa, format, op);
    while (isas[isa].table != table) isa++;
    return isa;
}

int pq_pack_lanes(int isa) { return isas[isa].table->lanes; }

int pq_format_count(void) { return PQ_FORMAT_COUNT; }

pq_format_info pq_describe_format(int format) {
    const pq_layout *f = &pq_layouts[format];
    return (pq_format_info){f->name,           f->ggml_type,  f->size,   f->bytes,      f->group,
                            bits_of(f->codes), f->codes.zero, f->levels, has_offset(f), has_subs(f)};
}

// A float32 sum of very many terms drifts, so long rows go in pieces that are added in float64.
// `g` is b's format, or NULL for floats.
static double dot_in_pieces(pq_dot_kernel *dot, const pq_matrix *a, const pq_layout *g, const uint8_t *b) {
    enum { PIECE = 65536 };
    if (a->columns <= PIECE) return dot(a->data, b, a->columns);
    double sum = 0;
    for (size_t at = 0; at < a->columns; at += PIECE)
        sum += dot((const uint8_t *)a->data + row_bytes(&pq_layouts[a->format], at),
                   b + (g ? row_bytes(g, at) : at * sizeof(float)), min_size(PIECE, a->columns - at));
    return sum;
}

double pq_dot(int isa, const pq_matrix *a, const pq_matrix *b) {
    if (a->rows != 1 || b->rows != 1 || a->columns != b->columns) return NAN;
    if (b->format != PQ_q8_0 && b->format != a->format) return NAN;
    pq_dot_kernel *dot = b->format == PQ_q8_0 ? kernels_for(isa, a->format, PQ_OP_DOT_Q8_0)->dot_q8_0
                                              : kernels_for(isa, a->format, PQ_OP_DOT_SELF)->dot_self;
    return dot_in_pieces(dot, a, &pq_layouts[b->format], b->data);
}

double pq_dot_float(int isa, const pq_matrix *a, const void *b) {
    if (a->rows != 1) return NAN;
    return dot_in_pieces(kernels_for(isa, a->format, PQ_OP_DOT_FLOAT)->dot_float, a, NULL, b);
}
