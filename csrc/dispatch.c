// The list of ISAs, and their tables of kernels. Nothing here changes after pq_init.
#include "cpu.h"
#include "kernels.h"

// Best first: name, architecture, what it needs of the CPU, and the ISA that it inherits kernels from.
#define ISAS(X)                                                                                              \
    X(avx512, PQ_X86, CPU_AVX512, scalar)                                                                    \
    X(avx_vnni, PQ_X86, CPU_AVX_VNNI, avx2)                                                                  \
    X(avx2, PQ_X86, CPU_AVX2, scalar)                                                                        \
    X(avx, PQ_X86, CPU_AVX, scalar)                                                                          \
    X(neon_i8mm, PQ_ARM, CPU_DOTPROD | CPU_I8MM, neon_dotprod)                                               \
    X(neon_dotprod, PQ_ARM, CPU_DOTPROD, neon)                                                               \
    X(neon, PQ_ARM, CPU_NEON, scalar)                                                                        \
    X(vsx, PQ_POWER, CPU_VSX, scalar)

// The files of vector/units. Each is compiled for every ISA, and defines pq_overlay_<unit>_<isa>.
#define UNITS(X, isa)                                                                                        \
    X(common, isa)                                                                                           \
    X(quantize, isa) X(row, isa) X(linear, isa) X(codebook_quantize, isa) X(codebook_linear, isa)

// IF_SET(macro, yes, no) is `yes` where the macro is defined as 1: only then does the paste make a comma.
#define COMMA_IF_1 ,
#define SECOND(first, second, ...) second
#define APPLY(macro, ...) macro(__VA_ARGS__)
#define CHOOSE(value, yes, no) APPLY(SECOND, COMMA_IF_##value yes, no, )
#define IF_SET(macro, yes, no) CHOOSE(macro, yes, no)

// setup.py defines PQ_BUILT_<name> for each ISA that it compiled.
#define IF_BUILT(name, architecture, yes, no) IF_SET(architecture, IF_SET(PQ_BUILT_##name, yes, no), no)

#define DECLARE_UNIT(unit, isa) pq_overlay pq_overlay_##unit##_##isa;
#define CALL_UNIT(unit, isa) pq_overlay_##unit##_##isa(table);
#define DEFINE_OVERLAY(name, architecture, needs, fallback)                                                  \
    UNITS(DECLARE_UNIT, name)                                                                                \
    NOINLINE void overlay_##name(pq_kernels *table) {                                                        \
        IF_BUILT(name, architecture, UNITS(CALL_UNIT, name), (void)table;)                                   \
    }
ISAS(DEFINE_OVERLAY)

#define ISA_ID(name, architecture, needs, fallback) ISA_##name,
enum { ISAS(ISA_ID) ISA_scalar, ISA_COUNT };

#define ISA_ROW(name, architecture, needs, fallback)                                                         \
    {#name, IF_SET(architecture, true, false), needs, ISA_##fallback,                                        \
     IF_BUILT(name, architecture, overlay_##name, NULL)},

static const struct {
    const char *name;
    bool this_architecture;
    unsigned needs;
    int fallback;
    pq_overlay *overlay; // NULL if it was not built
} isas[ISA_COUNT] = {ISAS(ISA_ROW){"scalar", true, 0, ISA_scalar, pq_overlay_scalar}};

static pq_kernels tables[ISA_COUNT];

int pq_isa_count(void) { return ISA_COUNT; }
const char *pq_isa_name(int isa) { return isas[isa].name; }

static bool allows(unsigned features, int isa) { return (features & isas[isa].needs) == isas[isa].needs; }
int pq_cpuid_allows(const pq_cpuid *cpuid, int isa) { return allows(pq_x86_features(cpuid), isa); }

pq_isa_state pq_isa_status(int isa) {
    if (!isas[isa].this_architecture) return PQ_OTHER_ARCHITECTURE;
    if (!isas[isa].overlay) return PQ_COMPILER_LACKED_IT;
    return allows(pq_cpu_features(), isa) ? PQ_RUNNABLE : PQ_CPU_LACKS_IT;
}

void pq_init(void) {
    if (tables[ISA_scalar].common.widen) return;
    pq_overlay_scalar(&tables[ISA_scalar]);
    // A fallback comes later in the list. An overlay is compiled with its ISA's flags, so it needs that CPU.
    for (int isa = ISA_scalar - 1; isa >= 0; isa--) {
        if (pq_isa_status(isa) != PQ_RUNNABLE) continue;
        tables[isa] = tables[isas[isa].fallback];
        isas[isa].overlay(&tables[isa]);
    }
}

const pq_kernels *pq_kernels_of(int isa) { return &tables[isa]; }

static bool is_inherited(int isa, int format, pq_op op) {
    const pq_kernels *own = &tables[isa], *fallback = &tables[isas[isa].fallback];
#define SAME(slot) (own->slot == fallback->slot)
    switch (op) {
    case PQ_OP_QUANTIZE: return SAME(formats[format].quantize);
    case PQ_OP_DEQUANTIZE: return SAME(formats[format].dequantize);
    case PQ_OP_DOT_Q8_0: return SAME(formats[format].dot_q8_0);
    case PQ_OP_DOT_SELF: return SAME(formats[format].dot_self);
    case PQ_OP_DOT_FLOAT: return SAME(formats[format].dot_float);
    case PQ_OP_LINEAR:
        return SAME(formats[format].matvec.run) && SAME(formats[format].int8_gemm.packed_microkernels) &&
               SAME(formats[format].int8_gemm.int8_panel_microkernels);
    case PQ_OP_LINEAR_FLOAT: return SAME(formats[format].float_gemm.int8_panel_microkernels);
    case PQ_OP_PACK: return SAME(formats[format].packer.pack);
    case PQ_OP_CONVERT: return SAME(common.widen) && SAME(common.narrow);
    case PQ_OP_ATTENTION: return SAME(common.attention);
    default: return SAME(common.sum_pair);
    }
}

int pq_kernel_owner(int isa, int format, pq_op op) {
    while (isa != ISA_scalar && is_inherited(isa, format, op)) isa = isas[isa].fallback;
    return isa;
}

int pq_pack_lanes(int isa) { return tables[isa].lanes; }

int pq_format_count(void) { return PQ_FORMAT_COUNT; }

pq_format_info pq_describe_format(int format) {
    const pq_layout *f = &pq_layouts[format];
    return (pq_format_info){.name = f->name,
                            .ggml_type = f->ggml_type,
                            .block_size = f->size,
                            .block_bytes = f->bytes,
                            .group_size = f->group,
                            .bits = f->grid ? f->grid->bits : bits_of(f->codes),
                            .zero_point = f->codes.zero_point,
                            .codebook = f->codebook,
                            .has_offset = has_offset(f),
                            .has_sub_scales = has_sub_scales(f),
                            .codebook_size = f->grid ? 2 * GRID_SIGN : top_of(f->codes) + 1,
                            .is_for_activations = is_activation_format(format),
                            .has_grid = f->grid != NULL,
                            .needs_importance = f->grid && f->grid->search.needs_importance};
}
