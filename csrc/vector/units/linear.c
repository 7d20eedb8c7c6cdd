// One ISA's kernels that work on panels: packing, and the matrix product's microkernels.
#include "vector/unit.h"

#include "vector/panel/stamp.h"

PQ_PLANE_FORMATS(DEFINE_PANEL_KERNELS)

void OVERLAY(linear)(pq_kernels *table) { PQ_PLANE_FORMATS(SET_FORMAT) }
