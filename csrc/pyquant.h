// All that Python calls; also the cffi cdef. Python validates, so these functions trust their arguments.
// `isa` and `format` are indices, as pq_isa_name and pq_describe_format count them.
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef enum { PQ_FLOAT32, PQ_FLOAT16, PQ_BFLOAT16, PQ_FLOAT64 } pq_dtype;

// Fills the tables of kernels. To be called before anything else.
void pq_init(void);

// ---- What there is

typedef struct {
    const char *name;
    int ggml_type; // -1 where GGUF has none
    int block_size, block_bytes;
    int group_size;         // weights that share one scale
    int bits;               // of a code; for a grid format, the number in its name
    int zero_point;         // the code that means 0
    const int8_t *codebook; // what each code means, where that is not code - zero_point
    int codebook_size;
    int has_offset, has_sub_scales;
    int has_grid; // stores codewords of several weights, and a code is only what a weight decodes to
    int needs_importance;
    int is_for_activations; // only a row for pq_dot, and never weights
} pq_format_info;

int pq_format_count(void);
pq_format_info pq_describe_format(int format);

typedef enum { PQ_RUNNABLE, PQ_CPU_LACKS_IT, PQ_COMPILER_LACKED_IT, PQ_OTHER_ARCHITECTURE } pq_isa_state;

// ISAs are counted best first, and scalar is the last.
int pq_isa_count(void);
const char *pq_isa_name(int isa);
pq_isa_state pq_isa_status(int isa);

// What CPUID and XGETBV said, and what follows from it. A pure function, so that tests can invent CPUs.
typedef struct {
    uint32_t leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_1_eax;
    uint64_t xcr0;
} pq_cpuid;
int pq_cpuid_allows(const pq_cpuid *cpuid, int isa);

typedef enum {
    PQ_OP_QUANTIZE,
    PQ_OP_DEQUANTIZE,
    PQ_OP_DOT_Q8_0,
    PQ_OP_DOT_SELF,
    PQ_OP_DOT_FLOAT,
    PQ_OP_LINEAR,
    PQ_OP_LINEAR_FLOAT,
    PQ_OP_PACK,
    PQ_OP_CONVERT, // this and the rest have no format
    PQ_OP_SUM_PAIR,
    PQ_OP_ATTENTION,
} pq_op;

// The ISA whose code runs when a runnable `isa` is asked for `op`: itself, or one that it inherits from.
int pq_kernel_owner(int isa, int format, pq_op op);

// ---- Quantizing and decoding

typedef enum {
    PQ_GGML,
    PQ_FULL_RANGE,
    PQ_SYMMETRIC,
    PQ_TIE_BREAK,
    PQ_BEST_OF_TWO,
    PQ_MIN_MAX,
    PQ_RMSE,
    PQ_MAD,
    PQ_WEIGHTED,
} pq_method;

typedef struct {
    pq_method method;
    float parameter;         // full_range's divisor or tie_break's threshold
    const float *importance; // NULL, or one per column
} pq_rule;

// Returns -1, or the first block that holds a NaN, an infinity or a value too large for its scale.
int64_t pq_quantize(int isa, int format, const pq_rule *rule, const void *x, pq_dtype dtype, size_t rows,
                    size_t columns, void *out, int threads);
void pq_dequantize(int isa, int format, const void *data, size_t blocks, void *out, pq_dtype dtype,
                   int threads);
// Converts between float types by way of float32, rounding to nearest even.
void pq_convert(int isa, const void *x, pq_dtype from, size_t count, void *out, pq_dtype to, int threads);

// The reference's view of blocks: a code per weight, and a scale and an offset per group.
// weight = scale * (codebook ? codebook[code] : code - zero_point) + offset
void pq_split_blocks(int format, const void *data, size_t blocks, uint8_t *codes, float *scales,
                     float *offsets);

// Writes the levels of a grid format's codewords, at most 16384 in all, and returns how many it wrote.
int pq_grid_levels(int format, uint8_t *levels);

// ---- Products

typedef struct {
    const void *data;
    size_t rows, columns;
    int format;
    int packed_lanes; // 0 for ggml's layout, or the pq_pack_lanes of the ISA that packed it
} pq_matrix;

// `a` is one row. `b` is as long, in q8_0, q8_1, q8_k or a's format. These return NaN where that is not so.
double pq_dot(int isa, const pq_matrix *a, const pq_matrix *b);
double pq_dot_float(int isa, const pq_matrix *a, const void *b);
// The same for floats of another type, which it converts a piece at a time.
double pq_dot_converted(int isa, const pq_matrix *a, const void *b, pq_dtype dtype);

// Packing reorders bytes and keeps their number. Two ISAs with equal lanes share a layout; scalar's is 0.
int pq_pack_lanes(int isa);
void pq_pack(int isa, const pq_matrix *w, void *out, int threads);
void pq_unpack(int isa, const pq_matrix *w, void *out, int threads);

typedef enum {
    PQ_INT8_PER_BLOCK, // a scale for each 256 activations where the weights have sub-scales, or else for each
                       // 32
    PQ_INT8_STATIC,
    PQ_KEEP_FLOAT,
    PQ_INT8_PER_32,
} pq_activations;

// y[tokens][w.rows] = x[tokens][w.columns] w^T + bias. Returns 0 if there was no memory for scratch.
// PQ_INT8_STATIC quantizes x * static_scale. `w` is in ggml's layout or in this ISA's. `bias` may be NULL.
int pq_linear(int isa, const pq_matrix *w, const void *x, pq_dtype dtype, size_t tokens,
              pq_activations activations, float static_scale, const void *bias, void *y, int threads);

// The same for matrices of one format, layout and number of columns, which share the quantizing of x.
typedef struct {
    const pq_matrix *w;
    const void *bias;
    void *y;
} pq_layer;
int pq_linear_each(int isa, const pq_layer *layers, size_t count, const void *x, pq_dtype dtype,
                   size_t tokens, pq_activations activations, float static_scale, int threads);

// The same for a stack of matrices: y[token][slot] is an input times expert ids[token][slot]. `w` has all the
// experts' rows, each expert packed by itself, and `bias` has as many.
typedef struct {
    size_t experts, slots;
    const int32_t *ids;
    int input_per_slot; // x is [tokens][slots][columns], and not [tokens][columns]
} pq_routing;
int pq_linear_experts(int isa, const pq_matrix *w, const pq_routing *routing, const void *x, pq_dtype dtype,
                      size_t tokens, pq_activations activations, float static_scale, const void *bias,
                      void *y, int threads);

// Writes the names of the microkernels that pq_linear would run, with spaces between, as snprintf does.
void pq_linear_microkernels(int isa, const pq_matrix *w, size_t tokens, pq_activations activations,
                            char *names, size_t size);

// ---- The layers above the kernels

#include "analysis/analysis.h"
#include "attention/attention.h"
#include "checks/checks.h"
#include "gptq/gptq.h"
