// GPTQ's kernel for the scalar ISA: vectors of one lane.
#include "compiler.h"

#include <math.h>

#define LANES 1
typedef float vf;
typedef bool vm;

INLINE vf f_set(float v) { return v; }
INLINE vf f_load(const uint8_t *p) { return read_f32(p); }
INLINE void f_store(uint8_t *p, vf v) { write_f32(p, v); }
INLINE vf f_add(vf a, vf b) { return a + b; }
INLINE vf f_sub(vf a, vf b) { return a - b; }
INLINE vf f_mul(vf a, vf b) { return a * b; }
INLINE vf f_div(vf a, vf b) { return a / b; }
INLINE vf f_min(vf a, vf b) { return a < b ? a : b; }
INLINE vf f_max(vf a, vf b) { return a > b ? a : b; }
INLINE vf f_sqrt(vf v) { return sqrtf(v); }
INLINE vm f_less(vf a, vf b) { return a < b; }
INLINE vm f_equal(vf a, vf b) { return a == b; }
INLINE vf f_select(vm m, vf yes, vf no) { return m ? yes : no; }

#include "kernel.h"

void pq_gptq_scalar(pq_gptq_group *group) { gptq_round_group(group); }
